"""Estimates the quantities that decide whether helpers help: L, δ and the variances.

It measures at the first weights, or at `model.weights`, on a sample of the helpers.

- The smoothness L and the dissimilarity δ = max ‖∇²f − ∇²h_i‖ come from power iteration on
  Hessian-vector products. The smaller δ/L is, the more steps one gradient of f can carry. Near 1,
  the theory promises no saving.
- σ²_f, σ²_h and σ²_(f−h) are variances over repeated probes. If σ²_(f−h)/σ²_f is below 1, the noise
  cancels in g_f − g_i, which favours the form `per_client`.

It ends by suggesting η, K and a, which the theory gives only up to constants. The form `per_client`
gets η·L = 0.5, η·K·δ = 2 and a = 1, and `shared` gets η·L = 0.125, η·K·δ = 8 and a = 0.5. K is at
most 32. When that shortens η·K·δ, a shrinks in proportion, to no less than 0.1.
"""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from auxfed.backends.opening import coordinating, open_backend
from auxfed.config.experiment import Experiment
from auxfed.coordinator.rounds import Coordinator
from auxfed.network.population import Roles
from auxfed.network.synchronous import Synchronous
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import assemble
from auxfed.state.run_state import RunState
from auxfed.state.store import ClientStore
from auxfed_client.aggregators.pipeline import Route
from auxfed_client.curvature.hessians import Difference, helper_gradient, hessian_norm
from auxfed_client.data.partition import Partition
from auxfed_client.evaluation.scores import ModelState
from auxfed_client.exchange.messages import Task
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError
from auxfed_common.settings.pipeline import PIPELINE_SECTIONS
from auxfed_common.usercode import bundle


@dataclass(frozen=True)
class Diagnosis:
    """Estimates at the first weights. A variance is of one probe, and a mean over the helpers."""

    helpers: list[int]
    smoothness: float
    """L: the largest of ‖∇²f‖ and the helpers' ‖∇²h_i‖."""
    dissimilarities: list[float]
    """‖∇²f − ∇²h_i‖ for each helper."""
    variance_f: float
    variance_h: float
    variance_difference: float

    @property
    def dissimilarity(self) -> float:
        """δ."""
        return max(self.dissimilarities)


def diagnose(
    experiment: Experiment, helpers: int = 4, examples: int = 2048, draws: int = 16
) -> Diagnosis:
    """Estimates them, each Hessian on `examples` examples and each variance over `draws` probes."""
    if not experiment.algorithm.is_aux:
        experiment = experiment.override({"algorithm.name": "auxmom", "algorithm.args": {}})
    if experiment.algorithm.form != "shared":  # it needs a probe, under any local optimizer
        experiment = experiment.override({"algorithm.form": "per_client"})
    # These are properties of the losses, whatever is then sent or measured.
    cohort = experiment.cohort.model_dump(include={"size", "weighting"})
    experiment = experiment.override(
        {"cohort": cohort, "model.personal": [], "evaluation": {}}
        | {"lora": {"frozen_a": experiment.lora.frozen_a}}
        | dict.fromkeys(("asynchrony", "topology", "sync", "system", *PIPELINE_SECTIONS))
    )
    with coordinating(experiment) as code:
        setup = assemble(experiment.override({"execution.kernels": "pytorch"}), Objects())
        if not setup.plan.info.per_example:
            raise InputError("loss: diagnose needs a loss with one value per example")
        store = ClientStore(0)
        with closing(store), open_backend(experiment.execution, queue=1) as backend:
            setup = setup.examined(backend, code).with_chunk_size(backend.device).during(1)
            problem, plan, roles, state = setup.problem, setup.plan, setup.roles, setup.first_state
            coordinator = setup.coordinator(store, backend)
            ids = roles.population.cohort(0, min(helpers, len(roles.population))).tolist()
            backend.start(partial(Worker, problem, plan), bundle(code), 2 * len(ids) + 1)
            model = ModelState(0, state.x, state.buffers)
            hessians = _hessians(roles, problem.helper.partition, ids, examples)
            norms = list(backend.map(coordinator.dispatcher.task(hessian_norm), model, hessians))
            variances = np.mean([_variances(coordinator, state, i, draws) for i in ids], axis=0)
    return Diagnosis(ids, max(norms[len(ids) :]), norms[: len(ids)], *variances.tolist())


def _hessians(
    roles: Roles, of_helpers: Partition, helpers: list[int], examples: int
) -> list[Difference]:
    """Returns the losses to measure: each f − h_i, then f, then each h_i."""
    population = replace(roles.population, partition=of_helpers)
    f = roles.target_clients.sample(examples)
    hs = [replace(population, ids=np.array([i])).sample(examples) for i in helpers]
    return [*(Difference(f, h) for h in hs), Difference(f), *(Difference(None, h) for h in hs)]


def _variances(coordinator: Coordinator, state: RunState, helper: int, draws: int) -> list[float]:
    """Returns the variances of g_f, g_i and their difference, over cohorts with this helper."""
    mean: Tensor = torch.zeros(3, len(state.x), dtype=torch.float64)
    squares, roles = torch.zeros(3, dtype=torch.float64), coordinator.dispatcher.roles
    own_gradient = Task(helper_gradient, {"g": Route((len(state.x),), "probe")})
    for round in range(1, draws + 1):
        cohort = roles.cohort(round)
        if helper not in cohort:
            cohort = np.union1d(np.delete(cohort, round % len(cohort)), [helper])
        net = coordinator.network(replace(state, round=round - 1))
        assert isinstance(net, Synchronous)
        g_f = net.exchange(Task("gradient"), roles.probing(round, cohort), {}, net.x).mean("probe")
        g_i = net.ask(own_gradient, np.array([helper]), {}).mean("g")
        deviation = torch.stack([g_f, g_i, g_f - g_i]) - mean
        mean += deviation / round  # Welford's method
        squares += deviation.square().sum(1) * (1 - 1 / round)
    return (squares / (draws - 1)).tolist()
