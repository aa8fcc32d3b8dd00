import inspect
import re
import runpy

import pytest
import torch

import aux_opt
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


def test_the_docs_show_that_algorithm_as_it_is():
    source = (EXAMPLES / "own_algorithm/robust.py").read_text()
    files = (EXAMPLES / f"own_algorithm/{name}.py" for name in ("methods", "plain", "rounds"))
    others = [each for file in files for each in file.read_text().split("\n\n\n")[1:]]
    page = (ROOT / "docs/write-an-algorithm.md").read_text()
    assert all(each in page for each in (source, *others))


def test_the_docs_show_the_selector_and_all_that_it_is_given():
    source = (EXAMPLES / "own_selector/fair.py").read_text().split("\n\n\n")[1]
    page = (ROOT / "docs/choose-clients.md").read_text()
    names = {*vars(auxfed.Candidates), *auxfed.Candidates.__annotations__}
    assert source in page and all(f"`{name}" in page for name in names if name[0] != "_")


def test_the_page_on_algorithms_names_every_hook_and_field():
    page = (ROOT / "docs/write-an-algorithm.md").read_text()
    kinds = "Algorithm Clients Steps Local Oracle Context Layout Correction Costs Probe Channel"
    kinds += " Client Examples Network Replies State"
    for kind in (getattr(aux_opt, name) for name in kinds.split()):
        names = {*vars(kind), *getattr(kind, "__annotations__", ())} - {"of", "apply_"}
        assert {n for n in names if n[0] != "_" and not re.search(rf"\b{n}\b", page)} == set()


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


def test_the_page_for_newcomers_shows_the_ported_program_and_its_loss(monkeypatch, capsys):
    page, folder = (
        (ROOT / "docs/move-from-flower-or-pfl.md").read_text(),
        EXAMPLES / "from_flower_or_pfl",
    )
    assert (folder / "with_auxfed.py").read_text() in page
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


def test_the_reference_has_every_public_name_and_argument():
    page = (ROOT / "docs/python.md").read_text()
    names = {*auxfed.__all__, *aux_opt.__all__}
    for function in (auxfed.simulate, auxfed.resume, auxfed.load, auxfed.sweep):
        names |= set(inspect.signature(function).parameters)
    for kind in (auxfed.Result, auxfed.SweepResult):
        names |= {name for name in (*vars(kind), *kind.__annotations__) if name[0] != "_"}
    assert {name for name in names if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", page)} == set()


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )
