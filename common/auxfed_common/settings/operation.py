"""The sections that say where a run works, and how it is watched and saved."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from auxfed_common.settings.base import (
    CHOSEN_AT_START,
    AbsolutePath,
    Affects,
    Count,
    NonNegative,
    Positive,
    Settings,
)

MAX_WORKERS = 10_000

Port = Annotated[int, Field(ge=1, le=65535)]


class ExecutionSettings(Settings):
    """The workers, their devices, and the engine that takes the local steps."""

    affects: ClassVar[Affects] = Affects.NOTHING

    backend: Literal["auto", "ray", "inline"] = "auto"
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    address: str | None = None
    cluster_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus_per_worker: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    threads: Annotated[int, Field(ge=1, le=1024), Affects.ROUNDING] = 1
    engine: Annotated[Literal["auto", "loop", "batched"], Affects.ROUNDING, CHOSEN_AT_START] = (
        "auto"
    )
    kernels: Annotated[
        Literal["auto", "pytorch", "256-bit", "512-bit"], Affects.ROUNDING, CHOSEN_AT_START
    ] = "auto"
    precision: Annotated[Literal["full", "bfloat16"], Affects.RESULT] = "full"
    chunk_size: Annotated[Count | None, Affects.ROUNDING, CHOSEN_AT_START] = None
    deterministic: Annotated[bool, Affects.ROUNDING] = True
    hooks: Annotated[Literal["by_client", "by_chunk"], Affects.RESULT] = "by_client"
    state_memory_gb: NonNegative | None = None
    retries: Annotated[int, Field(ge=0)] = 5
    timeout_seconds: Positive | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.address and self.backend == "inline":
            raise ValueError("execution.address names a cluster, but execution.backend is inline")
        return self


class CheckpointSettings(Settings):
    """How often the run is saved."""

    affects: ClassVar[Affects] = Affects.NOTHING

    every_seconds: NonNegative | None = None
    snapshot_every: Count | None = None


class MonitorSettings(Settings):
    """The run's name, its endpoints and its report."""

    affects: ClassVar[Affects] = Affects.NOTHING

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
