"""Rounds on a graph: each client keeps a model, and mixes it with its neighbours'.

The nodes are the clients that can train, in the order of their numbers. Each runs the usual round
as its own coordinator, with its own state. For AuxMOM, g_f is the neighbourhood's mean gradient.
`result.state` is empty. A complete graph on which everyone answers gives the star's weights, up to
rounding.

**Mixing.** The weights are Metropolis's, W_ij = 1/(1 + the larger degree), with the rest of a row
on the diagonal. That textbook matrix needs `cohort.weighting: uniform`. By default clients weigh
q_i, and W_ij = q_j/max(Q_i, Q_j), where Q_i is the weight of i and its neighbours. W is made anew
for each exchange on the nodes that answer it, so its rows always sum to one and mixing keeps the
mean model. A node that is absent, or isn't in the cohort, keeps what it had.

**A round.** Each node takes its local steps, and then x_i ← Σ W_ij·x_j + the outer step along Σ
W_ij·Δ_j. With the default outer step, that is the mean of the neighbours' trained models. Float
buffers are mixed too. With `topology.gossip_rate` γ, each value v_i becomes v_i + γ·Σ W_ij·(v_j −
v_i), though the probe always takes the whole mean.

**Compression.** `compression.update` turns on CHOCO-SGD. A node sends the compressed change of a
public copy x̂ of its model, and those copies take the models' place in the sum. This feeds the
error back, whatever `error_feedback` says. If Δ travels too, its compressed values take its place
in the sum. An unbiased compressor is scaled so that it contracts. A link that was out of use pays
for the changes of x̂ that it missed, or for a whole model if that is less. `compression.probe`
compresses what the nodes send in a probe.

**Traffic.** A link carries the model and each channel, and a probe takes an exchange of its own.
The model and Δ travel as one vector, unless the algorithm has its own `aggregate` or the outer step
is other than `lookahead`. So FedAvg sends one vector, and AuxMOM and gradient tracking send two.

**Time.** A node's upload and its download are each shared evenly among its links. A link's speed is
the least of its two shares and its own `mbps`. Its latency is its own, or else the larger of its
ends'. A node sends when its work is done, and the exchange ends when the last message has arrived.
`system.deadline_seconds` bounds only the work.

**Limits.** All the nodes' updates come to the coordinator's process, so they must fit in a quarter
of its memory. The models spill to disk as clients' states do. A client hook of your own that is
sent a message sees one node at a time, as do steps of your own, which is slower than a batch of
nodes.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.interface.coordinator import ServerOptimizer
from auxfed.network.base import Call
from auxfed.network.bill import duration, no_costs
from auxfed.network.synchronous import senders
from auxfed.network.topology.graphs import Graph
from auxfed.network.topology.links import Links
from auxfed.network.topology.mixing import ByNode, Mixing
from auxfed.network.topology.nodes import Mixed, Node, Nodes
from auxfed.network.topology.peers import Peers
from auxfed.state.run_state import Record
from auxfed_client.aggregators.pipeline import BUFFERS, Route, probe_name
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Answers, Cost, Costs, Task

_RECENT = 8
"""So many trained models are kept, in the processor's cache, for the next nodes to mix."""


