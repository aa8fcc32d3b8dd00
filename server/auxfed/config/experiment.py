"""Every key of an experiment, with its default."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from auxfed.config.messages import validated
from auxfed.config.reading import apply_overrides
from auxfed.config.stored import read_settings
from auxfed_common.errors import InputError
from auxfed_common.settings.algorithm import AlgorithmSettings
from auxfed_common.settings.base import (
    AbsolutePath,
    Affects,
    Count,
    Seed,
    Settings,
    is_reference,
    one_of,
)
from auxfed_common.settings.operation import CheckpointSettings, ExecutionSettings, MonitorSettings
from auxfed_common.settings.pipeline import (
    AggregationSettings,
    AttackSettings,
    CompressionSettings,
    PrivacySettings,
)
from auxfed_common.settings.problem import (
    DataSettings,
    HelperSettings,
    LoraSettings,
    ModelSettings,
    PartitionSettings,
    TargetSettings,
)
from auxfed_common.settings.scenario import Phase, from_first_round
from auxfed_common.settings.topology import TopologySettings
from auxfed_common.settings.training import (
    AsynchronySettings,
    CohortSettings,
    EvaluationSettings,
    LocalSettings,
    OuterSettings,
    SyncSettings,
    SystemSettings,
)

LOSS_NAMES = ("cross_entropy", "binary_cross_entropy", "mse", "model")

Overrides = Mapping[str, Any] | Iterable[str]


class Experiment(Settings):
    """An immutable description of a run. Sections may be given as dictionaries.

    >>> Experiment(rounds=3, local={"lr": 0.1}).override({"cohort.size": 5}).cohort.size
    5

    Every key has a default, which `Experiment().model_dump()` shows.

    Attributes:
        seed: Decides the first weights, the cohorts, the batches, augmentation and dropout.
        rounds: How many rounds to run.
        dtype: The type to which the data and the model are cast.
        code: The folder that `module:function` references are imported from, by default the file's.
        data: Where the examples come from, how they are read, and how many are held out.
        partition: How the training examples are divided among the clients.
        cohort: How many clients take part in a round, and how their updates are weighted.
        asynchrony: Rounds that take the first updates to arrive, while other clients work on.
        topology: Who talks to whom: a star, a graph of peers, or a hierarchy of edge servers.
        model: The model, the weights that it starts from, and which are personal or saved.
        lora: How a PEFT model's LoRA adapters are trained and combined.
        loss: A built-in loss, the one that the model returns, or your own as `module:name`.
        algorithm: The algorithm's name, and its settings.
        target: Whose loss is the target f.
        helper: How a client's helper loss h_i is made from its examples.
        local: The clients' local steps: how many, on what batches, with which optimizer.
        outer: The coordinator's step, which applies a round's Δ to the global model.
        sync: Streaming DiLoCo, which synchronises the model a fragment at a time.
        privacy: Differential privacy, for clients or for examples.
        compression: How the updates, the probes and the weights are compressed.
        aggregation: A robust rule in place of the mean, or secure aggregation.
        attack: Which clients are dishonest, and how.
        evaluation: When the weights are measured, by what, and which of them are the best.
        checkpoint: How often the run is saved.
        system: The clients' simulated speeds, links and absences.
        execution: The workers, their devices, and the engine that takes the local steps.
        monitor: The run's name, its Prometheus and gRPC endpoints, and its report.
    """

    seed: Annotated[Seed, Affects.DRAWS] = 0
    rounds: Annotated[Count, Affects.LENGTH] = 40
    dtype: Literal["float32", "float64"] = "float32"
    code: Annotated[AbsolutePath | None, Affects.NOTHING] = None
    data: DataSettings = Field(default_factory=DataSettings)
    partition: PartitionSettings = Field(default_factory=PartitionSettings)
    cohort: CohortSettings = Field(default_factory=CohortSettings)
    asynchrony: AsynchronySettings = Field(default_factory=AsynchronySettings)
    topology: TopologySettings = Field(default_factory=TopologySettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    loss: Annotated[str, one_of(*LOSS_NAMES)] = "cross_entropy"
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    target: TargetSettings = Field(default_factory=TargetSettings)
    helper: HelperSettings = Field(default_factory=HelperSettings)
    local: LocalSettings = Field(default_factory=LocalSettings)
    outer: OuterSettings = Field(default_factory=OuterSettings)
    sync: SyncSettings = Field(default_factory=SyncSettings)
    privacy: PrivacySettings = Field(default_factory=PrivacySettings)
    compression: CompressionSettings = Field(default_factory=CompressionSettings)
    aggregation: AggregationSettings = Field(default_factory=AggregationSettings)
    attack: AttackSettings = Field(default_factory=AttackSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    system: SystemSettings = Field(default_factory=SystemSettings)
    execution: ExecutionSettings = Field(default_factory=ExecutionSettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)

    @classmethod
    def from_file(cls, path: str | Path, overrides: Overrides = ()) -> Self:
        """Reads YAML. Its paths and `module:function` references start from the file's folder."""
        values = read_settings(path)
        for name in values.keys() & {"sweep", "stability"}:
            raise InputError(f"{path}: it has a {name} section, so run it with `auxfed {name}`")
        return cls.from_dict(apply_overrides(values, overrides))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Builds an experiment, or raises an `InputError` that names each wrong key."""
        return validated(cls, values)

    def override(self, overrides: Overrides) -> Self:
        """Returns a changed copy, from {"local.lr": 0.1} or from ["local.lr=0.1"]."""
        return self.from_dict(apply_overrides(self._values(), overrides))

    @property
    def phases(self) -> list[Phase]:
        """The phases that cover the run from its first round, each with its whole shift."""
        return from_first_round(self.data.phases, self.partition.shift)

    def _values(self) -> dict[str, Any]:
        """Returns the keys that were given. A copy leaves the others to their defaults too."""
        return self.model_dump(mode="json", exclude_unset=True)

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
        if self.system.budget_seconds and not (self.system.has_clock or self.topology.may_be_timed):
            raise ValueError("system.budget_seconds needs a clock: give the clients speeds")
        if self.execution.precision == "bfloat16" and self.dtype == "float64":
            raise ValueError("execution.precision: bfloat16 needs dtype float32")
        if self.algorithm.args and not is_reference(self.algorithm.name):
            raise ValueError("algorithm.args is for a class of your own, named as module:Class")
        return self
