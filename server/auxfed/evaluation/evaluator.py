"""Measures the global model and the clients' own models. The workers do the computing."""

import time
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aux_opt import Attack
from auxfed.backends import sums
from auxfed.evaluation.client_scores import PREFIXES, ClientScorer, ClientScores, Owned
from auxfed.network.dispatch import Dispatcher
from auxfed.network.population import Population
from auxfed.state.run_state import Record, RunState
from auxfed_client.evaluation.scores import (
    GRADIENT,
    HITS,
    ModelState,
    Scores,
    Slice,
    evaluate,
    example_hits,
)
from auxfed_client.model.metrics import load_metrics
from auxfed_client.randomness import Purpose, generator
from auxfed_common.settings.training import EvaluationSettings

_MOST_SCORED_AT_THE_END = 10_000


class Evaluator:
    """Gives a state's metrics. `held_out` has the weight of each example of each held-out split."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        settings: EvaluationSettings,
        held_out: dict[str, NDArray[np.float64]],
    ) -> None:
        problem, trial = self.problem, self._trial = dispatcher.problem, dispatcher.trial
        self._dispatcher, self._plan, self._roles = dispatcher, dispatcher.plan, dispatcher.roles
        self._settings, self._metrics = settings, load_metrics(problem.metrics)
        attack = trial.pipeline.attack
        triggers = attack is not None and type(attack).trigger is not Attack.trigger
        self._triggers = triggers and "accuracy" in problem.metrics
        # With personal weights there is no single model.
        slices = [] if problem.personal.width else self._slices(held_out)
        costs = [len(part.indices) * (3 if part.gradient else 1) for part in slices]
        self._scorer = self._client_scorer() if settings.by_client or trial.is_on_graph else None
        self._tree = self._last_tree = sums.of_items(slices, costs) if slices else None
        self._hits: tuple[Tensor, Tensor] | None = None
        """The last round's x, and its hits on each test example, which spare another pass."""
        if slices and self._scores_examples(held_out):
            marked = [replace(s, by_example=s.split == "test" and not s.triggered) for s in slices]
            self._last_tree = sums.of_items(marked, costs)

    def __call__(
        self, state: RunState, is_last: bool = False
    ) -> tuple[Record, ClientScores | None]:
        """Returns what to add to the record, and each client's scores if they are wanted."""
        started, scores, by_client = time.perf_counter(), Scores(), None
        self._dispatcher.will_resend_x(state.x)
        if tree := self._last_tree if is_last else self._tree:
            task = self._dispatcher.task(evaluate)
            scores = self._dispatcher.backend.total(task, _model(state), tree)
        if HITS in scores.statistics:
            self._hits = state.x, torch.cat(scores.statistics[HITS].kept, 1).double()
        if self._scorer:
            pooled, by_client = self._scorer(state)
            scores += pooled
        record = scores.values(self._metrics)
        if GRADIENT in scores.statistics:
            gradient = scores.statistics[GRADIENT].sums[0][: len(state.x)]
            gradient = gradient + self._trial.optimizer.coupled.gradient(state.x)
            record["grad_norm"] = gradient.norm().item()
        return record | {"evaluation_seconds": time.perf_counter() - started}, by_client

    def final_client_scores(self, state: RunState) -> ClientScores | None:
        """Returns each client's scores, if the rounds don't and a metric isn't a plain mean."""
        asked = not all(metric.by_example for metric in self._metrics.values())
        if self._scorer or not asked or len(self.problem.partition) > _MOST_SCORED_AT_THE_END:
            return None
        return self._client_scorer()(state)[1]

    def _slices(self, held_out: dict[str, NDArray[np.float64]]) -> list[Slice]:
        """Returns the slices that measure the one shared model."""
        target_clients = self._roles.target_clients
        wholes = [Slice("train", *target_clients.sample(self._settings.train_examples))]
        for name, weights in held_out.items():
            wholes.append(Slice(name, indices := np.flatnonzero(weights), weights[indices]))
        slices = [*wholes] if self._plan.scores_whole_splits else self._cut(*wholes)
        if "grad_norm" in self._settings.metrics:
            slices += self._for_gradient(target_clients)
        if self._triggers:
            slices += self._cut(*(replace(w, triggered=True) for w in wholes if w.split == "test"))
        return slices

    def _client_scorer(self) -> ClientScorer:
        problem, settings, roles = self.problem, self._settings, self._roles
        clients, trained, own = len(problem.partition), [], []
        held_out = dict(problem.data.own_held_out())
        if self._trial.is_on_graph and "test" not in held_out and problem.data.test is not None:
            # Each node is scored on its share of the test set, so that all cost one pass over it.
            places = generator(self._trial.seed, Purpose.TOPOLOGY, "test").permutation(
                len(problem.data.test)
            )
            held_out["test"] = "test", roles.population.ids[places % len(roles.population)]
        for kind, (split, owners) in held_out.items():
            whole = Slice(
                split, np.arange(len(owners)), np.ones(len(owners)), prefix=PREFIXES[kind]
            )
            own.append(Owned.of(whole, owners, clients))
            if kind == "test" and self._triggers and problem.personal.width:
                own.append(Owned.of(replace(whole, triggered=True), owners, clients))
        if problem.personal.width:
            samples = {False: settings.train_examples}
            samples |= {True: "all"} if "grad_norm" in settings.metrics else {}
            for gradient, size in samples.items():
                indices, weights, owners = roles.target_clients.sample_with_owners(size)
                trained.append(
                    Owned.of(Slice("train", indices, weights, gradient), owners, clients)
                )
        return ClientScorer(
            self._dispatcher, trained, own, settings.fine_tune_steps, self._task_size()
        )

    def test_accuracies(self, state: RunState) -> NDArray[np.float64] | None:
        """Returns, for each test example, the accuracy on its client's examples or on its class's.

        It is NaN where those have no label, and None if there is no such thing.
        """
        test = self.problem.data.test
        if test is None or "accuracy" not in self.problem.metrics or self._scorer:
            return None
        groups = self.problem.data.test_owners
        if groups is None and self.problem.is_shifted:  # a client is more than its mix of labels
            return None
        if groups is None:
            by_class = self.problem.data.classes
            groups = test.all_targets().numpy() if by_class else np.zeros(len(test), np.int64)
        if self._hits and self._hits[0] is state.x:
            hits = self._hits[1]
        else:
            slices = self._cut(Slice("test", np.arange(len(test)), groups.astype(np.float64)))
            task = self._dispatcher.task(example_hits)
            hits = torch.cat([*self._dispatcher.backend.map(task, _model(state), slices)], 1)
        places = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
        right, counted = (torch.bincount(places, counts) for counts in hits)
        return (right / counted)[places].numpy()

    def _scores_examples(self, held_out: dict[str, NDArray[np.float64]]) -> bool:
        """Returns whether an evaluation takes the very batches that `test_accuracies` would."""
        test = self.problem.data.test
        if test is None or "accuracy" not in self.problem.metrics or self._scorer:
            return False
        in_order = not (test.form.collated or self._plan.scores_whole_splits)
        return in_order and "test" in held_out and bool(held_out["test"].all())

    def _for_gradient(self, target_clients: Population) -> list[Slice]:
        """Returns slices for ∇f. A loss that may compare examples sees one client's at a time."""
        indices, weights = target_clients.sample("all")
        if not self._plan.loss_may_compare:
            return self._cut(Slice("train", indices, weights, gradient=True))
        ends = np.cumsum(target_clients.partition.sizes[target_clients.ids])[:-1]
        each = zip(np.split(indices, ends), np.split(weights, ends), strict=True)
        return [Slice("train", *own, gradient=True) for own in each]

    def _task_size(self) -> int:
        return int(np.clip(2e9 / max(1, self._plan.info.work), 256, 2048))

    def _cut(self, *wholes: Slice) -> list[Slice]:
        size = self._task_size()
        if size > (batch := self._plan.scoring_size) or self.problem.loss.built_in == "model":
            size = -(-size // batch) * batch  # whole batches, which such a model's loss needs
        return [
            replace(
                whole, indices=whole.indices[at : at + size], weights=whole.weights[at : at + size]
            )
            for whole in wholes
            for at in range(0, len(whole.indices), size)
        ]


def _model(state: RunState) -> ModelState:
    return ModelState(state.round, state.x, state.buffers, is_global=True)
