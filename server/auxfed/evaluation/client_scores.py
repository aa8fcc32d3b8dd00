"""The coordinator's side of the exchange that scores each client's own model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aux_opt.interface.algorithm import overrides
from auxfed.backends.sums import halved
from auxfed.network.dispatch import Dispatcher
from auxfed.state.run_state import RunState
from auxfed.state.store import Tables
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.evaluation.scores import Scores, Slice
from auxfed_client.exchange.messages import Message, Request, Seat, Task
from auxfed_client.exchange.scoring import ScoredChunk, Scoring, score_clients
from auxfed_client.model.buffers import changed_since
from auxfed_client.workers.states import ALGORITHM, MODELS

ClientScores = dict[str, Any]
"""A line of clients.jsonl: the round, and a list of the clients and of each metric's values."""

PREFIXES = {"test": "personal", "validation": "personal_validation"}
"""How the records of the clients' own examples start."""
_MOST_CLIENTS = 64


@dataclass(frozen=True)
class Owned:
    """A slice, and which of its places are each client's."""

    whole: Slice
    places: Partition

    @classmethod
    def of(cls, whole: Slice, owners: Indices, clients: int) -> "Owned":
        return cls(whole, Partition.of_owners(owners, clients))

    def part(self, client: int) -> list[Slice]:
        """Returns the client's part, if it has one."""
        whole, places = self.whole, self.places.indices(client)
        own = replace(whole, indices=whole.indices[places], weights=whole.weights[places])
        return [own] if len(places) else []


@dataclass(frozen=True)
class ClientScorer:
    """Scores clients one by one. It costs a deployment nothing. A chunk has about `examples`."""

    dispatcher: Dispatcher
    trained: list[Owned]
    own: list[Owned]
    """These two are as in a `Scoring`."""
    fine_tune_steps: int
    examples: int

    def __call__(self, state: RunState) -> tuple[Scores, ClientScores | None]:
        """Returns the pooled statistics, and each client's values."""
        dispatcher, roles, trial = self.dispatcher, self.dispatcher.roles, self.dispatcher.trial
        sizes = np.sum([each.places.sizes for each in (*self.trained, *self.own)], axis=0)
        if not len(ids := np.flatnonzero(sizes)):
            return Scores(), None
        able = np.isin(ids, roles.population.ids)
        if roles.target == "client":
            able |= np.isin(ids, roles.target_clients.ids)

        def chunk(start: int, stop: int) -> ScoredChunk:
            seats, scorings = [], []
            for client, trains in zip(ids[start:stop].tolist(), able[start:stop], strict=True):
                seen = dispatcher.store.last_seen(client, state.round + 1)
                seats.append(Seat(client, state.round, last_seen=seen))
                trained, own = (
                    [s for o in side for s in o.part(client)] for side in (self.trained, self.own)
                )
                scorings.append(Scoring(trained, own, bool(trains), self.fine_tune_steps))
            return ScoredChunk(seats, scorings)

        hooked = overrides(trial.algorithm, "personalise", "predict")
        buffers = changed_since(dispatcher.problem.first_buffers, state.buffers)
        lr = float(state.step_size.get("lr", trial.local.nominal_lr))
        message = Message(state.x, buffers, state.algorithm if hooked else {}, lr)
        request = Request(
            task=Task("personalise"),
            round=state.round,
            seed=trial.seed,
            messages={0: message},
            first_personal=state.first_personal,
            changed_attributes=trial.attributes.changed_by_coordinator(trial.algorithm),
            global_x=state.x,
        )
        width = trial.step_sampler.width(int(dispatcher.problem.partition.sizes.max()))
        costs = sizes[ids] + 3 * self.fine_tune_steps * width
        most = 1 if hooked else int(np.clip(self.examples / costs.mean(), 1, _MOST_CLIENTS))
        tables = Tables(dispatcher.store, (MODELS, ALGORITHM) if hooked else MODELS, writes=False)
        task, tree = dispatcher.task(score_clients, "personalise"), halved(costs, most, chunk)
        found = dispatcher.backend.total(task, request, tree, tables)
        trial.attributes.clients |= found.changed_attributes
        if not (values := found.values):
            return found.pooled, None
        line: ClientScores = {"round": state.round, "client": [*values]}
        for prefix, name in found.pooled.statistics:
            for kind in (kind for kind in PREFIXES if PREFIXES[kind] == prefix):
                line[f"{kind}_{name}"] = [own.get(f"{prefix}_{name}") for own in values.values()]
        return found.pooled, line
