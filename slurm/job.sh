#!/bin/bash
# sbatch slurm/job.sh experiment.yaml [KEY=VALUE]...   A requeued job goes on from its checkpoint.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=16 --requeue
set -euo pipefail

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
cores=${SLURM_CPUS_PER_TASK:-1}
others=$((SLURM_JOB_NUM_NODES - 1))
address=$(hostname):6379

ray start --head --port=6379 --num-cpus="$cores"
if ((others)); then
    # Some versions of srun don't inherit --cpus-per-task, and SLURM's name for a node may not be its hostname.
    srun --nodes=$others --ntasks=$others --cpus-per-task="$cores" --exclude="$SLURMD_NODENAME" \
        ray start --block --address="$address" --num-cpus="$cores" &
fi
exec auxfed run "$@" execution.address=auto --out "${SCRATCH:-$SLURM_SUBMIT_DIR}/auxfed-$SLURM_JOB_ID" --resume
