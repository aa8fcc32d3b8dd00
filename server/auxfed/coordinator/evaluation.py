"""Measures the slow weights. The workers do the computing, a slice of examples each."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from auxfed.backends.base import Backend
from auxfed.config.experiment import EvaluationSettings
from auxfed.coordinator.population import Population
from auxfed.coordinator.state import Record, State
from auxfed_client.evaluation import Slice, Snapshot, evaluate
from auxfed_client.exchanges import Uploads
from auxfed_client.job import Job
from auxfed_client.partition import Rows
from auxfed_client.randomness import Purpose, generator


class Evaluator:
    def __init__(
        self, job: Job, settings: EvaluationSettings, population: Population, backend: Backend
    ) -> None:
        self._job, self._settings = job, settings
        self._population, self._backend = population, backend
        self._slice = int(np.clip(2e9 / max(1, job.traits.work), 256, 5000))
        self._slices = list(self._train_slices(settings.train_examples))
        for name, examples in job.data.splits().items():
            if name != "train":
                weights = np.full(len(examples), 1 / len(examples))
                self._slices += self._cut(Slice(name, np.arange(len(examples)), weights))
        if "grad_norm" in settings.metrics:
            self._slices += [replace(part, gradient=True) for part in self._train_slices("all")]

    def __call__(self, state: State) -> Record:
        started, sums = time.perf_counter(), Uploads()
        snapshot = Snapshot(state.round, state.x, state.buffers)
        for part in self._backend.map(evaluate, snapshot, self._slices):
            sums.add(part)
        values = sums.total()
        if "gradient" in values:
            gradient = values.pop("gradient") + self._job.local.coupled_decay * state.x
            values["grad_norm"] = gradient.norm()
        record = {name: _tidy(name, value.item()) for name, value in values.items()}
        return record | {"evaluation_seconds": time.perf_counter() - started}

    def _train_slices(self, size: int | str) -> Iterator[Slice]:
        """A fixed sample of the population's examples, each weighted as f weights it."""
        population, partition = self._population, self._job.partition
        sizes = partition.sizes[population.ids]
        ends = np.cumsum(sizes)
        if isinstance(size, int) and size < ends[-1]:
            rng = generator(self._job.seed, Purpose.EVALUATION)
            places: Rows = np.sort(rng.choice(ends[-1], size, replace=False))
        else:
            places = np.arange(ends[-1])
        holder = ends.searchsorted(places, "right")
        clients = population.ids[holder]
        rows = partition.at(partition.starts[clients] + places - (ends - sizes)[holder])
        weights = population.shares(clients) / sizes[holder]
        return self._cut(Slice("train", rows, weights / weights.sum()))

    def _cut(self, whole: Slice) -> Iterator[Slice]:
        for start in range(0, len(whole.rows), self._slice):
            part = slice(start, start + self._slice)
            yield replace(whole, rows=whole.rows[part], weights=whole.weights[part])


def _tidy(name: str, value: float) -> float:
    """A sum of n weights of 1/n is a hair off, and 95% shouldn't read 0.9499999999999997."""
    return round(value, 12) if name.endswith("_accuracy") else value
