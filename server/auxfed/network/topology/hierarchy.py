"""Rounds in a hierarchy: edge servers average their groups, and now and then one another.

Each edge server keeps a model and runs the usual round for its group, so for AuxMOM g_f is the
group's mean gradient. In every round it adds its group's Δ to its model. Every `topology.every`
rounds the edge servers meet. In that round each mean, the probe's too, is over all the groups. The
coordinator then takes the outer step along the change of their mean model since the last meeting,
and all go on from the result. With `every: 1` this gives the star's weights, up to rounding.

If no client answers in a meeting's round, the edge servers still average their models, and call no
hook. In a meeting, an edge server's own channels are scaled by its share of the answers divided by
its share of the clients, so that their weighted mean is what all receive. Only what clients send is
compressed.
"""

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
        self._meets = self.round % settings.every == 0
        ids = self._population.ids
        self._shares = np.bincount(groups[ids], self._population.shares(ids))
        self._global = self._before.get(_GLOBAL, self._state.x)
        self._edges = self._stored()
        self._moved: dict[int, Node] = {}

    def nodes(self) -> dict[int, Node]:
        return {number: self._edges[number] for number in self._reached_by(self.cohort)}

    def probe(self, nodes: Mapping[int, Node]) -> dict[int, Tensor]:
        answers, g_f = self._ask(Task("gradient"), nodes, {}), dict[int, Tensor]()
        for groups in self._circles(answers):
            self._cross_backhaul(self.x.nbytes)
            g_f |= dict.fromkeys(groups, mean_over(answers.sent, probe_name("x"), groups))
        return g_f

    def train(
        self, nodes: Mapping[int, Node], messages: Mapping[int, Vectors], outer: ServerOptimizer
    ) -> Iterator[Mixed]:
        answers, pipeline = self._ask(Task("train"), nodes, messages), self._trial.pipeline
        numbers = sum(route.size for route in pipeline.channels.values())
        numbers = numbers + len(self.x) * (not self._folds) if answers.visits else len(self.x)
        self._cross_backhaul(numbers * self.x.itemsize + self._buffer_bytes)
        steps = np.zeros((2, len(self._edges)))
        for each in answers.training:
            steps[:, self._groups[each.visit[0]]] += each.weight * each.steps, each.weight
        for groups in self._circles(answers):
            x = self.x if self._meets else nodes[groups[0]].x
            received = self._means(answers, groups) | {"x": x}
            changes = mean_over(answers.sent, BUFFERS, groups) if pipeline.buffers else None
            total, weight = steps[:, groups].sum(1).tolist()
            for number in groups:
                x, buffers = nodes[number].x, self._buffers_after(changes)
                turnout = steps[1, number] / weight / self._shares[number]
                own = self._own_means(answers, number, turnout) if self._meets else received
                yield Mixed(number, x, buffers, received | {"own": own | {"x": x}}, total / weight)

    def _means(self, answers: Answers, groups: list[int]) -> Vectors:
        routes = self._trial.pipeline.channels.items()
        return {n: mean_over(answers.sent, n, groups).reshape(route.shape) for n, route in routes}

    def _own_means(self, answers: Answers, number: int, turnout: float) -> Vectors:
        """Returns a group's means in a meeting, scaled so that their weighted mean is the whole."""
        if turnout:
            return {name: turnout * mean for name, mean in self._means(answers, [number]).items()}
        return {n: self.x.new_zeros(r.shape) for n, r in self._trial.pipeline.channels.items()}

    def keep(self, number: int, node: Node, delta: Tensor | None, outer: ServerOptimizer) -> None:
        self._moved[number] = node if delta is None else replace(node, x=node.x + delta.to(node.x))

    def conclude(self, outer: ServerOptimizer) -> tuple[Tensor, Vectors]:
        edges, shares = self._edges | self._moved, self._shares.tolist()
        x, moments = self._averaged(edges.values(), shares), dict(self._state.outer)
        if self._meets:
            x = self._global = outer(moments, self._global, x - self._global).to(x)
            buffers = self._own_buffers(self.buffers)
            edges = {n: replace(edge, x=x, buffers=buffers) for n, edge in edges.items()}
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
        if not answers.visits:
            return []
        numbers = self._reached_by(senders(answers))
        return [numbers] if self._meets else [[number] for number in numbers]

    @property
    def _goes_on_without_answers(self) -> bool:
        return self._meets and any(edge.x is not self._global for edge in self._edges.values())

    def _reached_by(self, clients: Indices) -> list[int]:
        return [*self._edges] if self._meets else np.unique(self._groups[clients]).tolist()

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
        return self._settings.may_be_timed
