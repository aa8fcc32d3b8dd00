"""From a diagnosis to settings, by the theory and the constants of experiments/calibrate.py."""

from typing import Any, NamedTuple

from auxfed.config.experiment import Experiment
from auxfed.studies.diagnosis import Diagnosis
from auxfed_common.errors import InputError

MOST_STEPS = 32
_LEAST_A = 0.1
# What the constants were calibrated with.
_PLAIN = {
    "local.epochs": None,
    "local.optimizer": "sgd",
    "local.momentum": 0,
    "local.nesterov": False,
    "outer.optimizer": "lookahead",
    "outer.alpha": 1,
}


class Constants(NamedTuple):
    step: float
    """η·L."""
    reach: float
    """η·K·δ: how far the local weights may go on the helper's curvature."""
    a: float
    """At that reach. A shorter reach lets the momentum average over more rounds."""


CALIBRATED = {"per_client": Constants(0.5, 2, 1), "shared": Constants(0.125, 8, 0.5)}


def suggest(
    experiment: Experiment, found: Diagnosis, constants: Constants | None = None
) -> dict[str, Any]:
    """Returns overrides for the experiment."""
    if not 0 < found.smoothness < float("inf"):
        raise InputError(
            f"model: its loss has a curvature of {found.smoothness}, which fits no step"
        )
    form = experiment.algorithm.form
    step, reach, a = constants or CALIBRATED[form if form in CALIBRATED else "per_client"]
    lr = float(f"{step / found.smoothness:.2g}")
    per_step = lr * found.dissimilarity
    steps = MOST_STEPS if per_step * MOST_STEPS <= reach else max(1, round(reach / per_step))
    a = round(min(1, max(_LEAST_A, a * steps * per_step / reach)), 2)
    current = {
        key: getattr(getattr(experiment, key.split(".")[0]), key.split(".")[1]) for key in _PLAIN
    }
    plain = {key: value for key, value in _PLAIN.items() if current[key] not in (value, None)}
    name = {} if experiment.algorithm.is_aux else {"algorithm.name": "auxmom"}
    name |= {} if form in CALIBRATED else {"algorithm.form": "per_client"}
    cleared: dict[str, Any] = {"algorithm.args": {}} if experiment.algorithm.args else {}
    return name | cleared | {"local.lr": lr, "local.steps": steps, "algorithm.a": a} | plain


def explain(experiment: Experiment, found: Diagnosis) -> str:
    overrides = suggest(experiment, found).items()
    curvature = found.dissimilarity / found.smoothness
    noise = found.variance_difference / found.variance_f if found.variance_f > 1e-20 else None
    each = ", ".join(f"{value:.3g}" for value in found.dissimilarities)
    rows = [
        ("L", found.smoothness, "the largest curvature of f or of a helper"),
        ("δ", found.dissimilarity, f"how far a helper's Hessian is from f's; each: {each}"),
        ("σ²_f", found.variance_f, "the variance of a probe of f"),
        ("σ²_h", found.variance_h, "of a helper"),
        ("σ²_f−h", found.variance_difference, "of their difference"),
        ("δ/L", curvature, _curvature_verdict(curvature)),
        ("σ²_f−h/σ²_f", noise, _noise_verdict(noise)),
    ]
    lines = [f"At the first weights, with helpers {', '.join(map(str, found.helpers))}:", ""]
    lines += [f"  {n:<12} {'–' if v is None else f'{v:.4g}':>10}  {text}" for n, v, text in rows]
    lines += ["", "Settings to start from. They are a heuristic, so sweep around them:", ""]
    words = (f"{key}={'null' if value is None else value}" for key, value in overrides)
    return "\n".join([*lines, f"  {' '.join(words)}"])


def _curvature_verdict(ratio: float) -> str:
    if ratio < 0.3:
        return "the helpers curve as f does: each call on f can carry many steps"
    if ratio < 0.8:
        return "the helpers curve somewhat as f does: expect a moderate saving of calls on f"
    return "the helpers curve unlike f: the theory promises no saving of calls on f"


def _noise_verdict(ratio: float | None) -> str:
    if ratio is None:
        return "the probe of f is exact"
    if ratio < 1:
        return "noise cancels in g_f − g_i, which favours form: per_client"
    return "noise adds up in g_f − g_i: try form: shared, or a larger probe_batch_size"
