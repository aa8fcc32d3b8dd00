"""Diagnosis and stability, on quadratics whose answers are known."""

import csv
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from auxfed.studies.diagnosis import diagnose
from auxfed.studies.stability.cases import read_cases
from auxfed.studies.stability.study import study
from paths import thinned
from support import ROOT, experiment

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 3)) * np.repeat([[2, 1, 0.5], [0.5, 1, 1]], 40, axis=0)
Y = RNG.normal(size=80)
INLINE = "execution.backend=inline"
RIDGE = ROOT / "experiments/stability/least-squares-ridge.yaml"


@pytest.fixture
def quadratic(tmp_path):
    np.savez(tmp_path / "q.npz", x=X, y=Y, client=np.arange(80) // 40)
    save_file({"1.weight": np.zeros((1, 3))}, tmp_path / "zero")
    return (
        f"data.source=npz data.path={tmp_path}/q.npz data.normalize=false loss=mse "
        f"model.name=linear model.args.bias=false model.weights={tmp_path}/zero"
    )


@pytest.mark.slow
def test_the_estimates_on_a_quadratic(quadratic):
    settings = "local.weight_decay=0.3 local.sampling=replacement algorithm.probe_batch_size=4"
    found = diagnose(experiment(quadratic, settings), draws=400)
    hessians = [2 * x.T @ x / 40 + 0.3 * np.eye(3) for x in np.split(X, 2)]
    delta = np.linalg.norm(hessians[0] - hessians[1], 2) / 2
    assert found.smoothness == pytest.approx(max(np.linalg.norm(h, 2) for h in hessians), rel=1e-3)
    assert found.dissimilarities == pytest.approx([delta] * 2, rel=1e-3)
    one_helper = np.mean([g.var(0).sum() / 4 for g in np.split(2 * X * Y[:, None], 2)])
    assert found.variance_h == pytest.approx(one_helper, rel=0.15)
    assert found.variance_f == pytest.approx(one_helper / 2, rel=0.15)
    assert found.variance_difference == pytest.approx(one_helper / 2, rel=0.15)


def test_labels_dont_change_a_logistic_hessian():
    settings = "model.name=linear partition.clients=1 helper.kind=noisy_labels helper.noise=1"
    found = diagnose(experiment(settings), examples=100, draws=2)
    assert found.dissimilarity < 1e-9 < found.smoothness


@pytest.mark.parametrize(
    "model", thinned(["model.name=model:Net model.args={} model.args.width=2", ""], every=2)
)
@pytest.mark.slow
def test_the_suggestion_can_be_pasted_and_trains(cli, model):
    words = [INLINE, f"code={ROOT}/examples/own_cnn", *model.split()]
    status, output = cli("diagnose", *words, "--examples", 64, "--draws", 2, "--helpers", 1)
    assert status == 0 and "heuristic" in output and "δ/L" in output
    pasted = output.splitlines()[-1].split()
    assert cli("run", *words, *pasted, "rounds=2", "monitor.report=false", "--out", "a")[0] == 0


@pytest.mark.slow
def test_stability_matches_an_enumeration(tmp_path):
    """One step from zero on one example of two, where an example is y = 0 or y = 1 at x = 1."""
    np.savez(tmp_path / "d.npz", x=np.ones((2, 1)), y=np.arange(2.0))
    save_file({"1.weight": np.zeros((1, 1))}, tmp_path / "zero")
    words = (
        f"{INLINE} data.source=npz data.path={tmp_path}/d.npz model.weights={tmp_path}/zero "
        "rounds=1 data.normalize=false "
        "local.weight_decay=0 local.steps=1 local.batch_size=1 local.lr=0.5 outer.alpha=0.5 "
        "stability.examples=2 stability.replacements=300 stability.vary={}"
    )
    (found,) = study(read_cases(RIDGE, words.split()))
    assert (found.convex.smoothness, found.convex.optimal_risk) == pytest.approx((2, 0.25))
    # The twins end ½ apart if the batch is the replaced example and its replacement differs.
    for name, expected in {
        "l1": 1 / 8,
        "l2_squared": 1 / 16,
        "excess": 1 / 8,
        "gap": 1 / 8,
    }.items():
        mean, error = found.measured[name]
        assert abs(mean - expected) < 3 * error < 0.06
    assert found.bounds["Theorem 2"].l1 == pytest.approx(0.25 * math.sqrt(4 * 0.5), rel=0.1)


@pytest.mark.parametrize("name", thinned(["least-squares-ridge", "logistic-ridge"], every=2))
def test_the_bounds_hold_and_are_written_out(cli, name):
    words = INLINE, "stability.replacements=8", "outer.alpha=0.25,1"
    assert cli("stability", RIDGE.with_stem(name), *words, "--out", "s")[0] == 0
    rows = list(csv.DictReader(Path("s/stability.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 2 and "As outer.alpha varies" in Path("s/report.html").read_text()
    for row, theorem in itertools.product(rows, ["Theorem 2", "Theorem 5"]):
        assert 0 < float(row["ℓ1 stability"]) < float(row[f"{theorem}, ℓ1"])
        assert 0 < float(row["ℓ2 stability, squared"]) < float(row[f"{theorem}, ℓ2²"])
        assert float(row["excess risk"]) > 0


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("model.name=mlp model.args={}", "linear model"),
        ("partition.clients=3 algorithm.name=auxmom", "one client"),
        ("local.lr=0.4", "η ≤ 1/L"),
    ],
)
@pytest.mark.slow
def test_outside_the_theorems_it_measures_and_says_so(words, reason):
    quick = [INLINE, "stability.replacements=4", "stability.vary={}", *words.split()]
    (found,) = study(read_cases(RIDGE, quick))
    assert found.measured["l1"][0] > 0 and not found.bounds
    assert reason in " ".join(found.unbounded.values())


@pytest.mark.slow
def test_a_rule_sets_the_step_and_the_length():
    words = [INLINE, "stability.replacements=2", "stability.examples=400", "local.batch_size=2,4"]
    found = study(read_cases(RIDGE.with_stem("speed-up"), words))
    assert [finding.steps for finding in found] == [200, 100]
