"""Everything that a worker needs and that never changes during a run."""

from dataclasses import dataclass, field
from typing import Literal

from aux_opt import Algorithm, Vectors
from auxfed_client.data.examples import Data
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Partition
from auxfed_client.data.sampling import Sampler
from auxfed_client.data.scaling import Scaling
from auxfed_client.engines.optimizers import state_widths
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.model.criterion import LossRecipe
from auxfed_client.model.recipe import ModelRecipe
from auxfed_client.model.traits import Traits
from auxfed_client.workers.pipeline import Pipeline, residual_name
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.training import LocalSettings


@dataclass(frozen=True)
class Job:
    """A run's data, model and settings, as each worker receives them."""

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
    first_buffers: Vectors
    size: int
    """P, the number of trainable weights."""
    traits: Traits
    engine: Literal["loop", "batched"]
    precision: Literal["full", "bfloat16"]
    loss: LossRecipe
    metrics: tuple[str, ...]
    algorithm: Algorithm
    local: LocalSettings
    kernels: VectorUnit | None = None
    """What auxfed's own kernels are written for, if the run has them."""
    pipeline: Pipeline = field(default_factory=Pipeline)

    @property
    def step_sampler(self) -> Sampler:
        local = self.local
        fixed = self.algorithm.steps
        steps, epochs = (fixed, None) if fixed else (local.steps, local.epochs)
        replacement, poisson = local.sampling == "replacement", bool(self.pipeline.examples)
        return Sampler(local.batch_size, steps, epochs, replacement, poisson)

    @property
    def probe_sampler(self) -> Sampler:
        size = self.algorithm.probe and self.algorithm.probe.batch_size
        return Sampler(size or self.local.batch_size, 1, None, self.step_sampler.replacement)

    @property
    def scoring_size(self) -> int:
        """How many examples go through the model together in an evaluation."""
        if self.loss.built_in != "model":
            return self.traits.examples_at_once()
        return self.step_sampler.width(self.traits.examples_at_once())

    @property
    def loss_may_compare(self) -> bool:
        """Whether an example's loss may depend on the others in its batch."""
        return not (self.loss.built_in and self.traits.per_example)

    @property
    def scores_whole_splits(self) -> bool:
        """Whether the loss gets all of a split's outputs at once."""
        return self.loss_may_compare and self.loss.built_in != "model"

    @property
    def stored_widths(self) -> dict[str, int]:
        """The parts of the row that the coordinator stores for each client, in order."""
        kept = state_widths(self.local, self.size) if self.local.state == "keep" else {}
        routes = self.pipeline.channels.items()
        residuals = {residual_name(name): r.size for name, r in routes if r.keeps_residual}
        return dict.fromkeys(self.algorithm.client_state, self.size) | kept | residuals

    @property
    def probe_residuals(self) -> int:
        """How many vectors a client keeps for its probes. They are a stored row of their own."""
        probe = self.algorithm.probe
        return probe.points if probe and self.pipeline.probe.keeps_residual else 0

    @property
    def state_width(self) -> int:
        """The width of every stored row."""
        return max(sum(self.stored_widths.values()), self.probe_residuals * self.size)