class Gossip(Nodes):
    """x_i ← Σ W_ij·x_j + the outer step along Σ W_ij·Δ_j.

    If that step is plain, it `folds`: each node takes it first, and sends one vector. `rate` is the
    share of the way that a model, and each channel's value, moves towards its neighbours'.
    """

    def __init__(self, *arguments: Any, graph: Graph, rate: float, folds: bool) -> None:
        super().__init__(*arguments)
        self._graph, self._rate, self._folds = graph, rate, folds
        self._peers = Peers(self.dispatcher.store, self._problem.whole_model)
        self._links = Links(graph, self._system, self._before)

    def nodes(self) -> dict[int, Node]:
        self._peers.begin(self._population.ids, Node(self.x, self.buffers, self._state.algorithm))
        nodes = {client: self._peers.read(client) for client in self.cohort.tolist()}
        return {i: replace(n, buffers=self._own_buffers(n.buffers)) for i, n in nodes.items()}

    def probe(self, nodes: Mapping[int, Node]) -> dict[int, Tensor]:
        answers = self._ask(Task("gradient"), nodes, {})
        self._send(ids := senders(answers), self._bytes(self._trial.pipeline.probe))
        g_f = self._mixing(ids)(_rows_of(answers, probe_name("x")))
        return dict(zip(ids.tolist(), g_f, strict=True))

    def train(
        self, nodes: Mapping[int, Node], messages: Mapping[int, Vectors], outer: ServerOptimizer
    ) -> Iterator[Mixed]:
        answers = self._ask(Task("train"), nodes, messages)
        ids, routes = senders(answers), dict(self._trial.pipeline.channels)
        nodes, mixing = {i: nodes[i] for i in ids.tolist()}, self._mixing(ids)
        folded = _rows_of(answers, "delta") if self._folds and routes.pop("delta") else None

        @lru_cache(maxsize=_RECENT)
        def model_of(i: int) -> Tensor:
            return nodes[i].x if folded is None else outer({}, nodes[i].x, folded(i))

        sizes = (self._buffer_bytes, 0), *map(self._bytes, routes.values())
        self._send(ids, *sizes, with_model=True)
        rows, means = {name: _rows_of(answers, name) for name in routes}, {}
        for name, route in routes.items():
            known = self._decoded(name, nodes, rows[name]) if route.kind == "update" else None
            weights = mixing if route.weighted else self._mixing(ids, weighted=False)
            means[name] = weights.towards(rows[name], known, self._rate)
        buffers: Iterator[Tensor | None] = repeat(None)
        if BUFFERS in answers.sent.rows:
            buffers = mixing.towards(_rows_of(answers, BUFFERS), None, self._rate)
        steps = {each.visit[0]: each.steps for each in answers.training}
        counts = mixing.towards(lambda i: torch.tensor(steps[i]).double(), None, self._rate)
        models = mixing.towards(model_of, self._published(nodes, model_of), self._rate)
        for i, x in zip(nodes, models, strict=True):
            after = self._buffers_after(next(buffers))
            if self._folds:
                yield Mixed(i, x, after, received=None, steps=0)
                continue
            mean = {name: next(each).reshape(routes[name].shape) for name, each in means.items()}
            own = {name: rows[name](i).reshape(routes[name].shape) for name in routes}
            received = mean | {"x": x, "own": own | {"x": nodes[i].x}}
            yield Mixed(i, x, after, received, next(counts).item())

    def keep(self, number: int, node: Node, delta: Tensor | None, outer: ServerOptimizer) -> None:
        if delta is not None:
            moments = dict(node.outer)
            node = replace(node, x=outer(moments, node.x, delta).to(node.x), outer=moments)
        self._peers.write(number, replace(node, buffers=self.buffers | node.buffers))

    def conclude(self, outer: ServerOptimizer) -> tuple[Tensor, Vectors]:
        self.dispatcher.store.settle()
        ids = self._population.ids.tolist()
        shares = self._population.shares(self._population.ids).tolist()
        x = self._averaged(map(self._peers.read_model, ids), shares)
        self._measure_consensus(map(self._peers.read_model, ids), shares, x)
        return x, {}

    def kept(self) -> dict[Any, Tensor]:
        return super().kept() | self._links.kept()

    def record(self) -> Record:
        self._costs[Cost.bytes_up] = 0  # nothing goes to a coordinator
        return {"bytes_peer": 0, "links": 0} | super().record()

    def _decoded(self, name: str, nodes: Iterable[int], value_of: ByNode) -> ByNode | None:
        """Returns the nodes' values as their neighbours decode them, unless those are exact."""
        if not (compression := self._trial.pipeline.links):
            return None
        decoded, seed = {}, self._trial.seed
        for i in nodes:  # given a residual, an unbiased compressor is scaled so that it contracts
            value = value_of(i)
            decoded[i] = compression(value, torch.zeros_like(value), seed, self.round, name, i)
        return decoded.__getitem__

    def _published(self, nodes: Mapping[int, Node], model_of: ByNode) -> ByNode | None:
        """Returns CHOCO-SGD's public copies, x̂_i ← x̂_i + Q(x_i − x̂_i), under compression."""
        if not self._trial.pipeline.links:
            return None
        public = {i: self._peers.read_public(i, node.x) for i, node in nodes.items()}
        change = self._decoded("/model", nodes, lambda i: model_of(i) - public[i])
        assert change
        for i in nodes:
            public[i] = change(i).add_(public[i])
            self._peers.write_public(i, public[i])
        return public.__getitem__

    def _bytes(self, route: Route) -> tuple[int, int]:
        """Returns the bytes in which a channel's row crosses a link, and those that it saves."""
        whole, saved = route.aggregator.bytes(route.size, self.x.dtype)
        if not (route.kind == "update" and (compression := self._trial.pipeline.links)):
            return whole, saved
        sent = compression.bytes(route.size, self.x.dtype)
        return sent, whole - sent

    def _mixing(self, ids: Indices, weighted: bool = True) -> Mixing:
        graph, links = self._graph, self._graph.links(self.round, ids)
        q = self._population.shares(ids) if weighted else np.ones(len(ids))
        return Mixing(ids, q, graph.sources[links], graph.targets[links])

    def _send(self, ids: Indices, *sizes: tuple[int, int], with_model: bool = False) -> None:
        """Bills the links between these nodes, which each send as soon as their work is done."""
        links, (began, asked, costs) = self._graph.links(self.round, ids), self._last_trip
        sent, saved = (np.full(len(links), sum(each)) for each in zip(*sizes, strict=True))
        if with_model:
            model, whole = np.asarray(self.x.nbytes), self.x.nbytes
            if compression := self._trial.pipeline.links:
                change = compression.bytes(len(self.x), self.x.dtype)
                model = np.minimum(self._links.changes_due(ids, links) * change, max(whole, change))
            sent, saved = sent + model, saved + whole - model
        self._totals.update(bytes_peer=int(sent.sum()), exchanges=int(len(links) > 0))
        self._totals["links"] = len(links)
        self._costs[Cost.saved_up] += saved.sum()
        if len(links) and (self._system.settings.has_clock or self._has_speeds):
            work = duration(self._system, asked, costs)
            starts = began + work[asked.searchsorted(self._graph.sources[links])]
            self._wait_until(max(self._now, (starts + self._links.seconds(links, sent)).max()))

    def _nodes_of(self, clients: Indices) -> Indices:
        return clients

    @property
    def _has_speeds(self) -> bool:
        return self._graph.has_speeds

    # A node gives itself its task, so that trip takes only the time of the work.

    def _is_free(self, call: Call) -> bool:
        return False

    def _downloaded(self, call: Call, clients: Indices | None = None) -> Costs:
        return no_costs(len(call.clients))

    def _forecast_of(self, call: Call) -> Costs | int:
        return 0

    def _measured(self, answers: Answers) -> Costs:
        costs = super()._measured(answers)
        costs[:, [Cost.bytes_up, Cost.saved_up]] = 0
        return costs


def _rows_of(answers: Answers, channel: str) -> ByNode:
    """Returns a function that gives a client's row on this channel."""
    return {client: row for (client, _), row in answers.sent.rows[channel].items()}.__getitem__
