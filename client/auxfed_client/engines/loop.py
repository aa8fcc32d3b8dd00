"""The engine for any module: one client at a time, through ordinary autograd."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

from aux_opt.transforms import Decay
from auxfed_client.capture.rowwise import per_example_form
from auxfed_client.capture.step import capture
from auxfed_client.data.batches import Batch, Step
from auxfed_client.engines.base import Engine
from auxfed_client.engines.passes import Passes
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.info import ModelInfo
from auxfed_client.model.learner import Learner
from auxfed_client.model.purity import Uncapturable
from auxfed_client.randomness import seed_globals


class LoopEngine(Engine):
    """The engine that takes one client at a time, through ordinary autograd.

    `check_state` is called after each client's pass, with a batch that it has just taken.
    """

    def __init__(
        self, learner: Learner, decay: Decay, info: ModelInfo, check_state: Callable[[Batch], None]
    ) -> None:
        super().__init__(learner, decay, info)
        self._check_state = check_state
        self.first_buffers = self.network.buffers()
        self._forms: dict[int, str | None] = {}

    def groups(self, clients: int) -> list[slice]:
        return [slice(index, index + 1) for index in range(clients)]

    def forget(self) -> None:
        self._forms.clear()

    def data_gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, Tensor]:
        loss, gradient = self.client_gradient(weights.view(-1), step, 0, buffers, keep)
        return loss[None], gradient[None]

    def client_gradient(
        self, weights: Tensor, step: Step, client: int, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns one client's loss and gradient, at weights [P]."""
        learner, network, batch = self.learner, self.network, step.batch(client)
        network.load(weights)
        stacked = isinstance(step.shapes[client], int)
        pieces = self._pieces(batch, buffers) if stacked else [batch]
        network.load_buffers(buffers.of(client))
        seed_globals(batch.seed, weights.device)
        total = weights.new_zeros(())
        with learner.differentiating():
            for piece in pieces:
                with learner.purity.guarded():
                    losses = learner.losses(piece)[1]
                    learner.backward(loss := learner.total(losses, piece.weights))
                total += learner.recorded(losses, loss)
            gradient = learner.gradient()
        if keep:
            network.save(weights)
            network.check_buffers()
            for name, value in network.live_buffers():
                moving = name in self.info.moving_buffers or name in buffers.own
                if moving or not value.equal(buffers.start[name]):
                    buffers.store({name: value[None]}, slice(client, client + 1))
        self._check_state(pieces[-1])
        self.passes += Passes(1)
        return total, gradient

    def fixed_buffers_hold(self, buffers: ClientBuffers) -> bool:
        """Returns whether the buffers that graphs take for constants keep their first values."""
        moving = self.info.moving_buffers
        return buffers.own.keys() <= set(moving) and buffers.as_first(self.first_buffers, moving)

    def _pieces(self, batch: Batch, buffers: ClientBuffers) -> list[Batch]:
        """Cuts a very large batch, if the whole and each piece treat an example in the same way."""
        size = self.info.largest_batch()
        if len(batch) <= size or not self.fixed_buffers_hold(buffers):
            return [batch]
        starts = [*range(0, len(batch) - 1, size), len(batch)]  # no piece is a lone example
        pieces = [batch.part(slice(*ends)) for ends in pairwise(starts)]
        whole = self._form(batch)
        return pieces if whole and all(self._form(piece) == whole for piece in pieces) else [batch]

    def _form(self, batch: Batch) -> str | None:
        if len(batch) not in self._forms:
            try:
                parts = self.learner, batch, self.first_buffers, self.info.moving_buffers
                self._forms[len(batch)] = per_example_form(capture(*parts, dry=True))
            except Uncapturable:
                self._forms[len(batch)] = None
        return self._forms[len(batch)]
