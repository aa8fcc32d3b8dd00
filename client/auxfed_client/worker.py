"""A worker: a model, an engine and the data, on one device. It keeps nothing between tasks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.data.augment import build_augment
from auxfed_client.data.examples import Examples
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.trial import use_channels_last
from auxfed_client.feed import Batch, Feed
from auxfed_client.job import Job
from auxfed_client.losses import load_measure, logits
from auxfed_client.network import Network
from auxfed_client.objective import Objective
from auxfed_client.sampling import Plan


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
        read = [job.target.examples, job.helper.examples]
        read += [examples for examples, _ in job.data.held_out().values()]
        distinct = {id(examples): examples for examples in read}
        self._feeds = {k: Feed(e, job.scaling, augment, self.device) for k, e in distinct.items()}
        example, _ = job.data.train.take(torch.zeros(2, dtype=torch.int64))
        module = job.model.build(job.scaling(example)).to(self.device)
        if job.traits.channels_last and self.device.type == "cpu":
            use_channels_last(module)
        self.network = Network(module)
        self.network.load_frozen(job.frozen)
        parts = self.network, load_measure("loss", job.loss), job.local.coupled_decay, job.traits
        self.loop = LoopEngine(*parts)
        self.engine = BatchedEngine(*parts) if job.engine == "batched" else self.loop

    def feed(self, examples: Examples) -> Feed:
        return self._feeds[id(examples)]

    def receive(self, vectors: Vectors) -> Vectors:
        """Private copies on the device. A matrix product's rounding can depend on alignment."""
        return {name: value.to(self.device, copy=True) for name, value in vectors.items()}

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=self.job.model.dtype).to(self.device)

    def batches(
        self, objective: Objective, plan: Plan, x: Tensor, buffers: Vectors
    ) -> Iterator[Batch]:
        """`x` and `buffers` are the model that labels the examples, if they need labels."""
        for batch in self.feed(objective.examples).batches(plan, objective.weights):
            if objective.predicted:
                batch = replace(batch, targets=self._predict(x, buffers, batch.inputs))
            yield batch

    @torch.no_grad()
    def _predict(self, x: Tensor, buffers: Vectors, inputs: Tensor) -> Tensor:
        network, was_training = self.network, self.network.module.training
        with network.buffers_untouched():
            network.load(x)
            network.load_buffers(buffers)
            scores = logits(network.module.eval()(inputs.clone()))
        network.module.train(was_training)
        return scores.argmax(1)
