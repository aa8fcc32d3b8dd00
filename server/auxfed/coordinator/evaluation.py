"""Measures the slow weights. The workers do the computing, a slice of examples each."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed.backends.base import Backend
from auxfed.coordinator.state import Record, State
from auxfed.preparation.setup import Setup
from auxfed_client.evaluation import Slice, Snapshot, evaluate, marks
from auxfed_client.exchanges import Uploads


class Evaluator:
    def __init__(self, setup: Setup, backend: Backend) -> None:
        self._job, self._backend = setup.job, backend
        settings, holders = setup.experiment.evaluation, setup.holders
        wholes = [Slice("train", *holders.sample(settings.train_examples))]
        for name, weights in setup.scoring.items():
            wholes.append(Slice(name, rows := np.flatnonzero(weights), weights[rows]))
        if "grad_norm" in settings.metrics:
            wholes.append(Slice("train", *holders.sample("all"), gradient=True))
        self._slices = [part for whole in wholes for part in self._cut(whole)]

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

    def test_marks(self, state: State) -> NDArray[np.float64] | None:
        """The accuracy on each test example, if there is such a thing."""
        test = self._job.data.test
        if test is None or "accuracy" not in self._job.metrics:
            return None
        slices = self._cut(Slice("test", np.arange(len(test)), np.ones(len(test))))
        snapshot = Snapshot(state.round, state.x, state.buffers)
        return torch.cat(list(self._backend.map(marks, snapshot, slices))).numpy()

    def _cut(self, whole: Slice) -> Iterator[Slice]:
        size = int(np.clip(2e9 / max(1, self._job.traits.work), 256, 5000))
        for start in range(0, len(whole.rows), size):
            part = slice(start, start + size)
            yield replace(whole, rows=whole.rows[part], weights=whole.weights[part])


def _tidy(name: str, value: float) -> float:
    """A sum of n weights of 1/n is a hair off, and 95% shouldn't read 0.9499999999999997."""
    return round(value, 12) if name.endswith("_accuracy") else value
