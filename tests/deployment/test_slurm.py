"""The batch script, with programs that only note their arguments in place of SLURM's and Ray's."""

import os
import subprocess

import pytest

from support import ROOT, tool, wait_for


@pytest.mark.parametrize("nodes", [1, 3])
def test_the_script_passes_on_its_cores_and_needs_no_scratch(tmp_path, nodes):
    tool("openssl")
    for name in ("ray", "srun", "auxfed"):
        (tmp_path / name).write_text(
            '#!/bin/sh\nprintf "%s\\n" "$@" > "$0.tmp"; mv "$0.tmp" "$0.said"\n'
        )
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NUM_NODES": nodes, "CPUS_PER_TASK": 16, "JOB_ID": 7, "SUBMIT_DIR": tmp_path}
    environment = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    environment |= {"SLURMD_NODENAME": "n01", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([ROOT / "slurm/job.sh", "my e.yaml"], env=environment, check=True)
    out = ["--out", f"{tmp_path}/auxfed-7", "--resume"]
    said = (tmp_path / "auxfed.said").read_text().splitlines()
    assert said == ["run", "my e.yaml", "execution.address=auto", *out]
    if nodes > 1:
        wait_for((tmp_path / "srun.said").exists)
        said = (tmp_path / "srun.said").read_text().split()
        assert said[:4] == ["--nodes=2", "--ntasks=2", "--cpus-per-task=16", "--exclude=n01"]
    assert (tmp_path / "srun.said").exists() == (nodes > 1)
