"""The model at a state's weights, as an object for the user and as a file."""

from dataclasses import dataclass
from functools import cached_property

import torch
from safetensors.torch import save
from torch import Tensor, nn

from auxfed.coordinator.state import State
from auxfed.preparation.model import LEFT_OUT, frozen_fingerprint
from auxfed_client.model.frozen import NARROW, as_stored, replace_frozen
from auxfed_client.model.network import Network
from auxfed_client.workers.job import Job


@dataclass(frozen=True)
class Exporter:
    """Turns states into models."""

    network: Network
    job: Job
    everything: bool
    """Whether a file has the frozen weights and the unchanged buffers too."""

    def model(self, state: State) -> nn.Module:
        """Returns the model for the user to keep. Its frozen weights become plain tensors."""
        network, job = self.network, self.job
        network.load(state.x)
        network.load_buffers(state.buffers)
        cast = job.model.widened if job.precision == "full" else None
        plain = {n: t.to(cast) if cast and t.dtype in NARROW else t for n, t in job.frozen.items()}
        replace_frozen(network.module, plain)
        return network.module.eval()

    def file(self, state: State) -> bytes:
        """Returns model.safetensors' bytes. It changes nothing, so any thread may call it."""
        network, everything = self.network, self.everything
        trained = dict(zip(map(id, network.parameters), network.views(state.x), strict=True))
        tensors = {}
        for name, value in network.module.state_dict(keep_vars=True).items():
            moved = name in state.buffers and not state.buffers[name].equal(
                self.job.first_buffers[name]
            )
            if isinstance(value, Tensor) and (everything or moved or id(value) in trained):
                tensor = trained.get(id(value), state.buffers.get(name, as_stored(value))).detach()
                # Tied weights get a copy each.
                tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        return save(
            tensors, {"format": "pt"} | ({} if everything else {LEFT_OUT: self._frozen_fingerprint})
        )

    @cached_property
    def _frozen_fingerprint(self) -> str:
        return frozen_fingerprint(self.job.frozen.values())
