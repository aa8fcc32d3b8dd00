"""Everything that a worker needs and that never changes during a run."""

from dataclasses import dataclass, field
from typing import Literal

from aux_opt import Algorithm, Layout, Vectors
from auxfed_client.data.examples import Data
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Partition
from auxfed_client.data.sampling import Sampler
from auxfed_client.data.scaling import Scaling
from auxfed_client.engines.optimizers import state_widths
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.model.criterion import LossRecipe
from auxfed_client.model.personal import Packing
from auxfed_client.model.recipe import ModelRecipe
from auxfed_client.model.traits import Traits
from auxfed_client.randomness import PrivacySeeds
from auxfed_client.workers.hook_memory import Attributes
from auxfed_client.workers.pipeline import Pipeline, probe_name, residual_name
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.training import LocalSettings

PERSONAL, OWN_MODEL = "/personal", "/own model"


def descent_name(name: str, descent: int) -> str:
    """Returns the name of a part of the optimizer's state, in one of a round's descents."""
    return f"{name}/{descent}"


@dataclass(frozen=True)
class Job:
    """A run's data, model and settings, as each worker receives them."""

    seed: int
    privacy_seeds: PrivacySeeds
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
    layout: Layout
    personal: Packing
    """The personal weights and buffers."""
    traits: Traits
    engine: Literal["loop", "batched"]
    precision: Literal["full", "bfloat16"]
    loss: LossRecipe
    metrics: tuple[str, ...]
    """Of held-out examples, besides the loss, as `evaluation.metrics` names them."""
    algorithm: Algorithm
    local: LocalSettings
    kernels: VectorUnit | None = None
    """What auxfed's own kernels are written for, if the run has them."""
    pipeline: Pipeline = field(default_factory=Pipeline)
    staleness_exponent: float | None = None
    """Given if the rounds are asynchronous."""
    hooks_by_chunk: bool = False
    """Whether client hooks always see whole groups, though their results then follow the chunks."""
    attributes: Attributes = field(default_factory=Attributes)

    @property
    def probes_with_steps(self) -> bool:
        """Whether a client takes its part of g_f in the same task as its steps."""
        return self.staleness_exponent is not None and self.algorithm.probe is not None

    @property
    def size(self) -> int:
        """P, the number of shared weights."""
        return self.layout.shared_size

    @property
    def shared_buffers(self) -> Vectors:
        """The first values of the buffers that aren't personal."""
        return {n: b for n, b in self.first_buffers.items() if n not in self.personal.buffers}

    @property
    def own_model(self) -> Packing:
        """The whole second model that each client keeps, which is empty for most algorithms."""
        if not self.algorithm.keeps_own_model:
            return Packing()
        return Packing(self.layout.size, self.first_buffers, self.model.dtype)

    @property
    def has_personal_models(self) -> bool:
        """Whether a client keeps a model that differs from the shared one."""
        return bool(self.personal.width or self.algorithm.keeps_own_model)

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
    def gauge_sampler(self) -> Sampler:
        return Sampler(self.local.batch_size, 1, None, self.step_sampler.replacement)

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
        descents = range(self.algorithm.descents if self.local.state == "keep" else 0)
        moments = state_widths(self.local, self.layout.size).items()
        kept = {descent_name(name, number): width for number in descents for name, width in moments}
        models = {PERSONAL: self.personal.width, OWN_MODEL: self.own_model.width}
        probe = {probe_name("x"): self.pipeline.probe} if self.probes_with_steps else {}
        routes = (self.pipeline.channels | probe).items()
        residuals = {residual_name(name): r.size for name, r in routes if r.keeps_residual}
        states = dict.fromkeys(self.algorithm.client_state, self.size)
        return {name: width for name, width in models.items() if width} | states | kept | residuals

    @property
    def models_width(self) -> int:
        """How much of the start of a stored row is the client's model."""
        return self.personal.width + self.own_model.width

    @property
    def probe_residuals(self) -> int:
        """How many vectors a client keeps for its probes. They are a stored row of their own."""
        probe = None if self.probes_with_steps else self.algorithm.probe
        return probe.points if probe and self.pipeline.probe.keeps_residual else 0

    @property
    def state_width(self) -> int:
        """The width of every stored row."""
        return max(sum(self.stored_widths.values()), self.probe_residuals * self.size)
