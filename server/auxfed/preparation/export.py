"""The model at a state's weights, as an object for the user and as a file."""

import copy
from functools import cached_property

import torch
from torch import Tensor, nn

from aux_opt import Vectors
from auxfed.coordinator.state import State
from auxfed.preparation.model import LEFT_OUT, frozen_fingerprint
from auxfed_client.model.frozen import NARROW, as_stored, replace_frozen
from auxfed_client.model.network import Network
from auxfed_client.model.personal import ClientModels
from auxfed_client.workers.job import Job


class Exporter:
    """Turns states into models. With `everything`, a file has what training never changes too.

    A `row` is the models' part of a client's state. Without one, personal weights are the first.
    """

    def __init__(self, network: Network, job: Job, everything: bool) -> None:
        self._network, self._everything = network, everything
        self._frozen, self._first_buffers = job.frozen, job.first_buffers
        self._personal, self._own = job.personal, job.own_model
        self.has_personal_models = job.has_personal_models
        self._cast = job.model.widened if job.precision == "full" else None

    def model(self, state: State) -> nn.Module:
        """Returns the model for the user to keep. Its frozen weights become plain tensors."""
        module, cast = self._loaded(self._network, state, None), self._cast
        plain = {
            n: t.to(cast) if cast and t.dtype in NARROW else t for n, t in self._frozen.items()
        }
        replace_frozen(module, plain)
        return module

    def another(self, state: State, row: Tensor | None = None) -> nn.Module:
        """Returns a further model, after `model`. They share their frozen weights."""
        module = self._network.module
        frozen = {id(p): p for p in module.parameters() if not p.requires_grad}
        network = Network(copy.deepcopy(module, frozen))
        network.lay_out(self._network.layout.names("personal"))
        return self._loaded(network, state, row)

    def tensors(self, state: State, row: Tensor | None = None) -> Vectors:
        """Returns what a model's file holds. It changes nothing, so any thread may call it."""
        network, everything, whole = self._network, self._everything, self._whole(state, row)
        trained = dict(zip(map(id, network.parameters), network.views(whole.weights), strict=True))
        tensors, buffers = {}, whole.buffers
        for name, value in network.module.state_dict(keep_vars=True).items():
            moved = name in buffers and not buffers[name].equal(self._first_buffers[name])
            if isinstance(value, Tensor) and (everything or moved or id(value) in trained):
                tensor = trained.get(id(value), buffers.get(name, as_stored(value))).detach()
                # Tied weights get a copy each.
                tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        return tensors

    @cached_property
    def notes(self) -> dict[str, str]:
        """The metadata of a model's file."""
        return {} if self._everything else {LEFT_OUT: frozen_fingerprint(self._frozen.values())}

    def _loaded(self, network: Network, state: State, row: Tensor | None) -> nn.Module:
        whole = self._whole(state, row)
        network.load(whole.weights)
        network.load_buffers(whole.buffers)
        return network.module.eval()

    def _whole(self, state: State, row: Tensor | None) -> ClientModels:
        width = self._personal.width
        if row is not None and self._own.width:
            return self._own.unpack(row[None, width:], state.x[:0], state.buffers).of(0)
        if state.first_personal is None:
            return ClientModels(state.x, state.buffers)
        personal = state.first_personal if row is None else row[:width]
        return self._personal.unpack(personal[None], state.x, state.buffers).of(0)
