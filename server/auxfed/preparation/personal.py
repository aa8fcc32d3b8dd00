"""Which weights and buffers stay on the clients, and what can't go with that."""

import glob

import torch

from aux_opt import HEAD, Algorithm
from auxfed.config.experiment import Experiment
from auxfed.preparation.model import matching
from auxfed_client.model.network import Network
from auxfed_client.model.personal import Packing
from auxfed_common.errors import InputError


def set_personal(experiment: Experiment, algorithm: Algorithm, network: Network) -> Packing:
    """Lays the network out with its personal weights last, and returns all that is personal."""
    head = f"{glob.escape(network.head)}.*" if network.head else "*"
    patterns = [*experiment.model.personal, *algorithm.personal_patterns]
    patterns = [head if pattern == HEAD else pattern for pattern in patterns]
    names = matching(network, patterns, "model.personal")
    network.lay_out(names)
    buffers = {name: value for name, value in network.buffers().items() if name in names}
    weights = network.size - network.layout.shared_size
    if names:
        _check(experiment, algorithm, network.layout.shared_size)
    return Packing(weights, buffers, getattr(torch, experiment.dtype))


def _check(experiment: Experiment, algorithm: Algorithm, shared: int) -> None:
    name = experiment.algorithm.name
    if 0 < (algorithm.steps or 0) <= algorithm.costs.free_steps:
        raise InputError(f"model.personal: {name} takes its steps on the coordinator")
    if algorithm.probe and not shared:
        raise InputError(
            f"model.personal: it leaves no shared weight for {name} to probe. To train each client "
            "alone, set algorithm.name: local"
        )
