"""The sections that say how a round goes: the cohort, the steps, and what is measured."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from auxfed_common.settings.base import (
    CHOSEN_AT_START,
    AbsolutePath,
    Affects,
    BatchSize,
    Count,
    Fraction,
    KindSettings,
    Names,
    NonNegative,
    Positive,
    Probability,
    Settings,
    is_reference,
    one_of,
)

Spread = Annotated[float, Field(ge=0, le=10)]

SAMPLINGS = ("uniform", "poisson", "by_size", "power_of_choice")
METRICS = (
    *("auroc", "average_precision", "f1", "balanced_accuracy", "iou"),
    *("perplexity", "token_accuracy", "mae", "r2"),
)
"""The built-in metrics of held-out examples, besides the loss and the accuracy."""


class CohortSettings(Settings):
    """How many clients take part in a round, and how their updates are weighted."""

    size: Count | Literal["all"] = "all"
    sampling: Annotated[str, one_of(*SAMPLINGS)] | None = None
    weighting: Literal["examples", "uniform"] = "examples"
    extra: Annotated[int, Field(ge=0, le=10**9)] = 0
    candidates: Count | None = None
    args: dict[str, JsonValue] = {}

    @property
    def favours_large(self) -> bool:
        """Whether clients are drawn in proportion to their examples, and so averaged equally."""
        return self.sampling in ("by_size", "power_of_choice")


class AsynchronySettings(Settings):
    """Rounds that don't wait: how many clients are at work, and how many arrivals make a round."""

    concurrency: Count | None = None
    buffer: Count | None = None
    staleness_exponent: Annotated[float, Field(ge=0, le=100)] = 0.5
    max_staleness: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.concurrency) != bool(self.buffer):
            raise ValueError("asynchrony.concurrency and asynchrony.buffer go together; set both")
        return self

    @property
    def is_on(self) -> bool:
        return self.buffer is not None


