"""What run.json says about a run, and whether a resumed run is still the same one."""

import logging
import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import torch
from torch import nn

from aux_opt import Vectors
from auxfed.config.experiment import Experiment
from auxfed.config.resuming import settings_affecting
from auxfed.preparation import fingerprint
from auxfed.preparation.data import Objects
from auxfed.preparation.scenario import function_shifted
from auxfed.preparation.setup import Setup
from auxfed.runs import code
from auxfed.storage.layout import StoredLayout
from auxfed_client.data.examples import Data, digest, digest_each
from auxfed_client.data.partition import Partition
from auxfed_client.engines.passes import Passes
from auxfed_client.model.built_in import BuiltIn
from auxfed_client.model.frozen import NARROW
from auxfed_client.model.metrics import load_metrics
from auxfed_client.trees import leaves
from auxfed_common.definitions import edited, first_edit
from auxfed_common.errors import InputError
from auxfed_common.settings.base import Affects

ANOTHER_MODEL = "The model's parameters aren't those that this run began with"
log = logging.getLogger("auxfed")

_ALLOWABLE = {
    "frozen": "the frozen weights",
    "layers": "the model's layers",
    "loss": "the loss",
    "algorithm": "the algorithm's attributes",
    "shifted": "what partition.shift.function returns",
}
_LASTING = ("data_", "checkpoint_seconds", "passes", "batched_share")
"""The beginnings of the keys that a resumed run keeps from its run.json."""


