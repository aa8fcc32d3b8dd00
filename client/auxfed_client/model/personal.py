"""What clients keep of a model between rounds, and the whole models that they make with it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.model.buffers import ClientBuffers


@dataclass(frozen=True)
class ClientModels:
    """The whole model of each client of a group. Nothing writes to it."""

    weights: Tensor
    """[N] if they all have the same, or else [C, N]."""
    buffers: Vectors
    own_buffers: Vectors = field(default_factory=dict)
    """[C, ...], in place of some of `buffers`."""

    def client_buffers(self, clients: int) -> ClientBuffers:
        """Returns a copy of the buffers, for passes to change."""
        buffers = ClientBuffers(self.buffers, clients)
        buffers.own = {name: rows.clone() for name, rows in self.own_buffers.items()}
        return buffers

    def with_shared(self, weights: Tensor) -> Tensor:
        """Returns [P] or [n, P] weights followed by the personal ones, or N weights as they are."""
        width = weights.shape[-1]
        if width == self.weights.shape[-1]:
            return weights
        personal = self.weights[: len(weights)] if weights.ndim == 2 else self.weights
        return torch.cat([weights.expand(*personal.shape[:-1], -1), personal[..., width:]], -1)

    def of(self, client: int) -> "ClientModels":
        """Returns one client's model."""
        own = {name: rows[client] for name, rows in self.own_buffers.items()}
        weights = self.weights if self.weights.ndim == 1 else self.weights[client]
        return ClientModels(weights, self.buffers | own)


@dataclass(frozen=True)
class Packing:
    """How the flat vector's last weights, and some buffers, lie in a row of a client's state.

    A buffer is kept as its bytes, since it may be of any type.
    """

    weights: int = 0
    buffers: Vectors = field(default_factory=dict)
    """The buffers, as they are in the first model."""
    dtype: torch.dtype = torch.float32

    @property
    def width(self) -> int:
        return self.weights + sum(self._widths())

    def _widths(self) -> list[int]:
        return [-(-buffer.nbytes // self.dtype.itemsize) for buffer in self.buffers.values()]

    def pack(self, models: ClientModels, clients: int) -> Tensor:
        """Returns a row for each client."""
        weights, buffers = models.weights, models.client_buffers(clients)
        rows = weights.new_zeros(clients, self.width)
        own, *parts = rows.split([self.weights, *self._widths()], 1)
        own.copy_(weights[..., weights.shape[-1] - self.weights :])
        for (name, first), part in zip(self.buffers.items(), parts, strict=True):
            if first.numel():
                values = first.new_empty(clients, *first.shape, device=rows.device)
                values.copy_(buffers.rows(name, slice(0, clients)))
                part.view(torch.uint8)[:, : first.nbytes] = values.view(clients, -1).view(
                    torch.uint8
                )
        return rows

    def unpack(self, rows: Tensor, others: Tensor, buffers: Vectors) -> ClientModels:
        """Returns the models with these rows, after the `others` weights and beside `buffers`."""
        own, *parts = rows.split([self.weights, *self._widths()], 1)
        own_buffers, common = {}, dict(buffers)
        for (name, first), part in zip(self.buffers.items(), parts, strict=True):
            common[name] = first.to(rows.device)
            if first.numel():
                raw = part.view(torch.uint8)[:, : first.nbytes].reshape(-1).clone()
                values = raw.view(first.dtype).view(len(rows), *first.shape)
                if not values.equal(common[name].expand_as(values)):  # graphs hold for the first
                    own_buffers[name] = values
        weights = torch.cat([others.expand(len(rows), -1), own], 1) if self.weights else others
        return ClientModels(weights, common, own_buffers)
