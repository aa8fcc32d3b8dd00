"""What the machines have, against what the experiment asks for."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from auxfed_client import gpus
from auxfed_common import machine
from auxfed_common.errors import InputError
from auxfed_common.settings.operation import ExecutionSettings

log = logging.getLogger("auxfed")

_WORKER_BYTES = 400e6
"""What a process takes once it has imported torch."""
_WORKERS_PER_CORE = 16


class Node(NamedTuple):
    cores: int
    gpus: int
    """Those that torch can use."""
    id: str = ""


@dataclass(frozen=True)
class Resources:
    """The cores and GPUs of a machine or a cluster."""

    name: str
    nodes: list[Node]
    crowd: int | None = None
    """How many workers fit if they may share cores, as they may on a private Ray."""
    grows: bool = False
    """Whether an autoscaler adds nodes for work that waits."""
    gpu_problem: str = ""
    """Why some GPUs aren't counted."""
    gpu_ids: list[int] = field(default_factory=list)
    """Which are, on this machine."""

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    def __str__(self) -> str:
        counts = f"{sum(node.cores for node in self.nodes)} cores and {self.gpus} GPUs"
        problem = f" that torch can use ({self.gpu_problem})" if self.gpu_problem else ""
        return f"{self.name} has {counts}{problem}"

    def slots(self, settings: ExecutionSettings, device: str) -> int:
        """Returns how many workers can run without sharing cores."""
        per_gpu = workers_per_gpu(settings)
        return sum(
            min(cores // settings.threads, count * per_gpu if device == "cuda" else cores)
            for cores, count, _ in self.nodes
        )


def workers_per_gpu(settings: ExecutionSettings) -> int:
    return int(1 / settings.gpus_per_worker + 1e-9)


def this_machine(settings: ExecutionSettings) -> Resources:
    cores, found = machine.cores(), gpus.Gpus([]) if settings.device == "cpu" else gpus.survey()
    crowd = max(1, min(_WORKERS_PER_CORE * cores, int(machine.memory() / _WORKER_BYTES)))
    nodes = [Node(cores, len(found.usable))]
    return Resources("this machine", nodes, crowd, False, found.problem, found.usable)


def choose_device(settings: ExecutionSettings, resources: Resources) -> str:
    if settings.device == "cuda" and not (resources.gpus or resources.grows):
        raise InputError(f"execution.device: cuda was asked for, but {resources}")
    if resources.gpu_problem and settings.device != "cpu":
        log.warning("Not every GPU is used: %s.", resources)
    if settings.device == "auto":
        return "cuda" if resources.gpus else "cpu"
    return settings.device


def check_workers(settings: ExecutionSettings, device: str, resources: Resources) -> None:
    limit = resources.slots(settings, device)
    if resources.crowd:
        on_gpus = resources.gpus * workers_per_gpu(settings)
        limit = min(resources.crowd, on_gpus) if device == "cuda" else resources.crowd
    if settings.workers and settings.workers > limit and not resources.grows:
        share = f" of {settings.gpus_per_worker:g} GPU each" if device == "cuda" else ""
        raise InputError(
            f"execution.workers: {settings.workers} workers{share} were asked for, but "
            f"{resources}, with room for {limit}"
        )


def workers_wanted(
    settings: ExecutionSettings, device: str, resources: Resources, useful: int
) -> int:
    """Returns how many workers to ask for. More than `useful` would sit idle.

    Of a cluster that grows it asks more than there is, since waiting workers are what it sees.
    """
    slots = resources.slots(settings, device)
    room = int(slots * settings.cluster_share)
    if resources.grows and settings.cluster_share == 1:
        room = 2 * slots + 1
    elif resources.crowd:
        room = min(room, resources.crowd)
    return settings.workers or max(1, min(room, useful))
