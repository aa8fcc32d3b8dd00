"""The sections of an experiment that workers need. Importing them doesn't import torch."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from auxfed_common.errors import suggestion

MAX_CLIENTS = 100_000_000

Count = Annotated[int, Field(ge=1, le=10**9)]
Seed = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
BatchSize = Count | Literal["full"]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def is_reference(name: str) -> bool:
    """Whether a name points to the user's code, as `module:function` does."""
    return ":" in name


def one_of(*names: str) -> AfterValidator:
    """Accepts a built-in name in any letter case, or a reference to the user's code."""

    def check(name: str) -> str:
        if is_reference(name):
            return name
        if name.lower() not in names:
            raise ValueError(f"{name!r} is unknown. {suggestion(name, names)}")
        return name.lower()

    return AfterValidator(check)


class Settings(BaseModel):
    """An immutable section, in which unknown keys, NaN and infinities are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        options = (kind, *get_args(kind))
        if isinstance(value, bool) and bool not in options:
            raise ValueError(f"can't be {str(value).lower()}")
        if value is None and isinstance(kind, type) and issubclass(kind, Settings):
            return {}  # a heading with nothing under it
        if isinstance(value, str) and any(get_origin(option) is Literal for option in options):
            return value.lower()
        return value


class Schedule(Settings):
    """A factor on a step size, as a function of the round. A bare name stands for `kind`."""

    kind: Literal["constant", "cosine", "linear", "step", "inverse_sqrt"] = "constant"
    warmup: Annotated[int, Field(ge=0)] = 0
    rounds: Count | None = None
    final: NonNegative = 0.0
    rate: Annotated[float, Field(gt=0, le=1)] = 0.99
    every: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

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


SOURCES = ("digits", "mnist", "fashion_mnist", "emnist", "cifar10", "cifar100", "synthetic")
SOURCES_IN_FILES = ("npz", "csv", "parquet", "libsvm", "leaf", "image_folder")


class DataSettings(Settings):
    source: Annotated[str, one_of(*SOURCES, *SOURCES_IN_FILES)] = "digits"
    path: AbsolutePath | None = None
    test_path: AbsolutePath | None = None
    label: str | None = None
    client: str | None = None
    collate: str | None = None
    args: dict[str, JsonValue] = {}
    normalize: bool | None = None
    test_fraction: Fraction = 0.2
    validation_fraction: Fraction = 0.0
    augment: list[str | dict[str, dict[str, JsonValue] | None]] = []
    memory_gb: Positive | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.path is None and self.source in SOURCES_IN_FILES:
            raise ValueError(f"data.path: data.source {self.source} needs a path")
        if self.path and self.source in ("digits", "synthetic"):
            raise ValueError(f"data.path is set, but data.source {self.source} reads no file")
        if self.test_path and self.source not in SOURCES_IN_FILES[1:]:
            raise ValueError(f"data.test_path is set, but data.source {self.source} takes none")
        return self


class PartitionSettings(Settings):
    kind: Literal["iid", "dirichlet", "shards", "quantity", "natural"] | None = None
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    concentration: Positive = 0.5
    over: Literal["clients", "classes"] = "clients"
    shards_per_client: Count = 2
    min_examples: Count = 1
    seed: Seed | None = None


class ModelSettings(Settings):
    name: str = "mlp"
    args: dict[str, JsonValue] = {}
    weights: AbsolutePath | None = None
    save: Literal["all", "trainable"] = "all"


class LocalSettings(Settings):
    steps: Count | None = None
    epochs: Count | None = None
    batch_size: BatchSize = 32
    lr: Positive = 0.03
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
    def coupled_decay(self) -> float:
        """The λ that is part of f and of every h_i, and so of every gradient."""
        return 0.0 if self.optimizer == "adamw" else self.weight_decay


class HelperSettings(Settings):
    kind: Literal["own", "coreset", "unlabeled", "noisy_labels", "rotated"] = "own"
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    method: Literal["random", "kmeans"] = "random"
    labels: Literal["random", "predicted"] = "random"
    noise: Probability = 0.5
    angle: float = 45.0
