"""The sections that say what is learnt: the data, who holds it, the model, and f and h."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from auxfed_common.settings.base import (
    CHOSEN_AT_START,
    AbsolutePath,
    Affects,
    Client,
    Count,
    Fraction,
    Names,
    Positive,
    Probability,
    Seed,
    Settings,
    is_reference,
    listed,
    one_of,
)

MAX_CLIENTS = 100_000_000
SOURCES = ("digits", "mnist", "fashion_mnist", "emnist", "cifar10", "cifar100", "synthetic")
SOURCES_IN_FILES = (
    *("npz", "csv", "parquet", "libsvm", "leaf"),
    *("image_folder", "huggingface", "text"),
)
SOURCES_WITH_COLUMNS = ("npz", "csv", "parquet", "huggingface")

Moments = dict[Literal["mean", "std"], float | list[float]]
"""What standardises inputs: one number for all, or one for each channel or column."""


def is_hub_name(text: str, folder: Path) -> bool:
    """Returns whether text such as `ylecun/mnist` can only name something on Hugging Face's hub."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text)) and not (folder / text).exists()


def _with_folder(args: dict[str, JsonValue], key: str) -> dict[str, JsonValue]:
    """Makes an argument absolute, if it names a folder and nothing on the hub."""
    name = args.get(key)
    if not isinstance(name, str) or name == "bytes" or is_hub_name(name, Path()):
        return args
    return args | {key: f"{Path(name).expanduser().absolute()}"}


class DataSettings(Settings):
    """Where the examples come from, how they are read, and how many are held out."""

    source: Annotated[str, one_of(*SOURCES, *SOURCES_IN_FILES)] = "digits"
    path: Annotated[Path | None, Affects.LOCATION] = None
    test_path: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    layout: Literal["clients", "splits", "classes"] | None = None
    label: str | list[str] | None = None
    classes: Annotated[list[int | str], Field(min_length=2)] | None = None
    client: str | None = None
    collate: str | None = None
    args: dict[str, JsonValue] = {}
    normalize: Annotated[bool | Moments | None, CHOSEN_AT_START] = None
    test_fraction: Fraction = 0.2
    validation_fraction: Fraction = 0.0
    augment: list[str | dict[str, dict[str, JsonValue] | None]] = []
    memory_gb: Annotated[Positive | None, Affects.NOTHING] = None
    pack: bool = True
    lazy: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _less_held_out_of_text(cls, values: Any) -> Any:
        """A fifth of a corpus would take longer to score than a round takes to train."""
        is_text = isinstance(values, dict) and str(values.get("source")).lower() == "text"
        return {"test_fraction": 0.02} | values if is_text else values

    @field_validator("source", mode="wrap")
    @classmethod
    def _or_own_code(cls, source: object, check: Callable[[object], str]) -> str:
        try:
            return check(source)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"{problem} A function of your own is module:function.") from None

    @field_validator("args")
    @classmethod
    def _tokenizer(cls, args: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        return (
            args if is_reference(info.data.get("source", "")) else _with_folder(args, "tokenizer")
        )

    @field_validator("label")
    @classmethod
    def _one_or_several(cls, label: str | list[str] | None) -> str | list[str] | None:
        return (
            (label[0] if label else None) if isinstance(label, list) and len(label) < 2 else label
        )

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[int | str] | None) -> list[int | str] | None:
        if classes and len({*map(str, classes)}) < len(classes):
            raise ValueError("lists a class twice")
        return classes

    @field_validator("normalize", mode="wrap")
    @classmethod
    def _moments(cls, given: object, check: Callable[[object], Any]) -> Any:
        form = "must be true, false or {mean: ..., std: ...}, each a number or a list of numbers"
        try:
            normalize = check(given)
        except ValidationError:
            raise ValueError(form) from None
        if isinstance(normalize, dict):
            if len(normalize) < 2 or [] in normalize.values():
                raise ValueError(form)
            if min(std if isinstance(std := normalize["std"], list) else [std]) <= 0:
                raise ValueError("std must be above 0")
        return normalize

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        on_hub = info.data.get("source") == "huggingface"
        if path is None or (on_hub and is_hub_name(path.as_posix(), Path())):
            return path
        return path.expanduser().absolute()

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.path is None and self.source in SOURCES_IN_FILES:
            raise ValueError(f"data.path: data.source {self.source} needs a path")
        if self.path and self.source in ("digits", "synthetic"):
            raise ValueError(f"data.path is set, but data.source {self.source} reads no file")
        if self.test_path and self.source not in SOURCES_IN_FILES[1:]:
            raise ValueError(f"data.test_path is set, but data.source {self.source} takes none")
        if self.source == "text" and not self.pack:
            raise ValueError("data.pack: text is always packed. For rows, use huggingface")
        return self


class PartitionSettings(Settings):
    """How the training examples are divided among the clients."""

    kind: Annotated[
        Literal["iid", "dirichlet", "shards", "quantity", "natural", "file"] | None,
        CHOSEN_AT_START,
    ] = None
    path: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    clients: Annotated[Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None, CHOSEN_AT_START] = None
    concentration: Positive = 0.5
    over: Literal["clients", "classes"] = "clients"
    shards_per_client: Count = 2
    min_examples: Count = 1
    test_fraction: Fraction = 0.0
    seed: Annotated[Seed | None, Affects.DRAWS] = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.kind == "file" and self.path is None:
            raise ValueError("partition.path: partition.kind file needs a path")
        if self.path and self.kind not in (None, "file"):
            raise ValueError(
                f"partition.path is set, so set partition.kind to file, not {self.kind}"
            )
        return self


class ModelSettings(Settings):
    """The model, the weights that it starts from, and which of them are personal or saved."""

    name: str = "mlp"
    args: dict[str, JsonValue] = {}
    weights: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    personal: Names = []
    save: Annotated[Literal["all", "trainable"], Affects.NOTHING] = "all"

    @field_validator("args")
    @classmethod
    def _pretrained(cls, args: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        return _with_folder(args, "pretrained") if info.data.get("name") == "causal_lm" else args


class LoraSettings(Settings):
    """How the LoRA adapters of a PEFT model are trained and combined."""

    aggregate: Literal["mean", "exact", "stack", "svd"] = "mean"
    ranks: Annotated[list[Count], BeforeValidator(listed)] = []
    frozen_a: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.frozen_a and self.has_own_round:
            raise ValueError(
                "lora.frozen_a: its mean is exact, with one rank. Leave the others out"
            )
        return self

    @property
    def has_own_round(self) -> bool:
        """Whether a round is other than FedAvg's on the adapters' weights."""
        return self.aggregate != "mean" or bool(self.ranks)

    @property
    def changes_base(self) -> bool:
        return self.aggregate in ("exact", "stack")


class TargetSettings(Settings):
    """Whose loss is the target f."""

    kind: Literal["average", "client", "server"] = "average"
    client: Client = 0
    examples: Count = 256


class HelperSettings(Settings):
    """How a client's helper loss h_i is made from its examples."""

    kind: Literal["own", "coreset", "unlabeled", "noisy_labels", "rotated"] = "own"
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    method: Literal["random", "kmeans"] = "random"
    labels: Literal["random", "predicted"] = "random"
    noise: Probability = 0.5
    angle: float = 45.0
