"""The models that a run leaves: the last global one, the best, and each client's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import nn

from aux_opt import Vectors
from auxfed.preparation.export import Exporter
from auxfed.state.run_state import RunState
from auxfed.state.store import ClientStore
from auxfed_client.workers.states import BEST, MODELS
from auxfed_common.errors import InputError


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

    def _own(self, client: int | None, best: bool) -> Vectors:
        """Returns what a client has of its own, if anything."""
        if best and self.best_round is None:
            raise InputError("evaluation.select: this run has picked no best round")
        if client is None or not self.personal:
            return {}
        if self.rows is None:
            raise InputError(
                "The clients' models are in the run's checkpoint, which is missing or behind its "
                "records. If the run was interrupted, resume it"
            )
        prefix = BEST if best and self.best_round != self.round else ""
        return {
            n.removeprefix(prefix): t for n, t in self.rows.state(client, prefix + MODELS).items()
        }


@dataclass(frozen=True)
class LiveModels(Models):
    """The models of a run that has just ended in this process."""

    exporter: Exporter
    module: nn.Module
    last: RunState
    best: RunState | None

    @property
    def personal(self) -> bool:
        return self.exporter.has_personal_models

    def model(self, client: int | None, best: bool) -> nn.Module:
        own = self._own(client, best)
        if client is None and not best:
            return self.module
        return self.exporter.another(self._state(best), own)

    def weights(self, client: int | None, best: bool) -> Vectors:
        own = self._own(client, best)
        tensors = sorted(self.exporter.tensors(self._state(best), own).items())
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors}

    def _state(self, best: bool) -> RunState:
        return self.best if best and self.best else self.last
