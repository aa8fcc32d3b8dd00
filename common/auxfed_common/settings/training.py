"""The sections that say how a round goes: the cohort, the steps, and what is measured."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from auxfed_common.settings.base import (
    CHOSEN_AT_START,
    AbsolutePath,
    Affects,
    BatchSize,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Probability,
    Settings,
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


class Schedule(Settings):
    """A factor on a step size, as a function of the round. A bare name stands for `kind`."""

    kind: Literal["constant", "cosine", "linear", "step", "inverse_sqrt"] = "constant"
    warmup: Annotated[int, Field(ge=0)] = 0
    rounds: Annotated[Count | None, CHOSEN_AT_START] = None
    final: NonNegative = 0.0
    rate: Annotated[float, Field(gt=0, le=1)] = 0.99
    every: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @property
    def ends(self) -> bool:
        """Whether the factor reaches `final` after `rounds`."""
        return self.kind in ("cosine", "linear")

    def factor(self, round: int) -> float:
        if round <= self.warmup:
            return round / self.warmup
        done = round - self.warmup - 1
        progress = min(1, done / max(1, (self.rounds or 0) - self.warmup))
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
    lr: Positive | Literal["auto"] = 0.03
    schedule: Schedule = Field(default_factory=Schedule)
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: Fraction = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None
    state: Literal["reset", "keep"] = "reset"
    sampling: Literal["shuffle", "replacement"] = "shuffle"

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("local.steps and local.epochs are both set; set one of them to null")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"local.momentum is for sgd; {self.optimizer} takes local.betas")
        return self

    @property
    def nominal_lr(self) -> float:
        """η, or under auto a small one, for the checks that come before it has been measured."""
        return 1e-3 if self.lr == "auto" else self.lr

    @property
    def coupled_decay(self) -> float:
        """The λ that is part of f and of every h_i, and so of every gradient."""
        return 0.0 if self.optimizer == "adamw" else self.weight_decay


class OuterSettings(Settings):
    """The coordinator's step, which applies a round's Δ to the global model."""

    optimizer: Literal["lookahead", "momentum", "nesterov", "adam", "yogi", "adagrad"] = "lookahead"
    alpha: Positive | None = None
    beta: Fraction = 0.9
    beta2: Fraction = 0.99
    tau: Positive = 1e-3
    schedule: Schedule = Field(default_factory=Schedule)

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

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.budget_seconds and not self.has_clock:
            raise ValueError("system.budget_seconds needs a clock: give the clients speeds")
        return self

    @property
    def loses_updates(self) -> bool:
        return bool(self.dropout or self.late_dropout or self.deadline_seconds)

    @property
    def has_clock(self) -> bool:
        rates = self.examples_per_second, self.download_mbps, self.upload_mbps
        return any((*rates, self.latency_seconds, self.deadline_seconds, self.trace))
