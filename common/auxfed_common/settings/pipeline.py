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
    """Whether neighbouring datasets differ by a whole client or by one example."""
    clip: Clip | None = None
    """C, the bound on the norm of a client's update or of an example's gradient. It turns privacy
    on."""
    noise_multiplier: Multiplier | None = None
    """z, the noise's deviation in clips. Set this or `epsilon`. A multiplier of 0 only clips, and ε
    is then `null`."""
    epsilon: Positive | None = None
    """The ε to calibrate the noise for.

    The run takes the least z, to four digits, that keeps `privacy.rounds` within it. A run that
    would pass this budget is refused, at the start or when it is extended.
    """
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The δ at which ε is given."""
    rounds: Annotated[Count | None, CHOSEN_AT_START] = None
    """How many rounds `epsilon` and correlated noise are meant for. By default it is the run's
    length."""
    probe_clip: Clip | None = None
    """The clip for a probe or a control variate. AuxMOM's form `undo` defaults to C/(2Kη), and any
    other algorithm that sends one requires it."""
    probe_noise_multiplier: Multiplier | None = None
    """The probe's own noise multiplier, in place of `probe_share`."""
    probe_share: Annotated[float, Field(ge=0.001, le=0.999)] | None = None
    """s, which gives each probe the multiplier z·√((1 − s)/s).

    With one probe at the client level, that is its share of the budget. The default is 0.2 for
    AuxMOM's form `undo`, and otherwise 0.5.
    """
    accountant: Literal["rdp", "prv"] = "rdp"
    """One of Opacus's accountants. `rdp` is quick, and shows no ε below about 0.1. `prv` is
    tighter, and takes up to about a second for each round."""
    clip_quantile: Probability | None = None
    """γ. The clip then adapts towards this quantile of the updates' norms, starting from `clip`."""
    clip_rate: Annotated[float, Field(gt=0, le=1)] = 0.2
    """How fast the adaptive clip moves."""
    count_noise: NonNegative | None = None
    """σ, the noise on the adaptive clip's count. By default it is a twentieth of the cohort, or 0
    at a multiplier of 0."""
    noise_cohort: Count | None = None
    """The cohort m̃ of a deployment that is too large to simulate, as in pfl.

    The noise is scaled by qN/m̃, and ε is that of a deployment that draws m̃ of `population`
    clients. With either key, ε is no longer that of the simulated run.
    """
    population: Annotated[int, Field(ge=1, le=10**12)] | None = None
    """The number of clients in that deployment. By default it is the run's."""
    noise: Literal["independent", "banded", "blt"] = "independent"
    """Whether the noise is independent, or correlated across rounds as in DP-FTRL. Correlated noise
    is for client-level runs of up to 100,000 rounds."""
    separation: Count | None = None
    """The least number of rounds between a client's visits. `blt` requires it, and for `banded` it
    defaults to `bands`."""
    bands: Annotated[int, Field(ge=1, le=MOST_CORRELATED_ROUNDS)] | None = None
    """The number of bands for `banded`, which requires this or `separation`, its default."""
    blt_decays: Annotated[Buffers | None, CHOSEN_AT_START] = None
    """θ, for `blt`. By default the run finds the best four."""
    blt_scales: Annotated[Buffers | None, CHOSEN_AT_START] = None
    """ω, with one for each θ. Their sum may be at most 1."""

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
    """A built-in compressor, or your own as `module:Class`."""
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the entries to keep, which `topk`, `block_topk` and `randk` require."""
    bits: Count | None = None
    """The bits for each entry, which `quantize`, `qsgd` and `eden` require. With it, `block_topk`
    quantises too."""
    error_feedback: bool = False
    """Whether a sender keeps what was left out, and adds it to its next message."""
    feedback_decay: Probability = 1.0
    """The share of what was left out that is fed back."""
    args: dict[str, JsonValue] = {}
    """More arguments for the compressor's constructor."""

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
    """Compresses each client's move y_i − x."""
    probe: CompressorSettings = Field(default_factory=CompressorSettings)
    """Compresses the probe, in both directions. An algorithm that has none ignores it.

    Going up, that is each g_i and SCAFFOLD's control variate. Coming down, it is each model-sized
    vector in the algorithm's message: g_f, or the momentum or control variate made from it. A
    client corrects with its own g_i uncompressed.
    """
    broadcast: CompressorSettings = Field(default_factory=CompressorSettings)
    """Compresses the change of the global model.

    The coordinator applies the decoded change too, so all have the same x. A client that wasn't
    sent the last round's weights is billed for the whole model. AuxMVR also probes at the last
    round's weights, so a client that lacks those is billed for them and for the change.
    """


class SecureSettings(Settings):
    """Secure aggregation, by SecAgg+. `true` and `false` stand for `enabled`."""

    enabled: bool = False
    """Whether it is on. Giving any other of these keys turns it on too."""
    threshold: Annotated[int, Field(ge=2, le=10**9)] | Annotated[float, Field(gt=0, le=1)] = 2 / 3
    """The shares that rebuild a secret, as a count from 2 or as a fraction of its holders."""
    neighbours: Annotated[int, Field(ge=2, le=10**9, multiple_of=2)] | Literal["all"] = "all"
    """How many others hold shares of a client's secrets. A number must be even."""
    bits: Annotated[int, Field(ge=2, le=32)] = 22
    """The bits to which each value is rounded."""
    range: Clip = 8.0
    """Values are clipped to plus or minus this."""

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
    """The mean, a built-in robust rule, or your own as `module:Class`."""
    tolerate: Annotated[int, Field(ge=0, le=10**9)] | None = None
    """f, the number of bad clients in a round. The default is 1 if the rule's result depends on it,
    and otherwise 0."""
    before: Literal["nnm", "bucketing"] | None = None
    """How the rows are mixed before the rule sees them, which helps when clients differ.

    `nnm` replaces each row by the mean of its n − f nearest, itself included (Allouah et al.,
    2023). `bucketing` averages seeded groups of rows (Karimireddy et al., 2022), and the rule then
    needs its n in groups.
    """
    bucket_size: Count = 2
    """The rows in each group, for `bucketing`."""
    args: dict[str, JsonValue] = {}
    """The arguments of the rule's constructor."""

    @property
    def is_robust(self) -> bool:
        return self.rule != "mean" or self.before is not None


class AttackSettings(Settings):
    """Which clients are dishonest, and how."""

    kind: Annotated[str, one_of(*ATTACKS)] | None = None
    """A built-in attack, or your own as `module:Class`."""
    clients: list[Client] | None = None
    """The attackers, by number or by name. Set this or `fraction`."""
    fraction: Probability | None = None
    """The share of the population that attacks, to the nearest client. The seed decides who
    does."""
    scale: float | None = None
    """The attack's strength. The default is 1, except for `alie`."""
    args: dict[str, JsonValue] = {}
    """The arguments of the attack's constructor."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.kind and (self.clients is None) == (self.fraction is None):
            raise ValueError("attack: set one of attack.clients and attack.fraction")
        if self.clients and len(set(self.clients)) < len(self.clients):
            raise ValueError("attack.clients: it names a client twice")
        return self
