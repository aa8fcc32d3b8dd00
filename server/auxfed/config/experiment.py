"""Every key of an experiment, with its default."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from auxfed.config.messages import explain
from auxfed.config.reading import apply_overrides, read_experiment
from auxfed_common.errors import InputError
from auxfed_common.settings import (
    AbsolutePath,
    BatchSize,
    Count,
    DataSettings,
    Fraction,
    HelperSettings,
    LocalSettings,
    ModelSettings,
    NonNegative,
    PartitionSettings,
    Positive,
    Probability,
    Schedule,
    Seed,
    Settings,
    is_reference,
    one_of,
)

MAX_WORKERS = 10_000
ALGORITHM_NAMES = (
    *("auxmom", "auxmvr", "fedavg", "fedprox", "scaffold", "fednova", "feddyn"),
    *("mime", "mimelite", "naive", "target_only"),
)
LOSS_NAMES = ("cross_entropy", "binary_cross_entropy", "mse", "model")

Port = Annotated[int, Field(ge=1, le=65535)]
Spread = Annotated[float, Field(ge=0, le=10)]

Overrides = Mapping[str, Any] | Iterable[str]


class CohortSettings(Settings):
    size: Count | Literal["all"] = "all"
    weighting: Literal["examples", "uniform"] = "examples"


class AlgorithmSettings(Settings):
    """An algorithm ignores the keys that aren't its own, so that one file can serve several."""

    name: Annotated[str, one_of(*ALGORITHM_NAMES)] = "auxmom"
    a: Annotated[float, Field(gt=0, le=1)] | None = None
    form: Literal["per_client", "shared"] = "per_client"
    probe_batch_size: BatchSize = 256
    probe_clients: Count | Literal["cohort", "all"] = "cohort"
    mu: NonNegative = 0.01
    beta: Fraction = 0.9
    args: dict[str, JsonValue] = {}

    @property
    def is_aux(self) -> bool:
        return self.name in ("auxmom", "auxmvr")


class TargetSettings(Settings):
    kind: Literal["average", "client", "server"] = "average"
    client: Annotated[int, Field(ge=0)] = 0
    examples: Count = 256


class SystemSettings(Settings):
    """A speed that isn't given is infinite. A spread is the deviation of a logarithm."""

    examples_per_second: Positive | None = None
    download_mbps: Positive | None = None
    upload_mbps: Positive | None = None
    latency_seconds: NonNegative = 0.0
    speed_spread: Spread = 0.5
    link_spread: Spread = 0.5
    dropout: Probability = 0.0
    late_dropout: Probability = 0.0
    deadline_seconds: Positive | None = None

    @property
    def has_clock(self) -> bool:
        rates = self.examples_per_second, self.download_mbps, self.upload_mbps
        return any((*rates, self.latency_seconds, self.deadline_seconds))


class MonitorSettings(Settings):
    name: str | None = None
    host: str = "127.0.0.1"
    metrics_port: Port | None = None
    control_port: Port | None = None
    linger_seconds: NonNegative = 20.0
    tls_certificate: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    tensorboard: bool = False
    report: bool = True

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise ValueError("monitor.tls_certificate and monitor.tls_key go together")
        if self.metrics_port and self.metrics_port == self.control_port:
            raise ValueError("monitor.metrics_port and monitor.control_port must differ")
        return self


class OuterSettings(Settings):
    optimizer: Literal["lookahead", "momentum", "nesterov", "adam", "yogi", "adagrad"] = "lookahead"
    alpha: Positive | None = None
    beta: Fraction = 0.9
    beta2: Fraction = 0.99
    tau: Positive = 1e-3
    schedule: Schedule = Field(default_factory=Schedule)


class EvaluationSettings(Settings):
    every: Count = 1
    train_examples: Count | Literal["all"] = 2048
    metrics: list[Annotated[str, one_of("grad_norm", "drift")]] = []


class CheckpointSettings(Settings):
    every_seconds: NonNegative | None = None
    snapshot_every: Count | None = None


class ExecutionSettings(Settings):
    backend: Literal["ray", "inline"] = "ray"
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    address: str | None = None
    cluster_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus_per_worker: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    engine: Literal["auto", "loop", "batched"] = "auto"
    kernels: Literal["auto", "pytorch", "256-bit", "512-bit"] = "auto"
    precision: Literal["full", "bfloat16"] = "full"
    chunk_size: Count | None = None
    deterministic: bool = True
    state_memory_gb: NonNegative | None = None
    retries: Annotated[int, Field(ge=0)] = 5
    timeout_seconds: Positive | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.address and self.backend == "inline":
            raise ValueError("execution.address names a cluster, but execution.backend is inline")
        return self


class Experiment(Settings):
    """An immutable description of a run. Sections may be given as dictionaries.

    >>> Experiment(rounds=3, local={"lr": 0.1}).override({"cohort.size": 5}).cohort.size
    5
    """

    seed: Seed = 0
    rounds: Count = 40
    dtype: Literal["float32", "float64"] = "float32"
    code: AbsolutePath | None = None
    data: DataSettings = Field(default_factory=DataSettings)
    partition: PartitionSettings = Field(default_factory=PartitionSettings)
    cohort: CohortSettings = Field(default_factory=CohortSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    loss: Annotated[str, one_of(*LOSS_NAMES)] = "cross_entropy"
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    target: TargetSettings = Field(default_factory=TargetSettings)
    helper: HelperSettings = Field(default_factory=HelperSettings)
    local: LocalSettings = Field(default_factory=LocalSettings)
    outer: OuterSettings = Field(default_factory=OuterSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    system: SystemSettings = Field(default_factory=SystemSettings)
    execution: ExecutionSettings = Field(default_factory=ExecutionSettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)

    @classmethod
    def from_file(cls, path: str | Path, overrides: Overrides = ()) -> Self:
        """Reads YAML. Its paths and `module:function` references start from the file's folder."""
        values = read_experiment(path)
        for name in values.keys() & {"sweep", "stability"}:
            raise InputError(f"{path}: it has a {name} section, so run it with `auxfed {name}`")
        return cls.from_dict(apply_overrides(values, overrides))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but raises an `InputError` that names each wrong key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(explain(error, cls)) from None

    def override(self, overrides: Overrides) -> Self:
        """A changed copy, from {"local.lr": 0.1} or from ["local.lr=0.1"]."""
        return self.from_dict(apply_overrides(self.model_dump(mode="json"), overrides))

    @model_validator(mode="after")
    def _agree(self) -> Self:
        size, probed = self.cohort.size, self.algorithm.probe_clients
        clients = self.partition.clients
        for key, number in {"cohort.size": size, "algorithm.probe_clients": probed}.items():
            if isinstance(number, int) and clients and number > clients:
                raise ValueError(f"{key}: {number:,} is more than partition.clients, {clients:,}")
        cohort = clients if size == "all" else size
        if isinstance(probed, int) and cohort and probed < cohort:
            raise ValueError(
                f"algorithm.probe_clients: {probed:,} includes the cohort, which is {cohort:,}"
            )
        if self.execution.precision == "bfloat16" and self.dtype == "float64":
            raise ValueError("execution.precision: bfloat16 needs dtype float32")
        if self.algorithm.name == "fednova" and self.local.optimizer != "sgd":
            raise ValueError("local.optimizer: fednova is defined for sgd only")
        if self.algorithm.args and not is_reference(self.algorithm.name):
            raise ValueError("algorithm.args is for a class of your own, named as module:Class")
        return self
