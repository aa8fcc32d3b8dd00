"""What a graph and a hierarchy share: nodes that each keep a model and an algorithm's state."""

from abc import abstractmethod
from ast import literal_eval
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.interface.coordinator import ServerOptimizer
from auxfed.network.base import Call
from auxfed.network.replies import Received
from auxfed.network.synchronous import Synchronous
from auxfed.state.run_state import Record
from auxfed_client.aggregators.base import TooFewAnswers
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Answers, Message, Task
from auxfed_client.model.buffers import changed_since, with_changes


@dataclass(frozen=True)
class Node:
    """What a peer or an edge server keeps. Nothing writes to its tensors."""

    x: Tensor
    buffers: Vectors
    """Its float buffers that training changes. The others are the same on all nodes."""
    algorithm: dict[Any, Tensor]
    outer: Vectors = field(default_factory=dict)


class Mixed(NamedTuple):
    """What has reached a node by the end of the exchange of local steps."""

    number: int
    x: Tensor
    """What its Δ is to be added to."""
    buffers: Vectors
    received: dict[str, Any] | None
    """For the algorithm's `aggregate`. None if the step has been taken already."""
    steps: float
    """The mean of K_i."""


class Nodes(Synchronous):
    """A round in which each node is the coordinator of its own model."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._population = self._roles.population
        self._common_buffers = self.buffers
        """Those that the clients measure their changes from."""
        self._consensus: float | None = None

    @abstractmethod
    def nodes(self) -> dict[int, Node]:
        """Returns the nodes that take part in the round, by number."""

    @abstractmethod
    def probe(self, nodes: Mapping[int, Node]) -> dict[int, Tensor]:
        """Runs the probe, and returns g_f for each node that it reaches."""

    @abstractmethod
    def train(
        self, nodes: Mapping[int, Node], messages: Mapping[int, Vectors], outer: ServerOptimizer
    ) -> Iterator[Mixed]:
        """Runs the local steps. Each node that it yields must be given to `keep`."""

    @abstractmethod
    def keep(self, number: int, node: Node, delta: Tensor | None, outer: ServerOptimizer) -> None:
        """Moves a node along its Δ, and keeps it for the next round."""

    @abstractmethod
    def conclude(self, outer: ServerOptimizer) -> tuple[Tensor, Vectors]:
        """Returns the nodes' mean model, and the state of the coordinator's own outer step."""

    @abstractmethod
    def _nodes_of(self, clients: Indices) -> Indices:
        """Returns the node whose model each client trains."""

    @property
    @abstractmethod
    def _has_speeds(self) -> bool:
        """Whether its own links make the clock run."""

    def record(self) -> Record:
        clock = {"simulated_seconds": self._waited} if self._has_speeds else {}
        return super().record() | clock | {"consensus": self._consensus}

    def _ask(
        self, task: Task, nodes: Mapping[int, Node], messages: Mapping[int, Vectors]
    ) -> Answers:
        """Gives the task to each client of these nodes, with its node's model and message."""
        common = changed_since(self._problem.first_buffers, self.buffers)
        sent = {0: Message(self.x, common, {}, self.lr)}
        for number, node in nodes.items():
            buffers = common | node.buffers if node.buffers else common
            sent[1 + number] = Message(node.x, buffers, messages.get(number, {}), self.lr)
        clients = np.setdiff1d(self.cohort, self.lost, True)
        call = Call(self._request(task, sent), clients, 1 + self._nodes_of(clients))
        answers = self._exchange(call).answers
        if not (answers.visits or self._goes_on_without_answers):
            raise TooFewAnswers
        return answers

    @property
    def _goes_on_without_answers(self) -> bool:
        """Whether the nodes have something to do in a round in which no client answers."""
        return False

    def _decode_buffers(self, replies: Received, before: Vectors) -> None:
        """Each node gets its own, from `_buffers_after`."""

    def _own_buffers(self, buffers: Vectors) -> Vectors:
        return {n: b for n, b in buffers.items() if n in self._moving and b.is_floating_point()}

    def _buffers_after(self, changes: Tensor | None) -> Vectors:
        if changes is None:
            return {}
        return self._own_buffers(with_changes(self._common_buffers, changes))

    def _averaged(self, nodes: Iterable[Node], shares: Iterable[float]) -> Tensor:
        """Returns the nodes' mean weights, and makes their mean buffers the global model's."""
        x, common = torch.zeros_like(self.x), self._own_buffers(self._common_buffers)
        buffers = {name: torch.zeros_like(value) for name, value in common.items()}
        for node, share in zip(nodes, shares, strict=True):
            x.add_(node.x, alpha=share)
            for name, total in buffers.items():
                total.add_(node.buffers.get(name, common[name]), alpha=share)
        self.buffers = self.buffers | buffers
        return x

    def _measure_consensus(self, nodes: Iterable[Node], shares: Iterable[float], x: Tensor) -> None:
        gap, self._consensus = torch.empty_like(x), 0.0
        for node, share in zip(nodes, shares, strict=True):
            self._consensus += share * torch.sub(node.x, x, out=gap).dot(gap).item()


def under(prefix: str, values: Mapping[Any, Tensor]) -> Vectors:
    """Names the tensors by a prefix and their keys, which may be numbers or tuples."""
    return {f"{prefix}{key!r}": value for key, value in values.items()}


def taken_from(prefix: str, tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Undoes `under`."""
    own = (name for name in tensors if str(name).startswith(prefix))
    return {literal_eval(name.removeprefix(prefix)): tensors[name] for name in own}
