#!/bin/bash
# sbatch slurm/job.sh experiment.yaml [KEY=VALUE]... [--out FOLDER]
# The run is saved two minutes before the time limit. Submit the same command again to continue it.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=16
#SBATCH --requeue --open-mode=append --signal=B:TERM@120
set -euo pipefail

# Prints the default folder. It is named by the command, less what a continued run may change.
run_folder() {
    local name=run words=("$PWD" "${SLURM_ARRAY_TASK_ID:-}") word
    if [[ -f ${1:-} ]]; then
        name=$(basename -- "$1")
        words+=("$(realpath -- "$1")")
        shift
    fi
    for word; do
        case $word in
            --* | rounds=* | execution.workers=* | checkpoint.* | monitor.*) ;;
            *) words+=("$word") ;;
        esac
    done
    echo "${SCRATCH:-$PWD}/auxfed-${name%.*}-$(printf '%s\0' "${words[@]}" | sha256sum | cut -c -8)"
}

# Starts a Ray node, and waits until it is up. Its ports and its folder are its own, since other
# jobs may share the machine. It ends with the shell that started it.
start_node() {
    temp=$(mktemp -d /tmp/ray-XXXXXX)  # Ray opens its own folder to all users, so it goes inside
    ray start --block --temp-dir="$temp/r" --num-cpus="$SLURM_CPUS_PER_TASK" --min-worker-port=0 \
        --max-worker-port=0 --dashboard-agent-listen-port=0 "$@" >"$temp/start.log" 2>&1 &
    node=$!
    trap 'kill "$node" 2>/dev/null && wait "$node" || true; rm -rf "$temp"' EXIT
    until [[ -s $temp/r/ray_current_cluster ]]; do
        if ! kill -0 "$node" 2>/dev/null; then
            cat "$temp/start.log" >&2
            exit 1
        fi
        sleep 0.2
    done
}

command=(auxfed run "$@" --resume)
[[ " $* " == *" --out"[\ =]* ]] || command+=(--out "$(run_folder "$@")")
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others == 0)); then
    exec "${command[@]}"  # which starts a Ray of its own, on loopback and within the job's limits
fi

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_enable_metrics_collection=0
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 SLURM_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# Ray would take 30% of the whole node's memory for its object store.
mebibytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))}
if ((mebibytes)); then
    export RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=$((mebibytes * 2 ** 20 * 3 / 10))
fi

RAY_START_HOOK=auxfed.backends.connection.without_servers start_node --head --port=0 --no-monitor
address=$(<"$temp/r/ray_current_cluster")

# Each other node prints a line once it has joined, and stays until its input is closed.
# Some versions of srun don't inherit --cpus-per-task, and a node's name may not be its hostname.
coproc srun --nodes=$others --ntasks=$others --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --exclude="$SLURMD_NODENAME" --export=ALL --kill-on-bad-exit \
    bash -c "$(declare -f start_node); start_node --address=$address; echo joined; cat"
step=$COPROC_PID input=${COPROC[1]}
if (($(grep --count --max-count=$others joined <&"${COPROC[0]}") < others)); then
    echo "error: not every node of the job could join Ray at $address" >&2
    exit 1
fi

# The warning of the time limit goes to the run alone, which needs the nodes to save itself.
"${command[@]}" execution.address="$address" &
run=$!
trap 'kill "$run"' TERM
status=0
wait "$run" || wait "$run" || status=$?  # the signal cuts the first wait short
exec {input}>&-
wait "$step" || true
exit $status
