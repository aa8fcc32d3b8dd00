"""The seed, the algorithm and its settings, which travel with each task."""

import copy
from dataclasses import dataclass, field, replace

from aux_opt import Algorithm
from aux_opt.interface.algorithm import overrides
from auxfed_client.aggregators.pipeline import Pipeline
from auxfed_client.data.sampling import Sampler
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
    has_personal_models: bool = False
    """Whether a client keeps a model that differs from the global one."""
    pipeline: Pipeline = field(default_factory=Pipeline)
    staleness_exponent: float | None = None
    """Given if the rounds are asynchronous."""
    hooks_by_chunk: bool = False
    """Whether client hooks always see whole groups, though their results then follow the chunks."""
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
    def step_sampler(self) -> Sampler:
        local, fixed = self.local, self.algorithm.steps
        steps, epochs = (fixed, None) if fixed else (local.steps, local.epochs)
        replacement, poisson = local.sampling == "replacement", bool(self.pipeline.examples)
        return Sampler(local.batch_size, steps, epochs, replacement, poisson)

    @property
    def probe_sampler(self) -> Sampler:
        size = self.algorithm.probe and self.algorithm.probe.batch_size
        return Sampler(size or self.local.batch_size, 1, None, self.step_sampler.replacement)
