"""What run.json says about a run, and whether a resumed run is still the same one."""

import hashlib
import logging
import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from auxfed.config.experiment import Experiment
from auxfed.config.resuming import settings_affecting
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import Setup
from auxfed.runs import fingerprint
from auxfed_client.data.examples import digest, digest_each
from auxfed_client.model.frozen import NARROW
from auxfed_client.model.metrics import load_metrics
from auxfed_client.workers.job import Job
from auxfed_common import usercode
from auxfed_common.errors import InputError
from auxfed_common.settings.base import Affects, is_reference

log = logging.getLogger("auxfed")


def describe(
    setup: Setup, objects: Objects, device: str, code: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the run.json of a run that is starting. `code` overrides fingerprints of code."""
    experiment, job, roles = setup.experiment, setup.job, setup.roles
    found = fingerprints(experiment, job, setup.network.module, objects)
    scaling, splits, included = job.scaling, job.data.splits(), roles.population.ids
    if roles.target == "client":
        included = np.append(included, roles.target_clients.ids)
    return {
        "status": "running",
        "round": 0,
        "engine": job.engine,
        "engine_reason": job.traits.obstacle,
        "kernels": experiment.execution.kernels,
        "kernels_reason": job.traits.kernel_obstacle,
        "device": device,
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "versions": {"python": platform.python_version(), **_versions()},
        "objects": objects.given(),
        "examples": {name: len(examples) for name, examples in splits.items()},
        "trainable_weights": job.layout.size,
        "personal_weights": job.personal.weights,
        "higher_is_better": {n: m.higher_is_better for n, m in load_metrics(job.metrics).items()},
        "goal": setup.goal and asdict(setup.goal),
        "classes": job.data.classes,
        "excluded_clients": np.delete(np.arange(len(job.partition)), included).tolist(),
        "input_mean": None if scaling.mean is None else scaling.mean.flatten().tolist(),
        "input_std": None if scaling.std is None else scaling.std.flatten().tolist(),
        "implied_settings": [],
        "fingerprints": found | {"code": {**found["code"], **code}},
        "settings": settings_affecting(
            experiment, *(set(Affects) - {Affects.LOCATION, Affects.NOTHING})
        ),
    }


def fingerprints(
    experiment: Experiment, job: Job, model: nn.Module, objects: Objects
) -> dict[str, Any]:
    """Returns a fingerprint of each thing besides the settings that decides a run's result."""
    splits, weights = job.data.splits().values(), experiment.model.weights
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in model.named_parameters()]
    tested = job.data.own_held_out().values() if experiment.evaluation.by_client else ()
    return {
        "data": digest(
            *(examples.fingerprint() for examples in splits),
            *(job.partition.starts, job.partition.order),
            *(owners for _, owners in tested),
        ),
        "model": digest(shapes),
        "layers": fingerprint.of_layers(model),
        "weights": weights and _file_fingerprint(weights),
        "trace": (trace := experiment.system.trace) and _file_fingerprint(trace),
        "start": digest_each(p for p in model.parameters() if p.requires_grad),
        "frozen": digest_each(_widened(t, job.model.dtype) for t in job.frozen.values()),
        "loss": fingerprint.of_loss(job.loss.given),
        "algorithm": objects.algorithm and fingerprint.of_object(objects.algorithm),
        "code": code_fingerprints(experiment, job, model, objects),
    }


def code_fingerprints(
    experiment: Experiment, job: Job, model: nn.Module, objects: Objects
) -> dict[str, str]:
    """Returns a fingerprint of each piece of the user's code, by name."""
    collate = objects.collate_function(experiment)
    used = [*model.modules(), job.loss.load(), job.algorithm, collate, objects.model, objects.train]
    used += job.pipeline.parts()
    for key, given in {"model.name": objects.model, "data.source": objects.train}.items():
        if given is None and is_reference(name := attrgetter(key)(experiment)):
            used.append(usercode.Reference(key, name).load())
    return {name: digest(text) for name, text in sorted(usercode.sources(used).items())}


def _file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.dtype in NARROW else tensor


def _versions() -> dict[str, str]:
    found = {}
    for package in ("auxfed", "torch", "torchvision", "numpy", "ray"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def edited_modules(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Returns the names in two fingerprints of code whose source differs."""
    return [
        name for name, fingerprint in before.items() if now.get(name, fingerprint) != fingerprint
    ]


def check_objects(before: dict[str, Any], objects: Objects, function: str) -> None:
    """Refuses other objects than those that a run.json lists."""
    if before["objects"] != objects.given():
        raise InputError(
            f"This run was given these objects: {', '.join(before['objects']) or 'none'}. "
            f"Pass the same ones to auxfed.{function}"
        )


def check_inputs(was: dict[str, Any], now: dict[str, Any], done: str) -> None:
    """Refuses fingerprints of other data, or of another model."""
    if was["data"] != now["data"]:
        raise InputError(f"The data has changed since this run began, so it can't be {done}")
    if was["model"] != now["model"]:
        raise InputError("The model's parameters aren't those that this run began with")


def continued(before: dict[str, Any], now: dict[str, Any], allow_changes: bool) -> dict[str, Any]:
    """Returns a resumed run's run.json, from the stored one and the one that it would start with.

    It refuses other data or another model, and other code or rounding unless that is allowed.
    """
    was, is_now = before["fingerprints"], now["fingerprints"]
    check_inputs(was, is_now, "resumed")
    if was.get("trace") != is_now["trace"]:
        raise InputError("system.trace has changed since this run began, so it can't be resumed")
    others = {
        "the frozen weights": was["frozen"] != is_now["frozen"],
        "the model's layers": was["layers"] not in (is_now["layers"], "unknown"),
        "the loss": was.get("loss") != is_now["loss"],
        "the algorithm's attributes": was.get("algorithm") != is_now["algorithm"],
        "execution.device": before["device"] != now["device"],
    }
    changed = [f"module {name}" for name in edited_modules(was["code"], is_now["code"])]
    changed += [what for what, differs in others.items() if differs]
    if changed and not allow_changes:
        raise InputError(
            f"Changed since this run began: {', '.join(changed)}. That may change the weights; "
            "to go on regardless, pass `allow_changes=True`"
        )
    for key in ("versions", "processor"):
        if before[key] != now[key]:
            log.warning("Sums may round differently: the run had %s, not %s", before[key], now[key])
    kept = {key: was.get(key) for key in ("weights", "start") if key in was}
    kept["code"] = was["code"] | is_now["code"]
    lasting = {k: v for k, v in before.items() if k.startswith("data_") or k == "implied_settings"}
    return now | lasting | {"fingerprints": is_now | kept}
