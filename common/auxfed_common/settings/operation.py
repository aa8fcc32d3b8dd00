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
    """Where the workers run. The weights are the same in each case.

    `auto` begins in this process, and moves to Ray once that will pay. `ray` uses Ray from the
    start. `inline` has one worker in this process and never imports Ray, which suits a debugger.
    """
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """The number of threads in this process, or of Ray's actors. By default there are as many as
    fit and have a chunk of clients to train."""
    address: str | None = None
    """A running Ray cluster, such as `auto`. Without it, a run uses a Ray that the caller has
    started, or else a private one."""
    cluster_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the cores or GPUs that the default number of workers may take."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The workers' device. `auto` takes the GPUs that torch can use, if there are any."""
    gpus_per_worker: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """A worker's share of a GPU. Its chunks and data follow that share of the memory, which isn't
    enforced."""
    threads: Annotated[int, Field(ge=1, le=1024), Affects.ROUNDING] = 1
    """PyTorch's threads in each worker."""
    engine: Annotated[Literal["auto", "loop", "batched"], Affects.ROUNDING, CHOSEN_AT_START] = (
        "auto"
    )
    """How the local steps are taken.

    `loop` trains one client at a time through ordinary autograd, and `batched` trains many at once.
    `auto` takes `batched` if the model allows it. If a worker later finds that it can't batch, as
    when a constant buffer changes, the run says so and goes on with `loop`. A run that asks for
    `batched` by name is refused instead.
    """
    kernels: Annotated[
        Literal["auto", "pytorch", "256-bit", "512-bit"], Affects.ROUNDING, CHOSEN_AT_START
    ] = "auto"
    """PyTorch's CPU kernels, or auxfed's own by the width of their vectors. Kernels that are named
    and can't run are refused."""
    precision: Annotated[Literal["full", "bfloat16"], Affects.RESULT] = "full"
    """With `bfloat16`, the passes run under `torch.autocast`, which needs `dtype: float32`.

    The trained weights, their sums and all state stay in float32. It changes the result, so a
    resumed run keeps it.
    """
    chunk_size: Annotated[Count | None, Affects.ROUNDING, CHOSEN_AT_START] = None
    """The most clients that are advanced together.

    The default follows from the experiment and the device, and seldom needs changing. With 1, and a
    worker for each client, every client has an actor of its own.
    """
    deterministic: Annotated[bool, Affects.ROUNDING] = True
    """Whether GPU kernels must be deterministic. It overrules torch's own switches.

    Turning it off also allows TF32, except in a private run, whose clip needs float32's rounding.
    """
    hooks: Annotated[Literal["by_client", "by_chunk"], Affects.RESULT] = "by_client"
    """How many clients a hook of yours sees if it draws random numbers or is private.

    Under `by_client` it sees one at a time. Under `by_chunk` it sees a whole chunk, which is
    quicker. Its draws then depend on the engine and the chunks, and under client-level privacy it
    is up to the hook to keep the clients' rows apart.
    """
    state_memory_gb: NonNegative | None = None
    """Clients' states beyond this size spill to disk. The default is a quarter of the memory."""
    retries: Annotated[int, Field(ge=0)] = 5
    """How often one task may be run again after its worker has died or hung."""
    timeout_seconds: Positive | None = None
    """The time after which a silent worker counts as hung. Setting it starts the run on Ray.

    By default it is 20 times what the slowest such task so far would take and at least a minute, or
    an hour for the first task. In a sweep it is the time for one round. It doubles with each retry.
    """

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.address and self.backend == "inline":
            raise ValueError("execution.address names a cluster, but execution.backend is inline")
        return self


class CheckpointSettings(Settings):
    """How often the run is saved."""

    affects: ClassVar[Affects] = Affects.NOTHING

    every_seconds: NonNegative | None = None
    """The time between checkpoints, where 0 means every round. By default it is 30 s, or 40 times
    what the last checkpoint took if that is longer."""
    snapshot_every: Count | None = None
    """The rounds between the copies of the weights that are kept in `snapshots/`."""


class MonitorSettings(Settings):
    """The run's name, its endpoints and its report."""

    affects: ClassVar[Affects] = Affects.NOTHING

    name: str | None = None
    """The `run` label, by default the folder's name. If it is set, reports show it in place of the
    algorithm's name."""
    host: str = "127.0.0.1"
    """The address that both endpoints listen on. On any but loopback, gRPC needs a token."""
    metrics_port: Port | None = None
    """The port on which Prometheus can scrape the run."""
    control_port: Port | None = None
    """The gRPC port for `auxfed watch`, `auxfed pull` and `auxfed stop`."""
    linger_seconds: NonNegative = 20.0
    """How long the metrics stay up after the last round. Set it above your scrape interval."""
    tls_certificate: AbsolutePath | None = None
    """A PEM certificate, with which gRPC uses TLS."""
    tls_key: AbsolutePath | None = None
    """The PEM file with that certificate's key."""
    tensorboard: bool = False
    """Whether to write TensorBoard's events in the run folder. It needs the extra `tensorboard`."""
    report: bool = True
    """Whether to write `report.html` when the run ends."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise ValueError("monitor.tls_certificate and monitor.tls_key go together")
        if self.metrics_port and self.metrics_port == self.control_port:
            raise ValueError("monitor.metrics_port and monitor.control_port must differ")
        return self
