"""Results that follow from the equations, with no second implementation."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from auxfed.state.store import ClientStore
from auxfed.storage.checkpoints import Checkpoints
from auxfed_client.data.sampling import Sampler
from support import flat, run, seeded

CONVEX = "loss=mse local.batch_size=full algorithm.probe_batch_size=full evaluation.every=1000"
MODEL = seeded(lambda: nn.Linear(3, 1, bias=False))


def regressions():
    """Clients with different curvatures and different minima."""
    rng = torch.Generator().manual_seed(0)
    data = []
    for size, spread in [(10, 0.5), (20, 1.0), (30, 1.5)]:
        x = spread * torch.randn(size, 3, generator=rng).double()
        data.append(TensorDataset(x, x @ torch.randn(3, generator=rng).double()))
    return data, *(torch.cat(column) for column in zip(*(d.tensors for d in data), strict=True))


def test_auxmom_reaches_the_minimum_of_f_and_fedavg_stops_elsewhere():
    data, x, y = regressions()
    minimum = torch.linalg.lstsq(x, y[:, None]).solution[:, 0]
    settings = f"{CONVEX} rounds=35 local.steps=5 local.lr=0.03 evaluation.metrics=[grad_norm]"
    for form in ("per_client", "shared"):
        auxmom = run(settings, f"algorithm.form={form}", model=MODEL, train=data)
        assert (flat(auxmom.model) - minimum).norm() < 1e-4
        assert auxmom.history[-1]["grad_norm"] < 1e-3
    fedavg = run(settings, "algorithm.name=fedavg", model=MODEL, train=data)
    assert (flat(fedavg.model) - minimum).norm() > 0.01


def test_one_step_of_auxmom_is_gradient_descent_on_f():
    data, x, y = regressions()
    settings = "rounds=4 local.steps=1 local.lr=0.1 algorithm.a=1 local.weight_decay=0.5"
    result = run(CONVEX, settings, "evaluation.metrics=[grad_norm]", model=MODEL, train=data)

    def gradient(w):
        return 2 * x.T @ (x @ w - y) / len(y) + 0.5 * w

    w = flat(MODEL)
    for _ in range(4):
        w = w - 0.1 * gradient(w)
    torch.testing.assert_close(flat(result.model), w, rtol=0, atol=1e-12)
    assert result.history[-1]["grad_norm"] == pytest.approx(gradient(w).norm().item())
    assert result.history[-1]["train_loss"] == pytest.approx((x @ w - y).square().mean().item())


def test_schedules_scale_both_step_sizes():
    data, x, y = regressions()
    schedules = "local.schedule=linear outer.schedule.warmup=2"
    result = run(CONVEX, "rounds=4 local.steps=1 local.lr=0.1", schedules, model=MODEL, train=data)
    w = flat(MODEL)
    for lr, alpha in [(0.1, 0.5), (0.075, 1), (0.05, 1), (0.025, 1)]:
        w = w - alpha * lr * 2 * x.T @ (x @ w - y) / len(y)
    torch.testing.assert_close(flat(result.model), w, rtol=0, atol=1e-12)


def scalar(value):
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(model.weight, value)
    return model


def rows(inputs, targets):
    return TensorDataset(torch.tensor(inputs).double()[:, None], torch.tensor(targets).double())


@pytest.mark.parametrize("zeta", [1.0, -7.0])
def test_the_quadratic_with_a_biased_helper(zeta):
    """f = x²/2 is client 0, and h = (x − ζ/2)² is client 1."""
    objects = {"model": scalar(1), "train": [rows([0.5**0.5], [0]), rows([1], [zeta / 2])]}
    settings = f"{CONVEX} target.kind=client local.steps=10 local.lr=0.1 algorithm.a=1"
    assert flat(run(settings, **objects).model) == pytest.approx(0.5536870912**3)
    naive = run(settings, "algorithm.name=naive rounds=20", **objects)
    assert flat(naive.model) == pytest.approx(0.4923670888 * zeta)


def linear_loss(output, target):
    return output[:, 0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("fedprox algorithm.mu=0.01", -3.77), ("mime algorithm.beta=0 outer.alpha=0.2", 2.08)],
)
def test_fedjaxs_values(settings, expected, monkeypatch):
    """From FedJAX's tests, with their batches: [6, 4] and [2, 2], and [10, 8]."""

    def draw(sampler, examples, seed, cursor):
        if sampler.batch_size == "full":
            return np.arange(examples), [examples]
        return (np.array([2, 1, 0, 0]), [2, 2]) if examples == 3 else (np.array([1, 0]), [2])

    monkeypatch.setattr(Sampler, "draw", draw)
    data = [rows([2, 4, 6], [0] * 3), rows([8, 10], [0] * 2)]
    settings = f"rounds=1 local.lr=1 local.epochs=1 algorithm.name={settings}"
    result = run(settings, model=scalar(4), train=data, loss=linear_loss)
    assert flat(result.model) == pytest.approx(expected)


def test_scaffolds_c_stays_the_weighted_mean_of_all_c_i(tmp_path):
    data, _, _ = regressions()
    settings = "loss=mse algorithm.name=scaffold cohort.size=1 rounds=6 local.momentum=0.5"
    c = run(settings, "local.lr=0.01", out=tmp_path, model=MODEL, train=data).state["c"]
    Checkpoints(tmp_path / "checkpoint", store := ClientStore(1e6)).load(lambda _: True)
    mean = sum(len(data[i]) / 60 * store.state(i)["algorithm/c"] for i in store.rounds)
    torch.testing.assert_close(c, mean, rtol=0, atol=1e-14)
    assert c.norm() > 0.01