def describe(
    setup: Setup, objects: Objects, device: str, of_code: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the run.json of a run that is starting. `of_code` overrides fingerprints of code."""
    experiment, roles = setup.experiment, setup.roles
    problem, plan, trial = setup.problem, setup.plan, setup.trial
    scaling, splits, included = problem.scaling, problem.data.splits(), roles.population.ids
    if roles.target == "client":
        included = np.append(included, roles.target_clients.ids)
    own_model, built_in = trial.has_own_models, problem.model.factory
    layout = StoredLayout.of(
        setup.network, problem.personal.buffers, own_model, problem.model.widens
    )
    return {
        "status": "running",
        "round": 0,
        "best_round": None,
        "engine": plan.engine,
        "engine_reason": plan.info.obstacle,
        "passes": 0,
        "batched_share": None,
        "kernels": experiment.execution.kernels,
        "kernels_reason": plan.info.kernel_obstacle,
        "device": device,
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "versions": {"python": platform.python_version(), **_versions()},
        "checkpoint_seconds": 0.0,
        "objects": objects.given(),
        "examples": {name: len(examples) for name, examples in splits.items()},
        "trainable_weights": problem.layout.size,
        "personal_weights": problem.personal.weights,
        "higher_is_better": {
            n: m.higher_is_better for n, m in load_metrics(problem.metrics).items()
        },
        "goal": setup.goal and asdict(setup.goal),
        "privacy_seeds": asdict(trial.privacy_seeds),
        "classes": problem.data.classes,
        "excluded_clients": np.delete(np.arange(len(problem.partition)), included).tolist(),
        "input_mean": None if scaling.mean is None else scaling.mean.flatten().tolist(),
        "input_std": None if scaling.std is None else scaling.std.flatten().tolist(),
        "scaling": {
            "shape": None if scaling.mean is None else [*scaling.mean.shape],
            "keep_integers": scaling.keep_integers,
            "keep_bytes": scaling.keep_bytes,
        },
        "built_in": {"shape": built_in.shape, "outputs": built_in.outputs}
        if isinstance(built_in, BuiltIn)
        else None,
        "layout": asdict(layout),
        "fingerprints": fingerprints(setup, objects) | dict(of_code),
        "settings": settings_affecting(
            experiment, *(set(Affects) - {Affects.LOCATION, Affects.NOTHING})
        ),
    }


def of_engine(
    about: Mapping[str, Any], earlier: Mapping[str, Any] | None, passes: Passes
) -> dict[str, Any]:
    """Returns the keys of run.json that say what the workers did, after these further passes."""
    if not passes.count:
        return {key: (earlier or about)[key] for key in ("engine", "engine_reason")}
    count = about["passes"] + passes.count
    batched = about["passes"] * (about["batched_share"] or 0) + passes.batched
    fallen = {"engine": "loop", "engine_reason": passes.fallback} if passes.fallback else {}
    return {"passes": count, "batched_share": round(batched / count, 4)} | fallen


def fingerprints(setup: Setup, objects: Objects) -> dict[str, Any]:
    """Returns a fingerprint of each thing besides the settings that decides a run's result."""
    experiment, problem, model = setup.experiment, setup.problem, setup.network.module
    weights = experiment.model.weights
    return {
        "data": of_data(experiment, setup.source.data, setup.source.partition),
        "as_read": setup.as_read,
        "shifted": fingerprint.of_samples(function_shifted(experiment, problem)),
        "model": of_shapes(model),
        "layers": fingerprint.of_layers(model),
        "weights": weights and fingerprint.of_file(weights),
        "tokenizer": problem.data.packed and problem.data.packed.fingerprint,
        **fingerprint.of_tables(experiment),
        "start": digest_each(p for p in model.parameters() if p.requires_grad),
        "made_by_start": digest_each(
            leaf for leaf in leaves(vars(setup.trial.algorithm)) if isinstance(leaf, torch.Tensor)
        ),
        "frozen": of_frozen(problem.frozen, problem.model.dtype),
        "loss": fingerprint.of_loss(problem.loss.given),
        "algorithm": objects.algorithm and fingerprint.of_object(objects.algorithm),
        **code.fingerprints(setup, objects),
    }


def of_data(experiment: Experiment, data: Data, partition: Partition) -> str:
    tested = data.own_held_out().values() if experiment.evaluation.by_client else ()
    return digest(
        *(examples.fingerprint() for examples in data.splits().values()),
        *(partition.starts, partition.order),
        *(owners for _, owners in tested),
    )


def of_shapes(model: nn.Module) -> str:
    return digest([(name, list(p.shape), p.requires_grad) for name, p in model.named_parameters()])


def of_frozen(frozen: Vectors, dtype: torch.dtype) -> str:
    return digest_each(t.to(dtype) if t.dtype in NARROW else t for t in frozen.values())


def differs(was: Mapping[str, Any], now: Mapping[str, Any], key: str) -> bool:
    """Returns whether a fingerprint is known to have changed."""
    return was[key] not in (now[key], "unknown")


def _versions() -> dict[str, str]:
    found = {}
    for package in ("auxfed", "torch", "torchvision", "numpy", "ray"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def check_objects(before: dict[str, Any], objects: Objects, function: str) -> None:
    """Refuses other objects than those that a run.json lists."""
    if before["objects"] != objects.given():
        raise InputError(
            f"This run was given these objects: {', '.join(before['objects']) or 'none'}. "
            f"Pass the same ones to auxfed.{function}"
        )


def continued(before: dict[str, Any], now: dict[str, Any], allow_changes: bool) -> dict[str, Any]:
    """Returns a resumed run's run.json, from the stored one and the one that it would start with.

    It refuses other data or another model, and other code or rounding unless that is allowed.
    """
    was, is_now = before["fingerprints"], now["fingerprints"]
    inputs = {"data": "The data", "trace": "system.trace", "topology": "topology.path"}
    for key, what in inputs.items():
        if differs(was, is_now, key):
            raise InputError(f"{what} has changed since this run began, so it can't be resumed")
    if differs(was, is_now, "model"):
        raise InputError(ANOTHER_MODEL)
    if differs(was, is_now, "start") and differs(was, is_now, "made_by_start"):
        raise InputError(
            "The algorithm's start makes tensors from the first weights, which aren't those that "
            "this run began with. Build the model with the same seed, or give it as a function"
        )
    changed = [f"module {name}" for name in edited(was["code"], is_now["code"])]
    if not changed and (edit := first_edit(was, is_now, values=False)):
        changed.append(edit)
    changed += [what for key, what in _ALLOWABLE.items() if differs(was, is_now, key)]
    check_allowed(changed, before, now, allow_changes)
    for key in ("versions", "processor"):
        if before[key] != now[key]:
            log.warning("Sums may round differently: the run had %s, not %s", before[key], now[key])
    kept = {key: was[key] for key in ("weights", "start", "made_by_start")}
    kept["code"] = was["code"] | is_now["code"]
    lasting = {key: value for key, value in before.items() if key.startswith(_LASTING)}
    return now | lasting | {"fingerprints": is_now | kept}


def check_allowed(
    edits: list[str], before: dict[str, Any], now: dict[str, Any], allow_changes: bool
) -> None:
    """Refuses to resume after these edits or on another device, or warns if that is allowed."""
    changed = edits + (["execution.device"] if before["device"] != now["device"] else [])
    if changed and not allow_changes:
        raise InputError(
            f"Changed since this run began: {', '.join(changed)}. That may change the weights; "
            "to go on regardless, pass `allow_changes=True`"
        )
    if changed:
        message = "The run went on after round %s with changes to: %s."
        log.warning(message, before["round"], ", ".join(changed))
