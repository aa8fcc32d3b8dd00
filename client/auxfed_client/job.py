"""Everything that a worker needs and that never changes during a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from aux_opt import Algorithm, Vectors
from auxfed_client.data.examples import Data
from auxfed_client.data.scaling import Scaling
from auxfed_client.engines.optimizers import state_widths
from auxfed_client.engines.traits import Traits
from auxfed_client.errors import InputError, blame
from auxfed_client.objective import Objective
from auxfed_client.partition import Partition
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.sampling import Sampler
from auxfed_client.settings import DataSettings, LocalSettings


@dataclass(frozen=True)
class ModelRecipe:
    """Makes the same model on every machine."""

    factory: Callable[[], nn.Module]
    seed: int
    dtype: torch.dtype

    def build(self, example: Tensor | None = None) -> nn.Module:
        """`example` is a batch of inputs, from which lazy layers take their sizes."""
        seed_globals(derive(self.seed, Purpose.MODEL))
        with blame("while building the model"):
            module = self.factory()
            if not isinstance(module, nn.Module):
                raise InputError(f"model: expected an nn.Module, not a {type(module).__name__}")
            module = module.cpu()
            module = module.double() if self.dtype == torch.float64 else module.float()
            tensors = [*module.parameters(), *module.buffers()]
            if example is not None and any(map(nn.parameter.is_lazy, tensors)):
                with torch.no_grad():
                    module.eval()(example.cpu())
        return module


@dataclass(frozen=True)
class Job:
    seed: int
    data: Data
    partition: Partition
    """Of `data.train`."""
    target: Objective
    helper: Objective
    scaling: Scaling
    reading: DataSettings
    model: ModelRecipe
    frozen: Vectors
    size: int
    """P, the number of trainable weights."""
    traits: Traits
    engine: Literal["loop", "batched"]
    loss: str
    metrics: tuple[str, ...]
    algorithm: Algorithm
    local: LocalSettings

    @property
    def step_sampler(self) -> Sampler:
        local = self.local
        fixed = self.algorithm.steps
        steps, epochs = (fixed, None) if fixed else (local.steps, local.epochs)
        return Sampler(local.batch_size, steps, epochs, local.sampling == "replacement")

    @property
    def probe_sampler(self) -> Sampler:
        size = self.algorithm.probe and self.algorithm.probe.batch_size
        return Sampler(size or self.local.batch_size, 1, None, self.step_sampler.replacement)

    @property
    def stored_widths(self) -> dict[str, int]:
        """The parts of the row that the coordinator stores for each client, in order."""
        kept = state_widths(self.local, self.size) if self.local.state == "keep" else {}
        return dict.fromkeys(self.algorithm.client_state, self.size) | kept
