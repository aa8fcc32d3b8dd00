"""A linear model's L, μ and optimal risk, and whether the theorems cover its training."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed.network.population import Population
from auxfed_client.model.losses import cross_entropy
from auxfed_client.workers.problem import Problem
from auxfed_common.settings.training import SystemSettings


@dataclass(frozen=True)
class Convex:
    """The constants of a convex problem."""

    smoothness: float
    """L, for every example of the population."""
    strong_convexity: float
    """μ, which is the weight decay."""
    optimal_risk: float | None
    """None if the search for it didn't converge."""


def analyse(
    problem: Problem, decay: float, module: nn.Module, population: Population
) -> Convex | None:
    """Returns the constants of least squares or logistic regression, or else None."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    plain = all(type(m) in (nn.Linear, nn.Flatten, nn.Sequential) for m in module.modules())
    if (
        not plain
        or len(layers) != 1
        or problem.frozen
        or problem.loss.name not in ("mse", "cross_entropy")
    ):
        return None
    if not (problem.target.examples.form.plain_inputs and problem.target.examples.form.labelled):
        return None
    indices, shares = population.sample("all")
    inputs, targets = problem.target.examples.take(torch.from_numpy(indices))
    inputs, layer = problem.scaling(inputs).double().reshape(len(indices), -1), layers[0]
    if inputs.shape[1] != layer.in_features or problem.target.examples.form.random:
        return None
    if layer.bias is not None:
        inputs = nn.functional.pad(inputs, (0, 1), value=1)
    # The loss's curvature in the outputs is 2/outputs for mse, and at most ½ under a softmax.
    curvature = 2 / layer.out_features if problem.loss.name == "mse" else 0.5
    smoothness = curvature * inputs.square().sum(1).max().item() + decay
    terms = inputs, targets, torch.from_numpy(shares), layer.out_features, decay
    minimum = _least_squares if problem.loss.name == "mse" else _logistic
    return Convex(smoothness, decay, minimum(*terms))


def _least_squares(x: Tensor, y: Tensor, shares: Tensor, outputs: int, decay: float) -> float:
    y, weighted = y.double().reshape(len(x), -1), x.T * shares
    ridge = decay * outputs / 2 * torch.eye(x.shape[1], dtype=x.dtype)
    w = torch.linalg.pinv(weighted @ x + ridge, hermitian=True) @ (weighted @ y)
    return float(shares @ (x @ w - y).square().mean(1) + decay / 2 * w.square().sum())


def _logistic(x: Tensor, y: Tensor, shares: Tensor, outputs: int, decay: float) -> float | None:
    w = x.new_zeros(x.shape[1], outputs, requires_grad=True)
    search = torch.optim.LBFGS(
        [w], max_iter=500, tolerance_grad=1e-9, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def risk() -> Tensor:
        search.zero_grad()
        value = shares @ cross_entropy(x @ w, y) + decay / 2 * w.square().sum()
        value.backward()
        return value.detach()

    search.step(risk)
    value = risk()
    return value.item() if w.grad is not None and w.grad.norm() < 1e-6 else None


def obstacle(experiment: Experiment, convex: Convex | None, examples: int) -> str | None:
    """Returns why this isn't the Lookahead of the theorems, step sizes apart."""
    local, outer = experiment.local, experiment.outer
    constant = all(s.kind == "constant" and not s.warmup for s in (local.schedule, outer.schedule))
    needs = {
        "a linear model under mse or cross_entropy": convex is not None,
        "one client": experiment.partition.clients == 1,
        "algorithm.name: fedavg": experiment.algorithm.name == "fedavg",
        "f and h to be the client's own loss": experiment.target.kind == "average"
        and experiment.helper.kind == "own"
        and not experiment.data.augment,
        "plain local SGD": (local.optimizer, local.momentum, local.clip) == ("sgd", 0, None),
        "one decay for all the weights": not local.no_decay,
        "one local.steps, with batches of at most n": local.common_steps is not None
        and isinstance(local.batch_size, int)
        and local.batch_size <= examples
        and local.accumulate == 1,
        "the lookahead outer step": outer.optimizer == "lookahead",
        "constant step sizes": constant,
        "no system settings": experiment.system == SystemSettings(),
    }
    return next((f"it needs {need}" for need, met in needs.items() if not met), None)
