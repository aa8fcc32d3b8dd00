"""One job's agreement with plain PyTorch, and its time beside it. The images are random."""

import copy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from auxfed.config.experiment import Experiment
from auxfed.preparation.data import Objects
from auxfed.runs import launch
from auxfed.runs.driver import Options
from auxfed.runs.result import Result
from auxfed.storage.folder import RunFolder
from auxfed.studies.check.bare import bare_round
from auxfed.studies.check.jobs import LR, MODELS, Job
from auxfed_client.numerics import numerics

_COMPARED_ROUNDS = 2


class Timing(NamedTuple):
    """The seconds of a round."""

    bare: float
    ours: float
    batched_share: float


def error(job: Job, device: str, execution: dict[str, str]) -> float:
    """Returns the distance from plain PyTorch's weights, as a share of how far those moved.

    It is taken in float64, on whole batches and without dropout, so that rounding alone can differ.
    """
    job = job._replace(per_round=3, steps=2, batch=4)
    model, clients = _without_dropout(_model(job).double()), _clients(job, job.batch)
    settings = {"dtype": "float64", "execution.chunk_size": job.per_round} | execution
    found = _run(job, model, clients, _COMPARED_ROUNDS, device, settings, None).model
    first = _floats(model)
    with numerics(device, threads=1, deterministic=True):
        model.to(device)
        cohort = [[(x.double().to(device), y.to(device))] * job.steps for x, y in clients]
        for _ in range(_COMPARED_ROUNDS):
            bare_round(model, job, cohort)
    expected = _floats(model)
    return float((_floats(found) - expected).norm() / (expected - first).norm())


def timing(job: Job, device: str, rounds: int) -> Timing:
    """Returns the median over the rounds after the first, on one worker with one thread."""
    model, clients, bare = _model(job), _clients(job, job.steps * job.batch), []
    with tempfile.TemporaryDirectory() as out:
        history = _run(
            job, model, clients, rounds, device, {}, folder := RunFolder(Path(out))
        ).history
        share = folder.metadata()["batched_share"]
    with numerics(device, threads=1, deterministic=True):
        first = next(model.to(device).parameters())
        batches = (
            (x.to(device).split(job.batch), y.to(device).split(job.batch)) for x, y in clients
        )
        cohort = [[*zip(*own, strict=True)] for own in batches]
        for _ in range(rounds):
            started = time.perf_counter()
            bare_round(model, job, cohort)
            first.sum().item()  # waits for the device
            bare.append(time.perf_counter() - started)
    ours = [record["seconds"] for record in history]
    return Timing(statistics.median(bare[1:]), statistics.median(ours[1:]), share)


def _run(
    job: Job,
    model: nn.Module,
    clients: list[tuple[Tensor, Tensor]],
    rounds: int,
    device: str,
    settings: dict[str, Any],
    folder: RunFolder | None,
) -> Result:
    common = {
        "rounds": rounds,
        "data": {"normalize": False, "test_fraction": 0},
        "algorithm.name": "fedavg",
        "local": {"steps": job.steps, "batch_size": job.batch, "lr": LR} | job.local,
        "evaluation": {"every": rounds, "train_examples": job.batch},
        "execution": {"backend": "inline", "device": device},
    }
    objects = Objects(copy.deepcopy(model), [TensorDataset(*own) for own in clients])
    options = Options(objects, progress=False, report=False)
    return launch.start(Experiment().override(common).override(settings), folder, options)


def _model(job: Job) -> nn.Module:
    torch.manual_seed(0)
    return MODELS[job.model]()


def _without_dropout(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
        elif isinstance(layer, nn.MultiheadAttention):
            layer.dropout = 0
    return model


def _clients(job: Job, examples: int) -> list[tuple[Tensor, Tensor]]:
    """Every class occurs, so that the labels keep their numbers."""
    count, rng = job.per_round * examples, torch.Generator().manual_seed(0)
    images, labels = torch.rand(count, 1, 28, 28, generator=rng), torch.arange(count) % 10
    return [*zip(images.split(examples), labels.split(examples), strict=True)]


def _floats(model: nn.Module) -> Tensor:
    values = model.state_dict().values()
    return torch.cat([value.cpu().flatten() for value in values if value.is_floating_point()])
