"""Results that follow from the equations, with no second implementation."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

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


@pytest.mark.parametrize("form", ["per_client", "shared"])
def test_auxmom_reaches_the_minimum_of_f_and_fedavg_stops_elsewhere(form):
    data, x, y = regressions()
    minimum = torch.linalg.lstsq(x, y[:, None]).solution[:, 0]
    settings = f"{CONVEX} rounds=100 local.steps=5 local.lr=0.03 evaluation.metrics=[grad_norm]"
    auxmom = run(settings, f"algorithm.form={form}", model=MODEL, train=data)
    fedavg = run(settings, "algorithm.name=fedavg", model=MODEL, train=data)
    assert (flat(auxmom.model) - minimum).norm() < 1e-9
    assert auxmom.history[-1]["grad_norm"] < 1e-9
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
