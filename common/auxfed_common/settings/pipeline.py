"""The sections that say what happens to messages between the clients and the coordinator."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from aux_opt.pipeline import ATTACKS, COMPRESSORS, RULES
from auxfed_common.settings.base import (
    CHOSEN_AT_START,
    Client,
    Count,
    KindSettings,
    NonNegative,
    Positive,
    Probability,
    Settings,
    one_of,
)

Multiplier = Annotated[float, Field(ge=0, le=1e6)]
Clip = Annotated[float, Field(ge=1e-18, le=1e18)]
"""Its square must fit in float32."""
Buffers = Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1, max_length=32)]

MOST_CORRELATED_ROUNDS = 100_000
PIPELINE_SECTIONS = ("privacy", "compression", "aggregation", "attack")


def _changed(settings: Settings, *keys: str) -> str | None:
    """Returns the first of these keys, or of all, that doesn't have its default."""
    return next(iter(settings.model_dump(exclude_defaults=True, include={*keys} or None)), None)


class PrivacySettings(Settings):
    """Differential privacy, which `clip` turns on."""

    level: Literal["client", "example"] = "client"
    clip: Clip | None = None
    noise_multiplier: Multiplier | None = None
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    rounds: Annotated[Count | None, CHOSEN_AT_START] = None
    probe_clip: Clip | None = None
    probe_noise_multiplier: Multiplier | None = None
    probe_share: Annotated[float, Field(ge=0.001, le=0.999)] | None = None
    accountant: Literal["rdp", "prv"] = "rdp"
    clip_quantile: Probability | None = None
    clip_rate: Annotated[float, Field(gt=0, le=1)] = 0.2
    count_noise: NonNegative | None = None
    noise_cohort: Count | None = None
    population: Annotated[int, Field(ge=1, le=10**12)] | None = None
    noise: Literal["independent", "banded", "blt"] = "independent"
    separation: Count | None = None
    bands: Annotated[int, Field(ge=1, le=MOST_CORRELATED_ROUNDS)] | None = None
    blt_decays: Annotated[Buffers | None, CHOSEN_AT_START] = None
    blt_scales: Annotated[Buffers | None, CHOSEN_AT_START] = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.clip is None:
            if key := _changed(self, "noise_multiplier", "epsilon", "level", "probe_clip",
                               "probe_noise_multiplier", "probe_share", *_FOR_CLIENTS):  # fmt: skip
                raise ValueError(f"privacy.{key} is set, but privacy is off without privacy.clip")
            return self
        if (self.noise_multiplier is None) == (self.epsilon is None):
            raise ValueError("privacy: set one of privacy.noise_multiplier and privacy.epsilon")
        if self.level == "example" and (key := _changed(self, *_FOR_CLIENTS)):
            raise ValueError(f"privacy.{key} is for privacy.level: client")
        if self.clip_quantile is None and (key := _changed(self, "clip_rate", "count_noise")):
            raise ValueError(f"privacy.{key} is for adaptive clipping: set privacy.clip_quantile")
        if self.probe_share and self.probe_noise_multiplier is not None:
            raise ValueError(
                "privacy: set at most one of privacy.probe_share and privacy.probe_noise_multiplier"
            )
        return self

    @model_validator(mode="after")
    def _check_correlation(self) -> Self:
        if self.noise == "banded" and not (self.bands or self.separation):
            raise ValueError("privacy.bands: banded noise needs it, or else privacy.separation")
        if self.noise == "blt" and not self.separation:
            raise ValueError(
                "privacy.separation: blt needs the least number of rounds between a client's "
                "visits. The best is the clients divided by cohort.size"
            )
        decays, scales = self.blt_decays or [], self.blt_scales or []
        if len(decays) != len(scales) or math.fsum(scales) > 1:
            raise ValueError(
                "privacy.blt_scales: there must be one for each of privacy.blt_decays, and their "
                "sum may be at most 1"
            )
        return self

    @property
    def protects(self) -> Literal["client", "example"] | None:
        """The level, if privacy is on."""
        return None if self.clip is None else self.level


_FOR_CLIENTS = ("clip_quantile", "noise_cohort", "population", "noise", "separation")


class CompressorSettings(KindSettings):
    """How one kind of message is compressed. A bare name stands for `kind`."""

    kind: Annotated[str, one_of(*COMPRESSORS)] | None = None
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    bits: Count | None = None
    error_feedback: bool = False
    feedback_decay: Probability = 1.0
    args: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.kind is None and (key := _changed(self)):
            raise ValueError(f"{key} is set, but nothing is compressed without a kind")
        if self.feedback_decay < 1 and not self.error_feedback:
            raise ValueError("feedback_decay is set, but error_feedback isn't")
        return self


class CompressionSettings(Settings):
    """How the updates, the probes and the weights are compressed."""

    update: CompressorSettings = Field(default_factory=CompressorSettings)
    probe: CompressorSettings = Field(default_factory=CompressorSettings)
    broadcast: CompressorSettings = Field(default_factory=CompressorSettings)


class SecureSettings(Settings):
    """Secure aggregation, by SecAgg+. `true` and `false` stand for `enabled`."""

    enabled: bool = False
    threshold: Annotated[int, Field(ge=2, le=10**9)] | Annotated[float, Field(gt=0, le=1)] = 2 / 3
    neighbours: Annotated[int, Field(ge=2, le=10**9, multiple_of=2)] | Literal["all"] = "all"
    bits: Annotated[int, Field(ge=2, le=32)] = 22
    range: Clip = 8.0

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        if isinstance(value, dict) and value:
            if type(value.get("threshold")) is int and value["threshold"] == 1:
                raise ValueError(
                    "its threshold must be 2 shares or more. For all of them, write 1.0"
                )
            return {"enabled": True} | value
        return {"enabled": value} if isinstance(value, bool) else value


class AggregationSettings(Settings):
    """How the coordinator combines the clients' messages."""

    secure: SecureSettings = Field(default_factory=SecureSettings)
    rule: Annotated[str, one_of(*RULES)] = "mean"
    tolerate: Annotated[int, Field(ge=0, le=10**9)] | None = None
    before: Literal["nnm", "bucketing"] | None = None
    bucket_size: Count = 2
    args: dict[str, JsonValue] = {}

    @property
    def is_robust(self) -> bool:
        return self.rule != "mean" or self.before is not None


class AttackSettings(Settings):
    """Which clients are dishonest, and how."""

    kind: Annotated[str, one_of(*ATTACKS)] | None = None
    clients: list[Client] | None = None
    fraction: Probability | None = None
    scale: float | None = None
    args: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.kind and (self.clients is None) == (self.fraction is None):
            raise ValueError("attack: set one of attack.clients and attack.fraction")
        if self.clients and len(set(self.clients)) < len(self.clients):
            raise ValueError("attack.clients: it names a client twice")
        return self
