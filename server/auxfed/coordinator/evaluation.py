"""Measures the slow weights and the clients' own models. The workers do the computing."""

import time
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from aux_opt import Attack
from auxfed.backends import sums
from auxfed.backends.base import Backend
from auxfed.coordinator.client_scores import PREFIXES, ClientScorer, ClientScores, Owned
from auxfed.coordinator.population import Population, Roles
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.step_size import steering_in
from auxfed.coordinator.store import ClientStore
from auxfed_client.model.metrics import load_metrics
from auxfed_client.workers.evaluation import (
    GRADIENT,
    ModelState,
    Scores,
    Slice,
    evaluate,
    example_hits,
)
from auxfed_client.workers.job import Job
from auxfed_common.settings.training import EvaluationSettings

_MOST_SCORED_AT_THE_END = 10_000


class Evaluator:
    """Gives a state's metrics. `held_out` has the weight of each example of each held-out split."""

    def __init__(
        self,
        job: Job,
        settings: EvaluationSettings,
        roles: Roles,
        held_out: dict[str, NDArray[np.float64]],
        backend: Backend,
        store: ClientStore,
    ) -> None:
        self._job, self._settings, self._roles = job, settings, roles
        self._backend, self._store, self._metrics = backend, store, load_metrics(job.metrics)
        attack = job.pipeline.attack
        triggers = attack is not None and type(attack).trigger is not Attack.trigger
        self._triggers = triggers and "accuracy" in job.metrics
        # With personal weights there is no single model.
        slices = [] if job.personal.width else self._slices(held_out)
        costs = [len(part.indices) * (3 if part.gradient else 1) for part in slices]
        self._tree = sums.of_items(slices, costs) if slices else None
        self._scorer = self._client_scorer() if settings.by_client else None

    def __call__(self, state: State) -> tuple[Record, ClientScores | None]:
        """Returns what to add to the record, and each client's scores if they are wanted."""
        started, model, scores, by_client = time.perf_counter(), _model(state), Scores(), None
        if self._tree:
            scores = self._backend.total(evaluate, model, self._tree)
        if self._scorer:
            pooled, by_client = self._scorer(model)
            scores += pooled
        record = scores.values(self._metrics)
        if GRADIENT in scores.tallies:
            gradient = scores.tallies[GRADIENT].sums[0] + self._job.local.coupled_decay * state.x
            record["grad_norm"] = gradient.norm().item()
        return record | {"evaluation_seconds": time.perf_counter() - started}, by_client

    def final_client_scores(self, state: State) -> ClientScores | None:
        """Returns each client's scores, if the rounds don't and a metric isn't a plain mean."""
        asked = not all(metric.by_example for metric in self._metrics.values())
        if self._scorer or not asked or len(self._job.partition) > _MOST_SCORED_AT_THE_END:
            return None
        return self._client_scorer()(_model(state))[1]

    def _slices(self, held_out: dict[str, NDArray[np.float64]]) -> list[Slice]:
        """Returns the slices that measure the one shared model."""
        target_clients = self._roles.target_clients
        wholes = [Slice("train", *target_clients.sample(self._settings.train_examples))]
        for name, weights in held_out.items():
            wholes.append(Slice(name, indices := np.flatnonzero(weights), weights[indices]))
        slices = [*wholes] if self._job.scores_whole_splits else self._cut(*wholes)
        if "grad_norm" in self._settings.metrics:
            slices += self._for_gradient(target_clients)
        if self._triggers:
            slices += self._cut(*(replace(w, triggered=True) for w in wholes if w.split == "test"))
        return slices

    def _client_scorer(self) -> ClientScorer:
        job, settings, roles = self._job, self._settings, self._roles
        clients, trained, own = len(job.partition), [], []
        for kind, (split, owners) in job.data.own_held_out().items():
            whole = Slice(
                split, np.arange(len(owners)), np.ones(len(owners)), prefix=PREFIXES[kind]
            )
            own.append(Owned.of(whole, owners, clients))
            if kind == "test" and self._triggers and job.personal.width:
                own.append(Owned.of(replace(whole, triggered=True), owners, clients))
        if job.personal.width:
            samples = {False: settings.train_examples}
            samples |= {True: "all"} if "grad_norm" in settings.metrics else {}
            for gradient, size in samples.items():
                indices, weights, owners = roles.target_clients.sample_with_owners(size)
                trained.append(
                    Owned.of(Slice("train", indices, weights, gradient), owners, clients)
                )
        steps = np.zeros(clients, np.int64)
        steps[roles.population.ids] = settings.fine_tune_steps
        if roles.target == "client":
            steps[roles.target_clients.ids] = settings.fine_tune_steps
        return ClientScorer(job, self._backend, self._store, trained, own, steps, self._task_size())

    def test_accuracies(self, state: State) -> NDArray[np.float64] | None:
        """Returns, for each test example, the accuracy on its client's examples or on its class's.

        It is NaN where those have no label, and None if there is no such thing.
        """
        test = self._job.data.test
        if test is None or "accuracy" not in self._job.metrics or self._scorer:
            return None
        groups = self._job.data.test_owners
        if groups is None:
            by_class = self._job.data.classes
            groups = test.all_targets().numpy() if by_class else np.zeros(len(test), np.int64)
        slices = self._cut(Slice("test", np.arange(len(test)), groups.astype(np.float64)))
        hits = torch.cat([*self._backend.map(example_hits, _model(state), slices)], 1)
        places = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
        right, counted = (torch.bincount(places, counts) for counts in hits)
        return (right / counted)[places].numpy()

    def _for_gradient(self, target_clients: Population) -> list[Slice]:
        """Returns slices for ∇f. A loss that may compare examples sees one client's at a time."""
        indices, weights = target_clients.sample("all")
        if not self._job.loss_may_compare:
            return self._cut(Slice("train", indices, weights, gradient=True))
        ends = np.cumsum(target_clients.partition.sizes[target_clients.ids])[:-1]
        each = zip(np.split(indices, ends), np.split(weights, ends), strict=True)
        return [Slice("train", *own, gradient=True) for own in each]

    def _task_size(self) -> int:
        return int(np.clip(2e9 / max(1, self._job.traits.work), 256, 2048))

    def _cut(self, *wholes: Slice) -> list[Slice]:
        size = self._task_size()
        if self._job.loss.built_in == "model":  # its batches are fixed
            size = -(-size // self._job.scoring_size) * self._job.scoring_size
        return [
            replace(
                whole, indices=whole.indices[at : at + size], weights=whole.weights[at : at + size]
            )
            for whole in wholes
            for at in range(0, len(whole.indices), size)
        ]


def _model(state: State) -> ModelState:
    lr = steering.lr if (steering := steering_in(state)) else None
    return ModelState(state.round, state.x, state.buffers, state.first_personal, lr)
