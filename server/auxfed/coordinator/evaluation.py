"""Measures the slow weights. The workers do the computing, a slice of examples each."""

import time
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from aux_opt import Attack
from auxfed.backends import sums
from auxfed.backends.base import Backend
from auxfed.coordinator.population import Population
from auxfed.coordinator.state import Record, State
from auxfed_client.workers.evaluation import MASS, ModelState, Slice, evaluate, example_accuracies
from auxfed_client.workers.job import Job
from auxfed_common.settings.training import EvaluationSettings


class Evaluator:
    """Gives a state's metrics. `held_out` has the weight of each example of each held-out split."""

    def __init__(
        self,
        job: Job,
        settings: EvaluationSettings,
        target_clients: Population,
        held_out: dict[str, NDArray[np.float64]],
        backend: Backend,
    ) -> None:
        self._job, self._backend = job, backend
        wholes = [Slice("train", *target_clients.sample(settings.train_examples))]
        for name, weights in held_out.items():
            wholes.append(Slice(name, indices := np.flatnonzero(weights), weights[indices]))
        slices = [*wholes] if self._job.scores_whole_splits else self._cut(*wholes)
        if "grad_norm" in settings.metrics:
            slices += self._for_gradient(target_clients)
        attack = job.pipeline.attack
        if attack and type(attack).trigger is not Attack.trigger and "accuracy" in job.metrics:
            slices += self._cut(*(replace(w, triggered=True) for w in wholes if w.split == "test"))
        costs = [len(part.indices) * (3 if part.gradient else 1) for part in slices]
        self._tree = sums.of_items(slices, costs)

    def __call__(self, state: State) -> Record:
        started, model = time.perf_counter(), ModelState(state.round, state.x, state.buffers)
        totals = self._backend.total(evaluate, model, self._tree).vectors
        values = {n: total / totals[n + MASS] for n, total in totals.items() if n + MASS in totals}
        if "gradient" in totals:
            gradient = totals["gradient"] + self._job.local.coupled_decay * state.x
            values["grad_norm"] = gradient.norm()
        record = {name: _tidy(name, value.item()) for name, value in values.items()}
        return record | {"evaluation_seconds": time.perf_counter() - started}

    def test_accuracies(self, state: State) -> NDArray[np.float64] | None:
        """Returns the accuracy on each test example, if there is such a thing."""
        test = self._job.data.test
        if test is None or "accuracy" not in self._job.metrics:
            return None
        groups = self._job.data.test_owners  # a client's accuracy is a mean over whole groups
        if groups is None:
            by_class = self._job.data.classes
            groups = test.all_targets().numpy() if by_class else np.zeros(len(test), np.int64)
        slices = self._cut(Slice("test", np.arange(len(test)), groups.astype(np.float64)))
        model = ModelState(state.round, state.x, state.buffers)
        return torch.cat(list(self._backend.map(example_accuracies, model, slices))).numpy()

    def _for_gradient(self, target_clients: Population) -> list[Slice]:
        """Returns slices for ∇f. A loss that may compare examples sees one client's at a time."""
        indices, weights = target_clients.sample("all")
        if not self._job.loss_may_compare:
            return self._cut(Slice("train", indices, weights, gradient=True))
        ends = np.cumsum(target_clients.partition.sizes[target_clients.ids])[:-1]
        each = zip(np.split(indices, ends), np.split(weights, ends), strict=True)
        return [Slice("train", *own, gradient=True) for own in each]

    def _cut(self, *wholes: Slice) -> list[Slice]:
        size = int(np.clip(2e9 / max(1, self._job.traits.work), 256, 2048))
        if self._job.loss.built_in == "model":  # its batches are fixed
            size = -(-size // self._job.scoring_size) * self._job.scoring_size
        return [
            replace(
                whole, indices=whole.indices[at : at + size], weights=whole.weights[at : at + size]
            )
            for whole in wholes
            for at in range(0, len(whole.indices), size)
        ]


def _tidy(name: str, value: float) -> float:
    """Rounds an accuracy: n weights of 1/n sum a hair off, and 95% shouldn't read 0.94999…"""
    return round(value, 12) if name.endswith(("_accuracy", "attack_success")) else value
