"""Choosing a run's network, with the aggregators at the end of its channels."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from aux_opt import Algorithm, Channel, State, Vectors
from aux_opt.interface.algorithm import overrides
from aux_opt.pipeline.privacy import Gaussian
from auxfed.config.experiment import Experiment
from auxfed.coordinator.algorithm import run_round
from auxfed.coordinator.nodes import run_on_nodes
from auxfed.network.asynchronous import Asynchronous
from auxfed.network.base import Network
from auxfed.network.population import Population, Roles
from auxfed.network.secure import Secured
from auxfed.network.synchronous import Synchronous
from auxfed.network.topology.gossip import Gossip
from auxfed.network.topology.hierarchy import Hierarchy
from auxfed.preparation.secure import secure_mean, secure_protocol
from auxfed.preparation.topology import build_graph, build_groups, check_graph
from auxfed_client.aggregators.base import Aggregator, Collected, Mean
from auxfed_client.aggregators.groups import ByGroup
from auxfed_client.workers.problem import Problem
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

Innermost = Callable[[Channel, Gaussian | None, int, Population], Aggregator]
"""Makes what adds a channel up, from any mechanism of privacy, its size and its senders."""


def plain_mean(channel: Channel, mechanism: Gaussian | None, *_: object) -> Aggregator:
    return Mean(channel.weighted or bool(mechanism), partial=bool(channel.keys))


@dataclass(frozen=True)
class Wiring:
    """A network, what runs the algorithm on it, and what it needs of the pipeline."""

    new_network: Callable[..., Network] = Synchronous
    run_round: Callable[..., tuple[State, Vectors]] = run_round
    innermost: Innermost = plain_mean


def wire(experiment: Experiment, problem: Problem, algorithm: Algorithm, roles: Roles) -> Wiring:
    """Returns the run's wiring. Features that can't go together must have been refused."""
    topology, ids = experiment.topology, roles.population.ids
    if experiment.asynchrony.is_on:
        return Wiring(partial(Asynchronous, settings=experiment.asynchrony))
    if experiment.aggregation.secure.enabled:
        network = partial(Secured, protocol=secure_protocol(experiment, roles))
        return Wiring(network, innermost=partial(secure_mean, experiment, algorithm, roles))
    if topology.kind == "star":
        return Wiring()
    for name in sorted({"x", "own"} & {*algorithm.channels}):
        raise InputError(f"topology: `received` has {name!r} there, so no channel may be named so")
    folds = not overrides(algorithm, "aggregate")
    if topology.kind == "hierarchy":
        groups = build_groups(topology, problem, ids)
        if topology.every > experiment.rounds:
            log.warning(
                "topology.every: the edge servers never meet in %d rounds.", experiment.rounds
            )
        edges = partial(Hierarchy, groups=groups, settings=topology, folds=folds)
        return Wiring(edges, run_on_nodes, lambda channel, *_: ByGroup(groups, channel.weighted))
    graph = build_graph(topology, problem, ids, experiment.seed)
    check_graph(experiment, graph, roles)
    folds &= experiment.outer.optimizer == "lookahead"
    folds &= (algorithm.channels or {"delta": Channel()}).get("delta") == Channel()
    assert topology.gossip_rate
    gossip = partial(Gossip, graph=graph, rate=topology.gossip_rate, folds=folds)
    return Wiring(gossip, run_on_nodes, lambda *_: Collected())
