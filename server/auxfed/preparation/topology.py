"""From the `topology` section to a graph, or to a hierarchy's groups."""

import logging

import numpy as np

from auxfed.config.experiment import Experiment
from auxfed.network.population import Roles
from auxfed.network.topology import graphs
from auxfed.network.topology.graphs import MOST_EDGES, Graph
from auxfed.preparation.roles import named_client
from auxfed_client.data.limits import check_size
from auxfed_client.data.names import described
from auxfed_client.data.partition import Indices
from auxfed_client.randomness import Purpose, generator
from auxfed_client.workers.problem import Problem
from auxfed_common.errors import InputError
from auxfed_common.settings.topology import TopologySettings

log = logging.getLogger("auxfed")


def build_graph(settings: TopologySettings, problem: Problem, ids: Indices, seed: int) -> Graph:
    """Returns the graph on the clients that can train, which are its nodes in this order."""
    kind, n, degree = settings.kind, len(ids), settings.degree
    if n < 2:
        raise InputError("topology.kind: a graph needs two or more clients that can train")
    if kind == "file":
        from auxfed.network.topology.edge_files import read_edges  # it imports pandas

        assert settings.path
        return read_edges(settings.path, problem.data.names, len(problem.partition), ids)
    degrees = {"ring": 2, "torus": 4, "complete": n - 1, "exponential": n.bit_length()}
    if (edges := n * degrees.get(kind, min(degree, n)) // 2) > MOST_EDGES:
        raise InputError(
            f"topology.kind: {kind} would have {edges:,} edges, and the limit is {MOST_EDGES:,}"
        )
    if kind == "torus" and graphs.torus_rows(n) == 1:
        raise InputError(
            f"topology.kind: a torus needs rows and columns, and {n:,} clients can train, which is "
            "a prime number"
        )
    if kind == "random":
        if degree >= n or n * degree % 2:
            raise InputError(
                f"topology.degree: {n:,} clients can't each have {degree:,} neighbours. It must be "
                "below their number, and one of the two must be even"
            )
        return Graph.of(ids[graphs.random_regular(n, degree, generator(seed, Purpose.TOPOLOGY))])
    if kind == "exponential":
        pairs, stages = graphs.exponential(n)
        return Graph.of(ids[pairs], stages)
    return Graph.of(ids[getattr(graphs, kind)(n)])


def check_graph(experiment: Experiment, graph: Graph, roles: Roles) -> None:
    """Refuses a budget of time without a clock, and warns of a cohort that has few links."""
    if experiment.system.budget_seconds and not (experiment.system.has_clock or graph.has_speeds):
        raise InputError(
            "system.budget_seconds needs a clock: give the clients or the edges speeds"
        )
    nodes, cohort = len(roles.population), roles.cohort_size
    neighbours = len(graph.sources) / graph.period / nodes * (cohort - 1) / (nodes - 1)
    if cohort < nodes and neighbours < 0.5:
        log.warning(
            "cohort.size: a node mixes only with neighbours that are in the cohort too, and has "
            "%.2g of those on average. So most will train alone.",
            neighbours,
        )


def build_groups(settings: TopologySettings, problem: Problem, ids: Indices) -> Indices:
    """Returns each client's group, or −1 if it can't train."""
    groups, given, names = np.full(len(problem.partition), -1), settings.groups, problem.data.names
    assert given
    if isinstance(given, int):
        if given > len(ids):
            raise InputError(f"topology.groups: only {len(ids):,} clients can train")
        groups[ids] = np.arange(len(ids)) * given // len(ids)
    else:
        for number, members in enumerate(given):
            clients = [named_client("topology.groups", member, problem) for member in members]
            for client in clients:
                if groups[client] >= 0:
                    raise InputError(f"topology.groups: it has {described(client, names)} twice")
                groups[client] = number
            if not np.isin(clients, ids).any():
                raise InputError(f"topology.groups: group {number} has no client that can train")
        for client in ids[groups[ids] < 0][:1].tolist():
            raise InputError(f"topology.groups: client {described(client, names)} is in no group")
    count = int(groups.max()) + 1
    check_size(
        count * problem.size * problem.model.dtype.itemsize,
        f"topology.groups: the models of {count:,} edge servers",
        "Use fewer groups, or fewer trainable weights",
    )
    return groups
