"""What run.json says about a run, and whether a resumed run is still the same one."""

import logging
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from auxfed.preparation.data import Objects
from auxfed.preparation.setup import Setup
from auxfed_client.data.examples import digest, digest_each
from auxfed_client.model.frozen import NARROW
from auxfed_common import usercode
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")


def describe(setup: Setup, objects: Objects, code: Path, device: str) -> dict[str, Any]:
    job, scaling = setup.job, setup.job.scaling
    splits = job.data.splits()
    shapes = [
        (name, list(p.shape), p.requires_grad)
        for name, p in setup.network.module.named_parameters()
    ]
    included = setup.population.ids
    if setup.experiment.target.kind == "client":
        included = np.append(included, setup.target_clients.ids)
    modules = usercode.imported_from(code)
    modules.pop("__main__", None)  # a script that calls simulate may be edited to call resume
    return {
        "status": "running",
        "round": 0,
        "engine": job.engine,
        "engine_reason": job.traits.obstacle,
        "kernels": setup.experiment.execution.kernels,
        "kernels_reason": job.traits.kernel_obstacle,
        "device": device,
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "versions": {"python": platform.python_version(), **_versions()},
        "objects": objects.given(),
        "examples": {name: len(examples) for name, examples in splits.items()},
        "trainable_weights": job.size,
        "classes": job.data.classes,
        "excluded_clients": np.delete(np.arange(len(job.partition)), included).tolist(),
        "input_mean": None if scaling.mean is None else scaling.mean.flatten().tolist(),
        "input_std": None if scaling.std is None else scaling.std.flatten().tolist(),
        "fingerprints": {
            "data": digest(
                *(examples.fingerprint() for examples in splits.values()),
                *(job.partition.starts, job.partition.order),
            ),
            "model": digest(shapes),
            "frozen": digest_each(_widened(t, job.model.dtype) for t in job.frozen.values()),
            "loss": _loss_mark(job.loss.given),
            "code": {name: digest(path.read_bytes()) for name, path in sorted(modules.items())},
        },
    }


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.dtype in NARROW else tensor


def _loss_mark(loss: Any) -> str | None:
    """A loss object's class and settings. A function's code is in its module's fingerprint."""
    if not isinstance(loss, torch.nn.Module):
        return None
    settings = {k: v for k, v in vars(loss).items() if isinstance(v, int | float | str | None)}
    settings.pop("training")
    return digest(type(loss).__name__, settings, *(t.cpu() for t in loss.state_dict().values()))


def _versions() -> dict[str, str]:
    found = {}
    for package in ("auxfed", "torch", "torchvision", "numpy", "ray"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def edited(metadata: dict[str, Any], code: Path) -> list[Path]:
    """The files of the run's modules that are no longer as it found them."""
    found = []
    for name, mark in metadata["fingerprints"]["code"].items():
        stem = code.joinpath(*name.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        found += [file] if file.is_file() and digest(file.read_bytes()) != mark else []
    return found


def check_same_run(before: dict[str, Any], now: dict[str, Any], allow_changes: bool) -> None:
    """Refuses other data or another model, and other code or rounding unless that is allowed."""
    was, is_now = before["fingerprints"], now["fingerprints"]
    if was["data"] != is_now["data"]:
        raise InputError("The data has changed since this run began, so it can't be resumed")
    if was["model"] != is_now["model"]:
        raise InputError("The model's parameters aren't those that this run began with")
    changed = [
        f"module {n}" for n, mark in was["code"].items() if is_now["code"].get(n, mark) != mark
    ]
    changed += ["the frozen weights"] * (was["frozen"] != is_now["frozen"])
    changed += ["the loss"] * (was.get("loss") != is_now["loss"])
    changed += ["execution.device"] * (before["device"] != now["device"])
    if changed and not allow_changes:
        raise InputError(
            f"Changed since this run began: {', '.join(changed)}. That may change the weights; "
            "to go on regardless, pass --allow-changes"
        )
    for key in ("versions", "processor"):
        if before[key] != now[key]:
            log.warning("Sums may round differently: the run had %s, not %s", before[key], now[key])
