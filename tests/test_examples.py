import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import auxfed
from auxfed import sweep
from auxfed.config.choices import check_choices
from auxfed.sweeps import sweep as sweeping
from auxfed.sweeps.spec import read_sweep
from support import ROOT, clients, flat, records, run, seeded

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_the_own_cnn_runs_with_its_metric(cli, tmp_path):
    words = "rounds=2", "execution.backend=inline", "monitor.report=false"
    assert cli("run", EXAMPLES / "own_cnn/experiment.yaml", *words, "--out", "a")[0] == 0
    last = records(tmp_path / "a")[-1]
    assert last["test_top_2"] > last["test_accuracy"] > 0


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_the_own_algorithm_is_the_median_of_clipped_moves(engine):
    model, data = seeded(lambda: torch.nn.Linear(5, 3)), clients([4, 6, 5, 9, 7])
    settings = f"rounds=1 local.batch_size=full execution.chunk_size=2 execution.engine={engine}"
    alone = (run(settings, "algorithm.name=fedavg", model=model, train=[own]) for own in data)
    moves = torch.stack([flat(result.model) - flat(model) for result in alone]).renorm(2, 0, 0.1)
    own = f"code={EXAMPLES}/own_algorithm algorithm.name=robust:ClippedMedian"
    result = run(settings, own, "algorithm.args.radius=0.1", model=model, train=data)
    torch.testing.assert_close(flat(result.model) - flat(model), moves.median(0).values)


@pytest.mark.slow
def test_the_study_across_sites_is_short_and_scores_each_site(monkeypatch, tmp_path):
    def briefly(experiment, grid, arms, **others):
        quick = {"execution.backend": "inline", "monitor.report": False, "rounds": 2}
        arms = {name: own | quick for name, own in arms.items()}
        return sweep(experiment, {}, arms=arms, progress=False, **others)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweeping, "write_report", lambda *_: None)
    monkeypatch.setitem(vars(auxfed), "sweep", briefly)
    scores = runpy.run_path(EXAMPLES / "sites/study.py")["auroc"]
    assert len((EXAMPLES / "sites/study.py").read_text().splitlines()) < 40
    assert [each.between(0, 1).sum() for each in scores.values()] == [4, 4, 4]


def test_every_committed_experiment_is_valid():
    files = [*ROOT.glob("experiments/*.yaml"), *ROOT.glob("experiments/helpers/*.yaml")]
    files += [*EXAMPLES.glob("*/*.yaml"), ROOT / "docker/demo.yaml", ROOT / "docker/private.yaml"]
    files += ROOT.glob("experiments/*/experiment.yaml")
    files += [*ROOT.glob("configs/*.yaml"), *ROOT.glob("experiments/language/*.yaml")]
    assert len(files) > 10
    for candidate in (each for file in files for each in read_sweep(file, []).candidates):
        check_choices(candidate.experiment)


def test_the_ported_program_gives_the_loss_that_the_manual_states(monkeypatch, capsys):
    page, folder = (
        (ROOT / "docs/move-from-flower-or-pfl.md").read_text(),
        EXAMPLES / "from_flower_or_pfl",
    )
    simulate = auxfed.simulate

    def inline(experiment, **objects):
        return simulate(
            experiment.override({"execution.backend": "inline"}), progress=False, **objects
        )

    monkeypatch.setitem(vars(auxfed), "simulate", inline)
    monkeypatch.syspath_prepend(folder)
    runpy.run_path(folder / "with_auxfed.py")
    stated = float(re.search(r"`test loss (.*?)`", page)[1])
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(stated, abs=2e-3)


@pytest.mark.slow
def test_the_worked_study_is_one_command(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [EXAMPLES / "study/run.sh", "rounds=2", "execution.backend=inline"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PATH": path})
    table = auxfed.load_sweep(tmp_path / "runs/study").table()
    assert [*table.index] == ["Wary (ours)", "FedAvg", "FedProx", "AuxMOM"]
    assert (table.xs("seeds", axis=1, level=1) == 3).all(axis=None)
    assert f"{100 * table['Noisy clients', 'mean']['FedAvg']:.2f} ±" in printed.decode()
    assert all(
        (tmp_path / "runs/study" / name).stat().st_size for name in ("table.tex", "curves.pdf")
    )
