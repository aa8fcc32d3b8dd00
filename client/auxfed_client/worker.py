"""A worker: a model, an engine and the data, on one device. It keeps nothing between tasks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.data.augment import build_augment
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.trial import use_channels_last
from auxfed_client.feed import Feed
from auxfed_client.job import Job
from auxfed_client.losses import load_measure
from auxfed_client.network import Network
from auxfed_client.randomness import Purpose, derive
from auxfed_client.sampling import Plan, Sampler


@contextmanager
def numerics(device: str, threads: int, deterministic: bool) -> Iterator[None]:
    """Pins the process-wide settings that decide how sums round, and puts them back."""
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with _gpu_numerics(deterministic) if device == "cuda" else torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads_before)


@contextmanager
def _gpu_numerics(deterministic: bool) -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs it to repeat
    before = torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()
    fast = not deterministic
    torch.use_deterministic_algorithms(deterministic)
    torch.set_float32_matmul_precision("high" if fast else "highest")
    try:
        with torch.backends.cudnn.flags(
            enabled=True, benchmark=fast, deterministic=deterministic, allow_tf32=fast
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        torch.set_float32_matmul_precision(before[1])


class Worker:
    def __init__(self, job: Job, device: str) -> None:
        self.job, self.device = job, torch.device(device)
        augment = build_augment(job.reading.augment)
        self.feeds = {
            name: Feed(examples, job.scaling, augment, self.device)
            for name, examples in job.data.splits().items()
        }
        example, _ = job.data.train.take(torch.zeros(2, dtype=torch.int64))
        module = job.model.build(job.scaling(example)).to(self.device)
        if job.traits.channels_last and self.device.type == "cpu":
            use_channels_last(module)
        self.network = Network(module)
        self.network.load_frozen(job.frozen)
        parts = self.network, load_measure("loss", job.loss), job.local.coupled_decay, job.traits
        self.loop = LoopEngine(*parts)
        self.engine = BatchedEngine(*parts) if job.engine == "batched" else self.loop

    def receive(self, vectors: Vectors) -> Vectors:
        """Private copies on the device. A matrix product's rounding can depend on alignment."""
        return {name: value.to(self.device, copy=True) for name, value in vectors.items()}

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=self.job.model.dtype).to(self.device)

    def plan(self, sampler: Sampler, purpose: Purpose, round: int, clients: Sequence[int]) -> Plan:
        """These clients' batches, which depend on nothing but the arguments and the seed."""
        partition = self.job.partition
        seeds = [derive(self.job.seed, purpose, round, client) for client in clients]
        batches = []
        for client, seed in zip(clients, seeds, strict=True):
            start, stop = partition.starts[client : client + 2].tolist()
            places, sizes = sampler.draw(stop - start, seed)
            batches.append((partition.at(start + places), sizes))
        return Plan.of(batches, seeds)
