"""Runs an algorithm's hooks on a graph or a hierarchy, where each node has its own state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from aux_opt import HookError, State, Vectors
from aux_opt.interface.algorithm import Arrivals, aggregated, message_of, overrides
from aux_opt.interface.coordinator import LocalStep, ServerOptimizer
from auxfed.network.topology.nodes import Mixed, Node, Nodes
from auxfed.state.run_state import RunState
from auxfed_client.hooks.memory import MemoryCheck, copied
from auxfed_client.hooks.running import Hooks, is_built_in


def run_on_nodes(
    net: Nodes,
    state: RunState,
    optimizer: ServerOptimizer,
    local_step: LocalStep,
    offers: Mapping[str, Callable[[], Any]],
    after_probe: object,
) -> tuple[State, Vectors]:
    """Runs the default round for all the nodes at once. The new state is their mean model alone."""
    algorithm, nodes = net.dispatcher.trial.algorithm, net.nodes()
    hooks = _NodeHooks(net, partial(State, optimizer=optimizer, local_step=local_step), offers)
    g_f, messages = net.probe(nodes) if algorithm.probe else {}, {}
    if algorithm.probe:
        nodes = {number: nodes[number] for number in g_f}
    if overrides(algorithm, "broadcast"):
        for number, node in nodes.items():
            target = {"x": g_f.pop(number)} if algorithm.probe else {}
            nodes[number], messages[number] = hooks.broadcast(number, node, target)
    for mixed in net.train(nodes, messages, optimizer):
        node, delta = replace(nodes[mixed.number], x=mixed.x, buffers=mixed.buffers), None
        if mixed.received is not None:
            node, delta = hooks.aggregate(node, mixed)
        net.keep(mixed.number, node, delta, optimizer)
    x, moments = net.conclude(optimizer)
    recorded = {name: torch.cat(values).mean() for name, values in hooks.recorded.items()}
    return State(x, {}, optimizer, local_step, moments), recorded


class _NodeArrivals(Arrivals):
    def __missing__(self, name: str) -> Tensor:
        if name == "share":
            raise HookError(
                'it reads "share", as if to keep a sum over all the clients. On a graph or in a '
                "hierarchy no node sees them all, and such a sum would drift"
            )
        return super().__missing__(name)


def _lacks(name: str) -> NoReturn:
    raise HookError(f"a node of a graph or a hierarchy has no context.{name}")


class _NodeHooks:
    """Calls the coordinator's hooks for one node after another, with the same seeds for each."""

    def __init__(
        self, net: Nodes, new_state: Callable[..., State], offers: Mapping[str, Callable[[], Any]]
    ) -> None:
        self._net, self._trial, self._new_state = net, net.dispatcher.trial, new_state
        self._offers = {name: offers[name] for name in ("model", "population")}
        self._offers["lr"] = lambda: net.lr
        self._offers |= {name: partial(_lacks, name) for name in ("losses", "public", "validation")}
        self.recorded: dict[str, list[Tensor]] = defaultdict(list)

    def broadcast(self, number: int, node: Node, g_f: Vectors) -> tuple[Node, Vectors]:
        node, message = self._call(node, message_of, g_f, {"node": lambda: number})
        return node, {name: value.detach() for name, value in message.items()}

    def aggregate(self, node: Node, mixed: Mixed) -> tuple[Node, Tensor | None]:
        offers = {"node": lambda: mixed.number, "steps": lambda: mixed.steps}
        node, delta = self._call(node, aggregated, _NodeArrivals(mixed.received or {}), offers)
        return node, None if delta is None else delta.detach()

    def _call(
        self, node: Node, hook: Callable[..., Any], given: Any, offers: Mapping[str, Any]
    ) -> tuple[Node, Any]:
        trial, layout = self._trial, self._net.dispatcher.problem.layout
        algorithm, attributes = trial.algorithm, trial.attributes

        def run() -> tuple[Any, ...]:
            arguments = node.x, dict(node.algorithm), given
            x, values, own = arguments if is_built_in(algorithm) else copied(arguments)
            state = self._new_state(x, trial.stateful.taken(values) | values, moments={})
            hooks = Hooks(
                algorithm, layout, trial.seed, self._net.round, offers=self._offers | {**offers}
            )
            with hooks.running("round"):
                return hook(algorithm, state, own), trial.stateful.stored(state), hooks.recorded

        memory = MemoryCheck(algorithm, attributes)
        result, kept, recorded = memory.run(run, elsewhere=attributes.clients)
        attributes.coordinators |= memory.changed - attributes.clients
        for name, value in recorded.items():
            self.recorded[name].append(value)
        return replace(node, algorithm=kept), result
