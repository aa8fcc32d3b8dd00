import re
import runpy

import pytest
import torch

import aux_opt
import auxfed
from auxfed import sweep
from auxfed.sweeps import sweep as sweeping
from auxfed.sweeps.spec import read_sweep
from support import ROOT, clients, flat, records, run, seeded

EXAMPLES = ROOT / "examples"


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


def test_the_docs_show_that_algorithm_as_it_is():
    source = (EXAMPLES / "own_algorithm/robust.py").read_text()
    others = (EXAMPLES / "own_algorithm/methods.py").read_text().split("\n\n\n")[1:]
    page = (ROOT / "docs/own-algorithm.md").read_text()
    assert all(each in page for each in (source, *others))


def test_the_docs_show_the_selector_and_all_that_it_is_given():
    source = (EXAMPLES / "own_selector/fair.py").read_text().split("\n\n\n")[1]
    page = (ROOT / "docs/participation.md").read_text()
    names = {*vars(auxfed.Candidates), *auxfed.Candidates.__annotations__}
    assert source in page and all(f"`{name}" in page for name in names if name[0] != "_")


def test_the_page_on_algorithms_names_every_hook_and_field():
    page = (ROOT / "docs/own-algorithm.md").read_text()
    kinds = "Algorithm Clients Steps Local Oracle Context Layout Correction Costs Probe Channel"
    for kind in (getattr(aux_opt, name) for name in kinds.split()):
        names = {*vars(kind), *getattr(kind, "__annotations__", ())} - {"of", "apply_"}
        assert {n for n in names if n[0] != "_" and not re.search(rf"\b{n}\b", page)} == set()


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
    files += [*EXAMPLES.glob("*/*.yaml"), ROOT / "docker/demo.yaml"]
    files += ROOT.glob("experiments/*/experiment.yaml")
    assert len(files) > 10 and all(read_sweep(file, []).candidates for file in files)