class Schedule(KindSettings):
    """A factor on a step size, for each round or each local step. A bare name stands for `kind`."""

    kind: Literal["constant", "cosine", "linear", "step", "inverse_sqrt"] = "constant"
    unit: Literal["round", "step"] = "round"
    warmup: Annotated[int, Field(ge=0)] = 0
    rounds: Annotated[Count | None, CHOSEN_AT_START] = None
    final: NonNegative = 0.0
    rate: Annotated[float, Field(gt=0, le=1)] = 0.99
    every: Count = 1

    @property
    def ends(self) -> bool:
        """Whether the factor reaches `final` after `rounds`."""
        return self.kind in ("cosine", "linear")

    def factors(self, round: int, steps: int | None) -> list[float]:
        """Returns the factor for each of a round's `steps`, or the one for them all."""
        if self.unit == "round" or not steps:
            return [self.factor(round)]
        first = (round - 1) * steps + 1
        return [self.factor(number, steps) for number in range(first, first + steps)]

    def factor(self, number: int, per_round: int = 1) -> float:
        """Returns the factor of a round or a step. They count from 1."""
        if number <= self.warmup:
            return number / self.warmup
        done = number - self.warmup - 1
        progress = min(1, done / max(1, (self.rounds or 0) * per_round - self.warmup))
        return {
            "constant": 1.0,
            "cosine": self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2,
            "linear": self.final + (1 - self.final) * (1 - progress),
            "step": self.rate ** (done // self.every),
            "inverse_sqrt": 1 / math.sqrt(done + 1),
        }[self.kind]


class LocalSettings(Settings):
    """The clients' local steps."""

    steps: Count | None = None
    epochs: Count | None = None
    batch_size: BatchSize = 32
    accumulate: Count = 1
    split_probe: Annotated[bool | None, CHOSEN_AT_START] = None
    lr: Positive | Literal["auto", "own"] = 0.03
    schedule: Schedule = Field(default_factory=Schedule)
    optimizer: Annotated[str, one_of("sgd", "adam", "adamw", "muon")] = "sgd"
    momentum: Fraction = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    adamw_factor: Positive = 1.0
    weight_decay: NonNegative = 0.0
    no_decay: Names = []
    clip: Positive | None = None
    state: Literal["reset", "keep"] = "reset"
    sampling: Literal["shuffle", "replacement", "stream"] = "shuffle"

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("local.steps and local.epochs are both set; set one of them to null")
        if self.schedule.unit == "step" and self.epochs:
            raise ValueError("local.schedule.unit: step needs local.steps, and not local.epochs")
        if self.accumulate > 1 and self.batch_size == "full":
            raise ValueError("local.accumulate: it needs a number for local.batch_size")
        if self.lr == "own" and not is_reference(self.optimizer):
            raise ValueError("local.lr: own is for an optimizer that is named as module:function")
        for key in ("momentum", "weight_decay"):
            if is_reference(self.optimizer) and getattr(self, key):
                raise ValueError(f"local.{key}: give it to the optimizer in {self.optimizer}")
        if self.momentum and self.optimizer not in ("sgd", "muon"):
            raise ValueError(
                f"local.momentum is for sgd and muon; {self.optimizer} takes local.betas"
            )
        return self

    @property
    def nominal_lr(self) -> float:
        """η, or else a small one, for the checks that come before it is known."""
        return 1e-3 if isinstance(self.lr, str) else self.lr

    def factors(self, round: int) -> list[float]:
        """Returns the schedule's factor for each of a round's steps, or the one for them all."""
        return self.schedule.factors(round, self.steps)


class SyncSettings(Settings):
    """Streaming DiLoCo, in which the model is synchronised a fragment at a time."""

    fragments: Count = 1
    overlap_steps: Annotated[int, Field(ge=0)] = 0
    mix: Fraction = 0.0

    @property
    def is_on(self) -> bool:
        return self.fragments > 1 or bool(self.overlap_steps or self.mix)


class OuterSettings(Settings):
    """The coordinator's step, which applies a round's Δ to the global model."""

    optimizer: Literal["lookahead", "momentum", "nesterov", "adam", "yogi", "adagrad"] = "lookahead"
    alpha: Positive | None = None
    beta: Fraction = 0.9
    beta2: Fraction = 0.99
    tau: Positive = 1e-3
    schedule: Schedule = Field(default_factory=Schedule)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.schedule.unit != "round":
            raise ValueError("outer.schedule.unit: the outer step is taken once a round")
        return self

    @property
    def is_adaptive(self) -> bool:
        return self.optimizer in ("adam", "yogi", "adagrad")


class EvaluationSettings(Settings):
    """When the global model is measured, and by what."""

    every: Count = 1
    train_examples: Count | Literal["all"] = 2048
    metrics: list[Annotated[str, one_of("grad_norm", "drift", "accuracy", *METRICS)]] = []
    outputs: Literal["logits", "probabilities", "log_probabilities"] | None = None
    by_client: Annotated[bool | None, CHOSEN_AT_START] = None
    fine_tune_steps: Annotated[int, Field(ge=0, le=10**6)] = 0
    select: str | None = None
    better: Literal["higher", "lower"] | None = None
    patience: Annotated[Count | None, Affects.LENGTH] = None


class SystemSettings(Settings):
    """The clients' simulated devices and links.

    A speed that isn't given is infinite. A spread is the deviation of a logarithm.
    """

    examples_per_second: Positive | None = None
    download_mbps: Positive | None = None
    upload_mbps: Positive | None = None
    latency_seconds: NonNegative = 0.0
    speed_spread: Spread = 0.5
    link_spread: Spread = 0.5
    dropout: Probability = 0.0
    late_dropout: Probability = 0.0
    deadline_seconds: Positive | None = None
    trace: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    trace_hours: Annotated[float, Field(ge=0.001, le=10**6)] = 24.0
    budget_seconds: Annotated[Positive | None, Affects.LENGTH] = None

    @property
    def loses_updates(self) -> bool:
        return bool(self.dropout or self.late_dropout or self.deadline_seconds)

    @property
    def has_clock(self) -> bool:
        rates = self.examples_per_second, self.download_mbps, self.upload_mbps
        return any((*rates, self.latency_seconds, self.deadline_seconds, self.trace))
