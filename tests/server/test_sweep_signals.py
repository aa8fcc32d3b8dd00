"""A sweep on its own Ray survives a frozen worker, and is saved when it is ended."""

import json
import os
import signal

import pytest

from support import AUXFED, rounds_done, same_bits, wait_for, weights

pytestmark = pytest.mark.ray

SETTINGS = "local.steps=1", "model.args.hidden=[4]", "evaluation.every=50", "monitor.report=false"


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_sigterm_saves_the_current_run(processes, cli, tmp_path):
    words = "rounds=1000000", "execution.workers=1", "execution.timeout_seconds=2", "seed=0,1"
    words += ("checkpoint.every_seconds=1",)
    sweep = processes.start([*AUXFED, "sweep", *SETTINGS, *words, "--out", tmp_path / "s"])
    first = tmp_path / "s/auxmom,seed=0"
    wait_for(lambda: rounds_done(first) > 5)
    (worker,) = (p for p in processes.family() if "RunActor" in " ".join(p.info["cmdline"] or ()))
    worker.suspend()
    frozen_at = rounds_done(first)
    wait_for(lambda: rounds_done(first) > frozen_at + 5)
    assert "was silent" in processes.log(sweep).read_text()

    os.kill(sweep.pid, signal.SIGTERM)
    assert sweep.wait() == 143 and "Traceback" not in processes.log(sweep).read_text()
    stored, done = json.loads((first / "run.json").read_text()), rounds_done(first)
    assert (stored["status"], stored["round"]) == ("stopped", done)
    alone = f"rounds={done}", "execution.backend=inline"
    assert cli("run", *SETTINGS, *alone, "--out", "alone")[0] == 0
    assert same_bits(weights(first), weights("alone"))
