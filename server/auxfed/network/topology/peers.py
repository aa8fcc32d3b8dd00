"""How a graph's nodes lie in the clients' store, which saves, spills and scores their models."""

from dataclasses import replace

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed.network.topology.nodes import Node, taken_from, under
from auxfed.state.store import ClientStore
from auxfed_client.data.partition import Indices
from auxfed_client.model.personal import ClientModels, Packing
from auxfed_client.workers.states import NODE, OWN_MODEL

_ALGORITHM, _OUTER, _PUBLIC = f"{NODE}algorithm/", f"{NODE}outer/", f"{NODE}public"


class Peers:
    """Reads the nodes, and stages their changes. A stored model has all of its buffers."""

    def __init__(self, store: ClientStore, whole_model: Packing) -> None:
        self._store, self._size = store, whole_model.weights
        self._packing = replace(whole_model, weights=0)
        self._state_names: dict[int, list[str]] = {}
        """For each node that has been read, the names of the state that a hook may drop."""

    def begin(self, clients: Indices, first: Node) -> None:
        """Makes every node the first, unless they have begun. That doesn't count as a visit."""
        if not self._store.places(int(clients[0]), OWN_MODEL):
            tensors = self._tensors(first)
            for client in clients.tolist():
                self._store.restore(client, tensors, round=0, whole=False)

    def read(self, client: int) -> Node:
        kept = self._store.state(client, (OWN_MODEL, _ALGORITHM, _OUTER))
        model = self._unpacked(kept.pop(OWN_MODEL))
        self._state_names[client] = [*kept]
        return Node(*model, taken_from(_ALGORITHM, kept), taken_from(_OUTER, kept))

    def read_model(self, client: int) -> Node:
        return Node(*self._unpacked(self._store.state(client, OWN_MODEL)[OWN_MODEL]), {})

    def write(self, client: int, node: Node) -> None:
        self._store.stage(client, dict.fromkeys(self._state_names[client]) | self._tensors(node))

    def read_public(self, client: int, first: Tensor) -> Tensor:
        """Returns a node's model as its neighbours know it, under compression."""
        return self._store.state(client, _PUBLIC).get(_PUBLIC, first)

    def write_public(self, client: int, public: Tensor) -> None:
        self._store.stage(client, {_PUBLIC: public})

    def _unpacked(self, row: Tensor) -> tuple[Tensor, Vectors]:
        if not self._packing.buffers:
            return row, {}
        model = self._packing.unpack(row[None, self._size :], row[: self._size], {}).of(0)
        return model.weights, model.buffers

    def _tensors(self, node: Node) -> Vectors:
        row = node.x
        if self._packing.buffers:
            row = torch.cat([row, self._packing.pack(ClientModels(row, node.buffers), 1)[0]])
        return {OWN_MODEL: row} | under(_ALGORITHM, node.algorithm) | under(_OUTER, node.outer)
