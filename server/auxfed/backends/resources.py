"""What the machines have, against what the experiment asks for."""

import os
from dataclasses import dataclass

import psutil
import torch

from auxfed_common.errors import InputError
from auxfed_common.settings.operation import ExecutionSettings

_WORKER_BYTES = 400e6
"""What a process takes once it has imported torch."""
_WORKERS_PER_CORE = 16


@dataclass(frozen=True)
class Resources:
    """The cores and GPUs of a machine or a cluster."""

    name: str
    nodes: list[tuple[int, int]]
    """Each node's cores and GPUs."""
    crowd: int | None = None
    """How many workers fit if they may share cores, as they may on a private Ray."""

    @property
    def gpus(self) -> int:
        return sum(gpus for _, gpus in self.nodes)

    def __str__(self) -> str:
        return f"{self.name} has {sum(c for c, _ in self.nodes)} cores and {self.gpus} GPUs"

    def slots(self, settings: ExecutionSettings, device: str) -> int:
        """Returns how many workers can run without sharing cores."""
        per_gpu = int(1 / settings.gpus_per_worker + 1e-9)
        return sum(
            min(cores // settings.threads, gpus * per_gpu if device == "cuda" else cores)
            for cores, gpus in self.nodes
        )


def this_machine(cores: int | None = None) -> Resources:
    cores = cores or os.cpu_count() or 1
    crowd = min(_WORKERS_PER_CORE * cores, int(psutil.virtual_memory().total / _WORKER_BYTES))
    return Resources("this machine", [(cores, torch.cuda.device_count())], crowd)


def choose_device(settings: ExecutionSettings, resources: Resources) -> str:
    if settings.device == "cuda" and not resources.gpus:
        raise InputError(f"execution.device: cuda was asked for, but {resources}")
    return "cuda" if resources.gpus and settings.device != "cpu" else "cpu"


def check_workers(settings: ExecutionSettings, device: str, resources: Resources) -> None:
    limit = resources.slots(settings, device)
    if resources.crowd:
        on_gpus = resources.gpus * int(1 / settings.gpus_per_worker + 1e-9)
        limit = min(resources.crowd, on_gpus) if device == "cuda" else resources.crowd
    if settings.workers and settings.workers > limit:
        share = f" of {settings.gpus_per_worker:g} GPU each" if device == "cuda" else ""
        raise InputError(
            f"execution.workers: {settings.workers} workers{share} were asked for, but "
            f"{resources}, with room for {limit}"
        )
