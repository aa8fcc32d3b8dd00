"""What a Ray that is already running has, and placing workers on its GPUs."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group

from auxfed.backends.autoscaler import has_autoscaler
from auxfed.backends.resources import Node, Resources, workers_per_gpu
from auxfed_client import gpus
from auxfed_common.settings.operation import ExecutionSettings

_NODE = "ray.io/node-id"
_SURVEY_SECONDS, _PLACING_SECONDS = 120, 2


def nodes(unusable: Mapping[str, str]) -> list[Node]:
    """Returns the live nodes, without the GPUs of those in `unusable`."""
    found = []
    for entry in (entry for entry in ray.nodes() if entry["Alive"]):
        has, name = entry["Resources"], entry["NodeID"]
        found.append(
            Node(int(has.get("CPU", 0)), 0 if name in unusable else int(has.get("GPU", 0)), name)
        )
    return found


def resources(unusable: Mapping[str, str]) -> Resources:
    """Returns what the cluster has. `unusable` says why torch can't use some nodes' GPUs."""
    problem = next(iter(unusable.values()), "")
    return Resources("the cluster", nodes(unusable), grows=has_autoscaler(), gpu_problem=problem)


def unusable_gpus(settings: ExecutionSettings) -> dict[str, str]:
    """Asks each node with a `GPU`, which may be Apple's or Intel's, whether torch can use it.

    If cuda was asked for and none can, that is left for the workers to report.
    """
    with_gpus = [n.id for n in nodes({}) if n.gpus] if settings.device != "cpu" else []
    ask = ray.remote(num_cpus=0, max_calls=1)(_gpu_problem)
    asked = {ask.options(label_selector={_NODE: node}).remote(): node for node in with_gpus}
    answered, _ = (
        ray.wait([*asked], num_returns=len(asked), timeout=_SURVEY_SECONDS) if asked else ([], [])
    )
    problems = {}
    for answer in answered:
        with suppress(RayError):  # the node has left
            if problem := ray.get(answer):
                problems[asked[answer]] = problem
    return {} if settings.device == "cuda" and len(problems) == len(with_gpus) else problems


def _gpu_problem() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray may hide them from a task without any
        del os.environ["CUDA_VISIBLE_DEVICES"]
    found = gpus.survey()
    return "" if found.usable else found.problem or "a node's GPU isn't CUDA's"


def avoiding(nodes: Mapping[str, str]) -> dict[str, Any]:
    """Returns the options that keep an actor off these nodes."""
    return {"label_selector": {_NODE: f"!in({','.join(nodes)})"}} if nodes else {}


@contextmanager
def spreading(settings: ExecutionSettings, nodes: list[Node], workers: int) -> Iterator[None]:
    """Leaves room for only an even share of the workers on each GPU, while they are placed.

    Ray fills one GPU with fractional actors before it uses the next.
    """
    each = math.ceil(workers / max(1, sum(min(node.gpus, node.cores) for node in nodes)))
    room = each * settings.gpus_per_worker
    with ExitStack() as held:
        with ExitStack() as freed:
            for node in nodes if each < workers_per_gpu(settings) else ():
                for _ in range(node.gpus):  # the two parts fill a GPU, so the next is another
                    if not (_reserve(freed, node, room) and _reserve(held, node, 1 - room)):
                        break
        yield


def _reserve(stack: ExitStack, node: Node, gpus: float) -> bool:
    group = placement_group([{"GPU": round(gpus, 4)}], bundle_label_selector=[{_NODE: node.id}])
    stack.callback(remove_placement_group, group)
    return bool(group.wait(_PLACING_SECONDS))
