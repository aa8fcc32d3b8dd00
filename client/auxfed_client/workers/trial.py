"""The seed, the algorithm and its settings, which travel with each task."""

import copy
from dataclasses import dataclass, field, replace

from aux_opt import Algorithm
from aux_opt.interface.algorithm import overrides
from auxfed_client.aggregators.pipeline import Pipeline
from auxfed_client.data.sampling import Sampler
from auxfed_client.engines.optimizers import OptimizerRecipe
from auxfed_client.hooks.memory import Attributes, copied
from auxfed_client.hooks.running import is_built_in
from auxfed_client.hooks.stateful import Stateful
from auxfed_client.randomness import PrivacySeeds
from auxfed_common.settings.training import LocalSettings


@dataclass(frozen=True)
class Trial:
    """One run of an algorithm on a problem."""

    seed: int
    privacy_seeds: PrivacySeeds
    algorithm: Algorithm
    local: LocalSettings
    optimizer: OptimizerRecipe
    has_personal_models: bool = False
    """Whether a client keeps a model that differs from the global one."""
    is_on_graph: bool = False
    """Whether each client is a node, whose model the network keeps as the client's own."""
    pipeline: Pipeline = field(default_factory=Pipeline)
    staleness_exponent: float | None = None
    """Given if the rounds are asynchronous."""
    hooks_by_chunk: bool = False
    """Whether client hooks always see whole groups, though their results then follow the chunks."""
    phase: int = 0
    """The first round of the task's phase, if the problem has phases."""
    attributes: Attributes = field(default_factory=Attributes)
    stateful: Stateful = field(default_factory=Stateful)

    def users_parts(self) -> list[object]:
        """Returns those of the algorithm, the attack and the compressors that aren't built in."""
        used = [getattr(stage, "compression", None) for stage in self.pipeline.stages()]
        parts = [self.algorithm, self.pipeline.attack, *(c.compressor for c in used if c)]
        return [part for part in parts if part is not None and not is_built_in(part)]

    def as_begun(self) -> "Trial":
        """Returns it without whatever the algorithm's hooks have since left on `self`."""
        if self.attributes.first is None:
            return self
        algorithm = copy.copy(self.algorithm)
        algorithm.__dict__ = copied(self.attributes.first)
        return replace(self, algorithm=algorithm)

    @property
    def has_own_models(self) -> bool:
        """Whether each client has a whole model of its own."""
        return self.algorithm.keeps_own_model or self.is_on_graph

    @property
    def takes_own_steps(self) -> bool:
        """Whether the local steps may be other than one corrected descent from x."""
        return overrides(self.algorithm, "train", "take_steps", "train_client")

    @property
    def sends_every_channel(self) -> bool:
        """Whether the local steps are the only task that could send the declared channels."""
        return self.staleness_exponent is not None or not overrides(self.algorithm, "round")

    @property
    def steps_need_no_data(self) -> bool:
        """Whether the coordinator could take the steps itself, so that they are no exchange."""
        return 0 < (self.algorithm.steps or 0) <= self.algorithm.costs.free_steps

    @property
    def probes_with_steps(self) -> bool:
        """Whether a client takes its part of g_f in the same task as its steps."""
        return self.staleness_exponent is not None and self.algorithm.probe is not None

    @property
    def stores_optimizer(self) -> bool:
        """Whether the local optimizer's state may have to outlast a task."""
        return self.local.state == "keep" or self.algorithm.splits_steps

    @property
    def step_sampler(self) -> Sampler:
        local, fixed, size = self.local, self.algorithm.steps, self.local.batch_size
        most = max(local.work, default=None)
        return Sampler(
            batch_size=size if size == "full" else size * local.accumulate,
            steps=fixed or (most if local.steps else None),
            epochs=most if local.epochs and not fixed else None,
            dealt=(*local.work,) if local.differs_by_client and not fixed else (),
            replacement=local.sampling == "replacement",
            poisson=bool(self.pipeline.examples),
            stream=local.sampling == "stream",
            micro=size if size != "full" and local.accumulate > 1 else None,
        )

    @property
    def probe_sampler(self) -> Sampler:
        steps, size = self.step_sampler, self.local.batch_size
        return Sampler(
            batch_size=(self.algorithm.probe and self.algorithm.probe.batch_size)
            or steps.batch_size,
            replacement=steps.replacement,
            micro=size if size != "full" and (self.local.split_probe or steps.micro) else None,
        )
