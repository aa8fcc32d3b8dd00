"""The time that a message takes on a graph's link, and the changes that a link has missed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auxfed.network.system import System
from auxfed.network.topology.graphs import Graph
from auxfed.network.trace import Numbers
from auxfed_client.data.partition import Indices

_MISSED = "links/missed"


class Links:
    """A graph's links in one round. `kept` is what the last round left."""

    def __init__(self, graph: Graph, system: System, kept: Mapping[Any, Tensor]) -> None:
        self._graph, self._system, self._missed = graph, system, kept.get(_MISSED)

    def seconds(self, links: Indices, sizes: Indices) -> Numbers:
        """Returns how long these links take to carry so many bytes, all at once.

        A node's upload is shared evenly among its links, and so is its download.
        """
        graph = self._graph
        nodes, sender, degrees = np.unique(
            graph.sources[links], return_inverse=True, return_counts=True
        )
        receiver = nodes.searchsorted(graph.targets[links])
        _, down, up, latency = self._system.speeds(nodes).T
        shared = np.minimum((up / degrees)[sender], (down / degrees)[receiver])
        own, slower = graph.latency_seconds[links], np.maximum(latency[sender], latency[receiver])
        mbps = np.fmin(shared, graph.mbps[links])
        return np.asarray(np.where(np.isnan(own), slower, own) + sizes * 8e-6 / mbps)

    def changes_due(self, senders: Indices, links: Indices) -> Indices:
        """Returns how many compressed changes each link must carry, when these nodes make one.

        A link that was out of use has to catch up with those that its source made meanwhile.
        """
        missed = np.isin(self._graph.sources, senders).astype(np.int64)
        missed += 0 if self._missed is None else self._missed.numpy()
        due, missed[links] = missed[links], 0
        self._missed = torch.from_numpy(missed)
        return due

    def kept(self) -> dict[str, Tensor]:
        return {} if self._missed is None else {_MISSED: self._missed}
