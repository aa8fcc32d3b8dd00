"""The model at a state's weights, as an object for the user and as a file."""

import copy
from functools import cached_property

from torch import Tensor, nn

from aux_opt import Vectors
from auxfed.preparation.weights import LEFT_OUT, frozen_fingerprint
from auxfed.state.run_state import RunState
from auxfed_client.model.frozen import NARROW, as_stored, replace_frozen
from auxfed_client.model.network import Network
from auxfed_client.model.personal import ClientModels
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.states import OWN_MODEL, PERSONAL


class Exporter:
    """Turns states into models. With `everything`, a file has what training never changes too.

    `own` is the models' part of a client's state. Without it, personal weights are the first.
    """

    def __init__(
        self, network: Network, problem: Problem, personal: bool, everything: bool
    ) -> None:
        self._network, self._everything = network, everything
        self._frozen, self._first_buffers = problem.frozen, problem.first_buffers
        self._personal, self._own = problem.personal, problem.whole_model
        self.has_personal_models = personal
        self._cast = problem.model.widened if problem.precision == "full" else None

    def model(self, state: RunState) -> nn.Module:
        """Returns the model for the user to keep. Its frozen weights become plain tensors."""
        module, cast = self._loaded(self._network, state, None), self._cast
        plain = {
            n: t.to(cast) if cast and t.dtype in NARROW else t for n, t in self._frozen.items()
        }
        replace_frozen(module, plain)
        return module

    def another(self, state: RunState, own: Vectors | None = None) -> nn.Module:
        """Returns a further model, after `model`. They share their frozen weights."""
        module = self._network.module
        frozen = {id(p): p for p in module.parameters() if not p.requires_grad}
        network = Network(copy.deepcopy(module, frozen))
        network.lay_out(self._network.layout.names("personal"))
        return self._loaded(network, state, own)

    def tensors(self, state: RunState, own: Vectors | None = None) -> Vectors:
        """Returns what a model's file holds, to be read only. Any thread may call it."""
        network, everything, whole = self._network, self._everything, self._whole(state, own)
        trained = dict(zip(map(id, network.parameters), network.views(whole.weights), strict=True))
        tensors, buffers = {}, whole.buffers
        for name, value in network.module.state_dict(keep_vars=True).items():
            moved = name in buffers and not buffers[name].equal(self._first_buffers[name])
            if isinstance(value, Tensor) and (everything or moved or id(value) in trained):
                tensors[name] = trained.get(id(value), buffers.get(name, as_stored(value))).detach()
        return tensors

    @cached_property
    def notes(self) -> dict[str, str]:
        """The metadata of a model's file."""
        return {} if self._everything else {LEFT_OUT: frozen_fingerprint(self._frozen.values())}

    def _loaded(self, network: Network, state: RunState, own: Vectors | None) -> nn.Module:
        whole = self._whole(state, own)
        network.load(whole.weights)
        network.load_buffers(whole.buffers)
        return network.module.eval()

    def _whole(self, state: RunState, own: Vectors | None) -> ClientModels:
        if own and OWN_MODEL in own:
            return self._own.unpack(own[OWN_MODEL][None], state.x[:0], state.buffers).of(0)
        if state.first_personal is None:
            return ClientModels(state.x, state.buffers)
        personal = (own or {}).get(PERSONAL, state.first_personal)
        return self._personal.unpack(personal[None], state.x, state.buffers).of(0)
