"""Rounds in a hierarchy: edge servers average their groups, and now and then one another."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from aux_opt import Vectors
from aux_opt.interface.coordinator import ServerOptimizer
from auxfed.network.synchronous import senders
from auxfed.network.topology.nodes import Mixed, Node, Nodes, taken_from, under
from auxfed.state.run_state import Record
from auxfed_client.aggregators.groups import mean_over
from auxfed_client.aggregators.pipeline import BUFFERS, probe_name
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Answers, Task
from auxfed_common.settings.topology import TopologySettings

_GLOBAL, _EDGE = "global x", "edge "


class Hierarchy(Nodes):
    """Each edge server adds its group's Δ to its model. `groups` has each client's, or −1.

    In a round in which they meet, every mean is over all the groups. The coordinator then takes
    the outer step, along the change of their mean model since the last meeting. If the algorithm
    `folds`, an edge server's model and its Δ cross the backhaul as one vector.
    """

    def __init__(
        self, *arguments: Any, groups: Indices, settings: TopologySettings, folds: bool
    ) -> None:
        super().__init__(*arguments)
        self._groups, self._settings, self._folds = groups, settings, folds
        self._meets, self._population = self.round % settings.every == 0, self._roles.population
        self._shares = self._shares_of(self._population.ids)
        self._global = self._before.get(_GLOBAL, self._state.x)
        self._edges = self._stored()
        self._moved: dict[int, Node] = {}

    def nodes(self) -> dict[int, Node]:
        return {number: self._edges[number] for number in self._reached_by(self.cohort)}

    def probe(self, nodes: Mapping[int, Node]) -> dict[int, Tensor]:
        answers = self._ask(Task("gradient"), nodes, {})
        self._cross_backhaul(self.x.nbytes)
        g_f: dict[int, Tensor] = {}
        for groups in self._circles(answers):
            g_f |= dict.fromkeys(groups, mean_over(answers.sent, probe_name("x"), groups))
        return g_f

    def train(
        self, nodes: Mapping[int, Node], messages: Mapping[int, Vectors], outer: ServerOptimizer
    ) -> Iterator[Mixed]:
        answers, pipeline = self._ask(Task("train"), nodes, messages), self._trial.pipeline
        numbers = sum(route.size for route in pipeline.channels.values())
        self._cross_backhaul(numbers * self.x.itemsize + self._buffer_bytes)
        if not self._folds:
            self._cross_backhaul(self.x.nbytes)
        answered, steps = self._shares_of(senders(answers)), np.zeros((2, len(self._edges)))
        for each in answers.training:
            steps[:, self._groups[each.visit[0]]] += each.weight * each.steps, each.weight

        def means(groups: list[int], x: Tensor) -> Vectors:
            found = {
                "x": x,
                "share": x.new_tensor(answered[groups].sum() / self._shares[groups].sum()),
            }
            for name, route in pipeline.channels.items():
                sent = answered[groups].any()
                mean = mean_over(answers.sent, name, groups) if sent else x.new_zeros(route.size)
                found[name] = mean.reshape(route.shape)
            return found

        for groups in self._circles(answers):
            received = means(groups, self.x if self._meets else nodes[groups[0]].x)
            changes = mean_over(answers.sent, BUFFERS, groups) if pipeline.buffers else None
            total, weight = steps[:, groups].sum(1).tolist()
            for number in groups:
                x, buffers = nodes[number].x, self._buffers_after(changes)
                own = means([number], x) if self._meets else received
                yield Mixed(number, x, buffers, received | {"own": own}, total / weight)

    def keep(self, number: int, node: Node, delta: Tensor | None, outer: ServerOptimizer) -> None:
        self._moved[number] = node if delta is None else replace(node, x=node.x + delta.to(node.x))

    def conclude(self, outer: ServerOptimizer) -> tuple[Tensor, Vectors]:
        edges, shares = self._edges | self._moved, self._shares.tolist()
        x, moments = self._averaged(edges.values(), shares), dict(self._state.outer)
        if self._meets:
            x = self._global = outer(moments, self._global, x - self._global).to(x)
            edges = {number: replace(edge, x=x) for number, edge in edges.items()}
        self._measure_consensus(edges.values(), shares, x)
        self._edges = edges
        return x, moments

    def kept(self) -> dict[Any, Tensor]:
        kept = super().kept() | {_GLOBAL: self._global}
        for number, edge in self._edges.items():
            name = f"{_EDGE}{number}/"
            kept |= {} if edge.x is self._global else {f"{name}x": edge.x}
            kept |= under(f"{name}buffers/", edge.buffers)
            kept |= under(f"{name}algorithm/", edge.algorithm)
        return kept

    def record(self) -> Record:
        return {"bytes_backhaul": 0} | super().record()

    def _stored(self) -> dict[int, Node]:
        numbers = range(len(self._shares))
        if _GLOBAL not in self._before:
            return dict.fromkeys(numbers, Node(self._global, {}, self._state.algorithm))
        own: dict[str, Vectors] = defaultdict(dict)
        for key, value in self._before.items():
            edge, _, name = str(key).partition("/")
            own[edge][name] = value
        return {
            number: Node(
                x=(kept := own[f"{_EDGE}{number}"]).get("x", self._global),
                buffers=taken_from("buffers/", kept),
                algorithm=taken_from("algorithm/", kept),
            )
            for number in numbers
        }

    def _circles(self, answers: Answers) -> list[list[int]]:
        """Returns the sets of groups that are each to get one mean."""
        numbers = self._reached_by(senders(answers))
        return [numbers] if self._meets else [[number] for number in numbers]

    def _reached_by(self, clients: Indices) -> list[int]:
        return [*self._edges] if self._meets else np.unique(self._groups[clients]).tolist()

    def _shares_of(self, clients: Indices) -> Any:
        """Returns Σ q_i over those of the clients that are in each group."""
        shares = self._population.shares(clients)
        return np.bincount(self._groups[clients], shares, self._groups.max() + 1)

    def _cross_backhaul(self, size: int) -> None:
        """In a meeting, each edge server sends so many bytes, and then receives as many."""
        if self._meets:
            settings = self._settings
            self._totals.update(bytes_backhaul=2 * size * len(self._edges), exchanges=1)
            sending = 2 * size * 8e-6 / (settings.backhaul_mbps or np.inf)
            self._wait_until(self._now + settings.backhaul_latency_seconds + sending)

    def _nodes_of(self, clients: Indices) -> Indices:
        return self._groups[clients]

    @property
    def _has_speeds(self) -> bool:
        return bool(self._settings.backhaul_mbps or self._settings.backhaul_latency_seconds)
