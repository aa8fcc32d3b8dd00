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
from auxfed_common.settings.scenario import Phases, ShiftSettings

MAX_CLIENTS = 100_000_000
SOURCES = ("digits", "mnist", "fashion_mnist", "emnist", "cifar10", "cifar100", "synthetic")
SOURCES_IN_FILES = (
    *("npz", "csv", "parquet", "libsvm", "leaf"),
    *("image_folder", "huggingface", "text"),
)
SOURCES_WITH_COLUMNS = ("npz", "csv", "parquet", "huggingface")
MIXERS = ("MixUp", "CutMix")
"""The transforms of `data.augment` that mix the examples of a batch."""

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
    """A built-in dataset, the format of the files at `path`, or your own function as
    `module:function`."""
    path: Annotated[Path | None, Affects.LOCATION] = None
    """The file or the folder to read, or a name on Hugging Face's hub."""
    test_path: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    """A separate file or folder of test examples."""
    layout: Literal["clients", "splits", "classes"] | None = None
    """What the names in a folder mean, where they can be read in two ways."""
    label: str | list[str] | None = None
    """The column with the labels, or the target's key in examples that are mappings.

    A list such as `[event, time]` makes each target a row of numbers.
    """
    classes: Annotated[list[int | str], Field(min_length=2)] | None = None
    """The labels, in the order of the model's outputs. It may include some that the data lacks. By
    default they are those that occur, sorted."""
    client: str | None = None
    """The column or the array that says which client holds each example."""
    collate: str | None = None
    """A `module:function` that makes a list of examples into a batch."""
    args: dict[str, JsonValue] = {}
    """The options of the source, or the arguments of your function."""
    normalize: Annotated[bool | Moments | None, CHOSEN_AT_START] = None
    """Whether to standardise each channel or column by the training examples' statistics.

    The default is true, except for your own datasets and for several or padded inputs. A constant
    column is only centred. `{mean: …, std: …}` gives the statistics instead, each as one number or
    as a list. Under privacy there are only those, or a built-in source's constants. 8-bit images
    are first divided by 255 in every case.
    """
    test_fraction: Fraction = 0.2
    """The share that is held out if the source has no test set. For text the default is 0.02."""
    validation_fraction: Fraction = 0.0
    """The share of the training examples that is held out for tuning. Under `evaluation.by_client`,
    it is held out of each client."""
    augment: list[str | dict[str, dict[str, JsonValue] | None]] = []
    """Transforms from `torchvision.transforms.v2` for the training batches.

    An example is `[{RandomCrop: {size: 32, padding: 4}}, RandomHorizontalFlip]`. `RandomCrop` and
    the two flips take a batch at a time, with torchvision's draws. Any other transform, and a crop
    with `pad_if_needed` or uneven padding, takes one example at a time, which is slow beside a
    small model.

    `MixUp` and `CutMix` come last. They mix each example with the one before it in the client's
    batch, by a share that the batch draws from Beta(α, α), where `alpha` is 1 by default. With
    both, each batch takes one of them at random. Class labels become probabilities, for which a
    loss of your own needs `num_classes`. Other targets are mixed as they are.
    """
    memory_gb: Annotated[Positive | None, Affects.NOTHING] = None
    """Image folders and datasets that are larger than this are read as they are needed. The default
    is an eighth of the memory. Tokens stay on disk unless it is set."""
    pack: bool = True
    """Whether a Hugging Face dataset's rows of unlabelled text are packed into blocks, or stay one
    example each."""
    lazy: bool | None = None
    """Whether a `Dataset` is read only as it is needed, and never read through at the start.

    It applies to one that feeds a model of your own without a collate function, and the default is
    true for 10,000 or more token sequences. Only 64 examples then tell whether they all have one
    length, and whether a resumed run has the same data.
    """
    subset: Count | None = None
    """How many of the training examples to keep. They are drawn from `partition.seed`, after the
    shared test and validation sets have been held out, so those don't depend on it, and a smaller
    subset is part of a larger one. Where the data has its own clients, each keeps at least one.
    The clients' own test and validation examples are then taken from the subset."""
    phases: Phases = []
    """Changes over the run to the classes that clients hold, or to their shifts. Before the first
    phase they hold all their examples, under `partition.shift`. A cohort's updates are weighted by
    the examples that its clients hold in that phase. So a method that keeps a sum over
    all the clients, such as SCAFFOLD, needs `cohort.weighting: uniform` if the classes change."""

    @property
    def transforms(self) -> list[tuple[str, dict[str, JsonValue] | None]]:
        """Each transform of `augment`, with its arguments."""
        entries = ({entry: None} if isinstance(entry, str) else entry for entry in self.augment)
        return [pair for entry in entries for pair in entry.items()]

    @property
    def mixes(self) -> bool:
        return any(name in MIXERS for name, _ in self.transforms)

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
    """How the examples are divided. The default is `natural` if the data has clients, or else
    `iid`.

    - `natural` keeps the data's own clients.
    - `iid` gives each client an equal share, at random.
    - `dirichlet` gives each a Dirichlet share of each class, so sizes vary too.
    - `shards` gives each a few pieces of the data, sorted by label.
    - `quantity` gives each a Dirichlet share of the whole.
    - `file` gives each the rows that `path` lists.

    For `dirichlet` and `shards`, a one-hot label or a row of probabilities counts as its class, and
    an example with several labels as its rarest. A regression's targets make ten groups of equal
    size.
    """
    path: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    """A file, or a folder of `.npy` files, with each client's rows."""
    clients: Annotated[Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None, CHOSEN_AT_START] = None
    """The number of clients, by default 10. Natural clients and a file have their own number."""
    concentration: Positive = 0.5
    """The Dirichlet parameter. The smaller it is, the more the clients differ."""
    over: Literal["clients", "classes"] = "clients"
    """What `dirichlet` draws shares over. With `classes`, clients have equal sizes and each has
    Dirichlet proportions of its own, as far as the classes last."""
    shards_per_client: Count = 2
    """The pieces that each client gets, for `shards`."""
    min_examples: Count = 1
    """A partition tops its clients up to this size. Natural clients with fewer examples are left
    out, with a warning."""
    test_fraction: Fraction = 0.0
    """The share of each client's examples that is held out as its own test set."""
    shift: ShiftSettings = Field(default_factory=ShiftSettings)
    """How each client's examples differ from the source's."""
    shift_held_out: Literal["own", "all", "none"] = "own"
    """Which test and validation examples follow the shifts and the phases. Under `own`, those that
    belong to a client follow that client, and the others stay as the source has them. `all` also
    deals the others to the clients, in proportion to their sizes. `none` leaves them all alone.
    If the target is a client, the others follow that client. The examples that the coordinator
    holds, under `target.kind: server` or for an algorithm, never follow."""
    seed: Annotated[Seed | None, Affects.DRAWS] = None
    """Decides the partition, and which examples are generated or held out. By default it is the
    run's seed."""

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
    """A built-in model, one of torchvision's classifiers, or your own as `module:function`.

    The built-in ones are `linear`, `mlp`, `lenet`, `llama`, `causal_lm`, and He et al.'s ResNets
    for small images: `resnet20`, `resnet32`, `resnet44`, `resnet56` and `resnet110`. For text the
    default is `llama`.
    """
    args: dict[str, JsonValue] = {}
    """The model's arguments. Your own function is called with these alone.

    `linear` takes `bias`, and `mlp` takes `hidden`, by default `[200, 200]`. ResNets take
    `norm: group` with `groups` (2), and torchvision's also take `stem: small` for 32 × 32 images.
    The built-in ResNets' shortcuts pad with zeros, as in the paper, unless `shortcut` is `conv`.
    `outputs` sets a built-in model's number of outputs.
    """
    weights: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    """A safetensors file to start from, or a folder that `save_pretrained` wrote.

    The folder may hold a model or an adapter. If you name no model, the folder's is used. A folder
    whose config would compute something else than your model is refused.
    """
    personal: Names = []
    """Glob patterns such as `head.*`, for the weights and buffers that stay on each client.

    They are matched against the names in the `state_dict`, and one that matches nothing is an
    error. A tied weight is personal if any of its names matches. Personal weights start as the
    first model's, which `result.model` and `model.safetensors` keep beside the shared ones. They
    are refused with a `client` or `server` target, and with `target_only`. Probes and evaluations
    take them through the coordinator.
    """
    save: Annotated[Literal["all", "trainable"], Affects.NOTHING] = "all"
    """Which tensors go into `model.safetensors` and the snapshots.

    `trainable` leaves out frozen weights and unchanged buffers. Load such a file with
    `load_state_dict(..., strict=False)`, or start a run from it with `weights`. That run is refused
    if its model has other frozen weights.
    """

    @field_validator("args")
    @classmethod
    def _pretrained(cls, args: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        return _with_folder(args, "pretrained") if info.data.get("name") == "causal_lm" else args


class LoraSettings(Settings):
    """How the LoRA adapters of a PEFT model are trained and combined."""

    aggregate: Literal["mean", "exact", "stack", "svd"] = "mean"
    """How the adapters are combined: by their means, as in FedEx-LoRA (`exact`), as in FLoRA
    (`stack`), or as in FlexLoRA (`svd`)."""
    ranks: Annotated[list[Count], BeforeValidator(listed)] = []
    """Ranks that are dealt to the clients in turn. By default all have the model's."""
    frozen_a: bool = False
    """Whether only B is trained and sent, which makes its mean exact. It goes with any
    algorithm."""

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
    """What f is, and so where g_f comes from.

    - `average` is the weighted mean of all the clients' losses.
    - `client` is the loss of one client, which takes no steps. The test scores are on its own test
      examples or, if it has none, on the test set reweighted to its labels.
    - `server` is the loss on examples that the coordinator keeps, and no client holds.
    """
    client: Client = 0
    """That client's number or name."""
    examples: Count = 256
    """How many labelled examples the coordinator is given, for `server`."""


class HelperSettings(Settings):
    """How a client's helper loss h_i is made from its examples."""

    kind: Literal["own", "coreset", "unlabeled", "noisy_labels", "rotated"] = "own"
    """The examples on which h_i is the loss.

    - `own` takes the client's examples as they are.
    - `coreset` takes a fraction of them.
    - `unlabeled` takes their inputs, and makes up labels.
    - `noisy_labels` changes some of their labels to another class.
    - `rotated` rotates their images.
    """
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of the examples in a core set."""
    method: Literal["random", "kmeans"] = "random"
    """How a core set is chosen. `kmeans` takes the example nearest to each k-means centre within a
    class, weighted by its cluster's size."""
    labels: Literal["random", "predicted"] = "random"
    """Whether `unlabeled` uses fixed random labels, or the global model's predictions."""
    noise: Probability = 0.5
    """The chance that a label is wrong, for `noisy_labels`."""
    angle: float = 45.0
    """The rotation in degrees anticlockwise, for `rotated`."""

    @property
    def is_weighted(self) -> bool:
        """Whether a helper's examples have weights of their own."""
        return (self.kind, self.method) == ("coreset", "kmeans")
