"""The models that a run leaves: the last global one, the best, and each client's."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from aux_opt import Vectors
from auxfed.backends.base import StateLost
from auxfed.coordinator.selection import best_key, is_model_key
from auxfed.coordinator.state import State
from auxfed.coordinator.store import ClientStore
from auxfed.preparation.export import Exporter
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")


@dataclass(frozen=True)
class Models(ABC):
    """Makes each model when it is asked for. A `client` of None stands for the global model."""

    round: int
    best_round: int | None
    rows: ClientStore | None
    """The models' part of the clients' states, unless they are lost."""

    @property
    @abstractmethod
    def personal(self) -> bool:
        """Whether clients have models of their own."""

    @abstractmethod
    def model(self, client: int | None, best: bool) -> nn.Module: ...

    @abstractmethod
    def weights(self, client: int | None, best: bool) -> Vectors: ...

    def _row(self, client: int | None, best: bool) -> Tensor | None:
        """Returns what a client has of its own, if anything."""
        if best and self.best_round is None:
            raise InputError("evaluation.select: this run has picked no best round")
        if client is None or not self.personal:
            return None
        if self.rows is None:
            raise InputError(
                "The clients' models are in the run's checkpoint, which is missing or behind its "
                "records. If the run was interrupted, resume it"
            )
        earlier = best and self.best_round != self.round
        return self.rows.state(best_key(client) if earlier else client)


@dataclass(frozen=True)
class LiveModels(Models):
    """The models of a run that has just ended in this process."""

    exporter: Exporter
    module: nn.Module
    last: State
    best: State | None

    @property
    def personal(self) -> bool:
        return self.exporter.has_personal_models

    def model(self, client: int | None, best: bool) -> nn.Module:
        row = self._row(client, best)
        if client is None and not best:
            return self.module
        return self.exporter.another(self._state(best), row)

    def weights(self, client: int | None, best: bool) -> Vectors:
        row = self._row(client, best)
        return dict(sorted(self.exporter.tensors(self._state(best), row).items()))

    def _state(self, best: bool) -> State:
        return self.best if best and self.best else self.last


def model_rows(store: ClientStore, width: int, budget: float) -> ClientStore | None:
    """Returns the first `width` of each client's state, in a store that outlasts the workers."""
    rows = ClientStore(width, store.dtype, budget)
    store.discard()  # what a round that was abandoned had staged
    try:
        for key in filter(is_model_key, store.changed_after(-1)):
            if (row := store.latest(key, width)) is not None:
                rows.stage([key], [row])
    except StateLost:
        log.warning("A node left with clients' models. Resume the run to make them again.")
        return None
    rows.commit(0)
    return rows
