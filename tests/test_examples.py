import pytest
import torch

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
    assert source in (ROOT / "docs/own-algorithm.md").read_text()


def test_every_committed_experiment_is_valid():
    files = [*ROOT.glob("experiments/*.yaml"), *ROOT.glob("experiments/helpers/*.yaml")]
    files += [*EXAMPLES.glob("*/*.yaml"), ROOT / "docker/demo.yaml"]
    assert len(files) > 10 and all(read_sweep(file, []).candidates for file in files)
