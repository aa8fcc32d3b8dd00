"""The models that a run leaves besides its last shared one: the best, and each client's."""

import logging
from dataclasses import dataclass

from torch import Tensor, nn

from auxfed.backends.base import StateLost
from auxfed.coordinator.selection import best_key, is_model_key
from auxfed.coordinator.state import State
from auxfed.coordinator.store import ClientStore
from auxfed.preparation.export import Exporter
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")


@dataclass(frozen=True)
class Models:
    """Makes them when they are asked for."""

    exporter: Exporter
    last: State
    best: State | None
    personal: bool
    """Whether clients have models of their own."""
    rows: ClientStore | None
    """The models' part of the clients' states, unless they are lost."""

    def model(self, client: int | None, best: bool) -> nn.Module:
        return self.exporter.another(*self._parts(client, best))

    def file(self, client: int, best: bool) -> bytes:
        return self.exporter.file(*self._parts(client, best))

    def _parts(self, client: int | None, best: bool) -> tuple[State, Tensor | None]:
        if (state := self.best if best else self.last) is None:
            raise InputError("evaluation.select: this run has picked no best round")
        if client is None or not self.personal:
            return state, None
        if self.rows is None:
            raise InputError(
                "The clients' models are in the run's checkpoint, which is missing or behind its "
                "records. If the run was interrupted, resume it"
            )
        return state, self.rows.state(best_key(client) if best else client)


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
