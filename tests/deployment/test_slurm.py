"""The batch script: the folder that it chooses, and its jobs on a real SLURM on loopback."""

import getpass
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from processes import local_cluster
from support import ROOT, free_port, records, rounds_done, same_bits, tool, wait_for, weights

SCRIPT = ROOT / "slurm/job.sh"
EXPERIMENT = """
rounds: 1000000
data: {source: synthetic, args: {clients: 4, examples: 20}}
model: {name: mlp, args: {hidden: [400]}}  # large enough for clients' states to stay on the nodes
algorithm: {name: auxmom, a: 0.7}
local: {steps: 1, lr: 0.01}
execution: {chunk_size: 1, device: cpu, engine: loop}
monitor: {report: false}
"""


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def folders(tmp_path):
    """Runs the script as a new job of one node, and gives each --out that auxfed gets."""
    write_program(tmp_path / "bin/auxfed", r'printf "%s\n" "$@"')
    for name in ("my e.yaml", "other/my e.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def submit(*words, cwd=tmp_path, **variables):
        job = {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": str(secrets.randbelow(10**9))}
        job["PATH"] = f"{tmp_path}/bin:{os.environ['PATH']}"
        said = subprocess.check_output([SCRIPT, *words], env=job | variables, cwd=cwd, text=True)
        assert said.splitlines()[: 1 + len(words)] == ["run", *words] and "\n--resume\n" in said
        return [Path(folder) for folder in re.findall(r"^--out[=\n](.*)", said, re.MULTILINE)]

    return submit


def test_a_job_that_is_submitted_again_or_extended_keeps_its_folder(folders, tmp_path):
    (first,) = folders("my e.yaml", "seed=1")
    assert first.parent == tmp_path
    assert folders("my e.yaml", "seed=1") == [first]
    assert folders("./my e.yaml", "rounds=9", "seed=1", "--allow-changes") == [first]
    assert folders("my e.yaml", "seed=1", SCRATCH="/scratch") == [Path("/scratch", first.name)]


def test_other_experiments_get_other_folders(folders, tmp_path):
    chosen = [
        *folders("my e.yaml"),
        *folders("my e.yaml", "seed=1"),
        *folders("my e.yaml", SLURM_ARRAY_TASK_ID="1"),
        *folders("other/my e.yaml"),
        *folders("seed=1"),
        *folders("seed=1", cwd=tmp_path / "other", SCRATCH=str(tmp_path)),
        *folders(),
    ]
    assert len(set(chosen)) == 7


@pytest.mark.parametrize("words", [["--out", "my run"], ["--out=my run"]])
def test_the_users_folder_wins(folders, words):
    assert folders("my e.yaml", *words, "seed=1") == [Path("my run")]


def test_a_node_that_cant_join_ends_the_job_before_the_run(tmp_path):
    tool("openssl")
    head = "r=${3#*=}; mkdir $r; echo 127.0.0.1:1 > $r/ray_current_cluster; exec sleep 60"
    write_program(tmp_path / "ray", f'case "$*" in *--head*) {head};; esac; echo no room; exit 1')
    write_program(tmp_path / "srun", 'while [ "$1" != bash ]; do shift; done; exec "$@"')
    write_program(tmp_path / "auxfed", "echo trained")
    job = {"SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "n1"}
    job["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    ended = subprocess.run([SCRIPT], env=job, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "no room" in ended.stderr and "not every node" in ended.stderr


class Slurm:
    """A controller and two nodes on this machine, which share nothing with an installed SLURM."""

    def __init__(self, processes, folder, work):
        self.processes, self.work, user = processes, work, getpass.getuser()
        programs = {name: tool(name) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
        nodes = "\n".join(
            f"NodeName={name} NodeHostname={socket.gethostname()} NodeAddr=127.0.0.1 "
            f"Port={free_port()} CPUs=2 RealMemory=4000"
            for name in ("n1", "n2")
        )
        (folder / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={socket.gethostname()}(127.0.0.1)\n"
            f"SlurmctldPort={free_port()}\nSlurmUser={user}\nSlurmdUser={user}\n"
            f"AuthInfo=socket={folder}/munge\nStateSaveLocation={folder}\n"
            f"SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/%n.pid\n"
            f"SlurmdSpoolDir={folder}/%n\nSlurmdParameters=config_overrides\n"
            # With IPv4 alone, SLURM resolves no address on a machine that has only loopback.
            "CommunicationParameters=EnableIPv6\nProctrackType=proctrack/linuxproc\n"
            "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU_Memory\nGresTypes=gpu\n"
            f"SchedulerParameters=batch_sched_delay=0\n{nodes}\n"
            "PartitionName=all Nodes=ALL Default=YES\n"
        )
        self.environment = local_cluster(work) | {"SLURM_CONF": str(folder / "slurm.conf")}
        self.environment |= {"SCRATCH": str(work), "SBATCH_GPUS_PER_NODE": "0"}
        self.environment["PATH"] = f"{work}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        processes.start([programs["munged"], "-F", "--force", f"--socket={folder}/munge", *files])
        wait_for((folder / "munge").exists)
        processes.start([programs["slurmctld"], "-D"], self.environment)
        for name in ("n1", "n2"):
            (folder / name).mkdir()
            processes.start([programs["slurmd"], "-D", "-N", name], self.environment)
        wait_for(lambda: self.call("sinfo", "--noheader", "--format=%D %t") == "2 idle", 30)

    def call(self, *words):
        time.sleep(0.3)  # so that polling leaves the cores to the jobs
        return self.processes.output(words, self.environment, cwd=self.work)

    def submit(self, options, *words):
        options = f"--parsable --cpus-per-task=1 --mem=1500 --time=60 {options}"
        job = self.call("sbatch", *options.split(), SCRIPT, "e.yaml", *words)
        assert job.isdecimal(), job
        return job

    def output(self, job):
        return (self.work / f"slurm-{job}.out").read_text()

    def has_ended(self, job):
        return not self.call("squeue", "--noheader", f"--jobs={job}")

    def await_rounds(self, job, folder, rounds):
        wait_for(lambda: rounds_done(folder()) >= rounds or self.has_ended(job), 300)
        assert rounds_done(folder()) >= rounds, self.output(job)

    def await_status(self, job):
        wait_for(lambda: self.has_ended(job), 300)
        return int(re.search(r"ExitCode=(\d+)", self.call("scontrol", "show", "job", job))[1])

    def raylets(self):
        """Returns the options of each Ray node."""
        family = [p for p in self.processes.family() if p.name() == "raylet"]
        return [dict(word.partition("=")[::2] for word in p.info["cmdline"]) for p in family]

    def ports(self):
        """Returns the ports on which jobs listen."""
        jobs = {p.pid for p in self.processes.family() if "SLURM_JOB_ID" in p.info["environ"]}
        sockets = psutil.net_connections("tcp")
        return {s.laddr.port for s in sockets if s.status == "LISTEN" and s.pid in jobs}


@pytest.fixture
def slurm(processes, short_path, tmp_path):
    cluster = Slurm(processes, short_path, tmp_path)
    yield cluster
    cluster.call("scancel", "--partition=all")  # or a job's slurmstepd would outlive its slurmd
    wait_for(lambda: not cluster.call("squeue", "--noheader"))


@pytest.mark.slow
@pytest.mark.ray
def test_jobs_share_a_node_and_go_on_after_their_time_limit(slurm, tmp_path, cli):
    def default():
        return next(tmp_path.glob("auxfed-e-*"), tmp_path / "not yet")

    (tmp_path / "e.yaml").write_text(EXPERIMENT)
    late = f'[ "$SLURMD_NODENAME" = n1 ] || sleep 8; exec {Path(sys.executable).parent}/ray "$@"'
    write_program(tmp_path / "bin/ray", late)
    first = slurm.submit("--nodes=2", "execution.workers=2")  # refused, unless both nodes are up
    second = slurm.submit("--nodes=1", "execution.backend=ray", "--out", "mine")
    slurm.await_rounds(first, default, 3)
    slurm.await_rounds(second, lambda: tmp_path / "mine", 3)

    raylets = slurm.raylets()
    temporary = {Path(each["--temp_dir"]).parent for each in raylets}
    assert len(raylets) == len(temporary) == 3
    assert all(folder.stat().st_mode & 0o077 == 0 for folder in temporary)
    assert all(int(each["--object_store_memory"]) <= 0.3 * 1500 * 2**20 for each in raylets)
    ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert min(slurm.ports()) >= ephemeral  # the kernel chose each one
    assert all("--listen-port=0" in each["--dashboard_agent_command"] for each in raylets)

    slurm.call("scancel", "--batch", "--signal=TERM", second)  # the warning, without the wait
    slurm.call("scontrol", "update", f"JobId={first}", "EndTime=now+150")
    assert slurm.await_status(first) == 143, slurm.output(first)
    metadata, done = json.loads((default() / "run.json").read_text()), rounds_done(default())
    assert (metadata["status"], metadata["round"]) == ("stopped", done)

    again = slurm.submit("--nodes=1", f"rounds={done + 2}")
    assert slurm.await_status(again) == 0, slurm.output(again)
    assert f"resuming after round {done}" in slurm.output(again)
    assert "Replaying" not in slurm.output(again)
    assert [record["round"] for record in records(default())] == [*range(1, done + 3)]
    alone = f"rounds={done + 2}", "execution.backend=inline"
    assert cli("run", "e.yaml", *alone, "--out", "alone")[0] == 0
    assert same_bits(weights(default()), weights("alone"))
    assert slurm.await_status(second) == 143 and not slurm.raylets()
    assert not any(folder.exists() for folder in temporary)
