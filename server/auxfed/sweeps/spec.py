"""From a sweep file and the command line to the settings to try."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from auxfed.config.choices import with_shared_choices
from auxfed.config.experiment import Experiment
from auxfed.config.grid import (
    MAX_COMBINATIONS,
    Grid,
    as_grid,
    combinations,
    count_combinations,
    parse_grid,
)
from auxfed.config.messages import section
from auxfed.config.reading import anchor_paths, apply_overrides, flatten
from auxfed.config.stored import read_settings
from auxfed_common.errors import InputError
from auxfed_common.settings.base import Count, Seed, Settings
from auxfed_common.settings.operation import MonitorSettings

_NAME_BYTES = 160
_SEED = ",seed="
_POOL = ("backend", "workers", "address", "device", "gpus_per_worker")
_REPLACED = {
    "model": ("model.name.", "model.args."),
    "train": ("data.source.", "data.path.", "data.args."),
    "loss": ("loss.",),
    "collate": ("data.collate.",),
    "algorithm": tuple(f"algorithm.{k}." for k in ("name", "args", "a", "form", "mu", "beta")),
}
"""The keys that mean nothing beside each of a script's objects."""


class SweepSettings(Settings):
    """The `sweep` section, which makes an experiment file a sweep file."""

    seeds: list[Seed] = []
    tuning_seeds: Count | None = None
    grid: dict[str, JsonValue] = {}
    arms: dict[str, dict[str, JsonValue] | None] = {}


@dataclass(frozen=True)
class Candidate:
    """One combination of settings, which is run once for each seed."""

    arm: str
    varied: dict[str, Any]
    experiment: Experiment

    def seeded(self, seed: int) -> Experiment:
        return self.experiment.override({"seed": seed, "monitor.name": self.arm})

    def describe(self, separator: str = " ") -> str:
        """Returns the settings that set it apart, as overrides."""
        return describe(self.varied, separator)

    def folder(self, seed: int) -> str:
        return run_name(self.stem, seed)

    @cached_property
    def stem(self) -> str:
        return stem(f"{self.arm},{self.describe(',')}" if self.varied else self.arm)


def describe(settings: Mapping[str, Any], separator: str) -> str:
    return separator.join(f"{key}={_text(value)}" for key, value in flatten(settings))


def stem(name: str) -> str:
    """Returns how runs' folders begin: readable where it can be, and always distinct and valid."""
    safe = re.sub(r"[^\w.,=+-]+|^[.-]", "_", name).encode()[:_NAME_BYTES].decode(errors="ignore")
    if safe != name.replace(" ", "_"):
        safe += f"-{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:8]}"
    return safe


def run_name(stem: str, seed: int) -> str:
    return f"{stem}{_SEED}{seed}"


def stem_of(folder: str) -> str:
    return folder.rpartition(_SEED)[0]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


@dataclass(frozen=True)
class SweepSpec:
    """What a sweep is to run."""

    candidates: list[Candidate]
    seeds: list[int]
    tuning_seeds: list[int]
    """Those that every candidate is run with. The others are for each arm's best."""


def read_sweep(path: Path, overrides: Sequence[str]) -> SweepSpec:
    """Reads a sweep. The command line takes the place of what the file's grid and arms set."""
    values, given = read_settings(path), parse_grid(overrides)
    own = {key: given.pop(key) for key in list(given) if key.startswith("sweep.")}
    values = apply_overrides(values, {k: v if k == "sweep.seeds" else v[0] for k, v in own.items()})
    sweep = section("sweep", SweepSettings, values.pop("sweep", None))
    return _plan(values, sweep, given, path.absolute().parent)


def sweep_of(experiment: Experiment, settings: Mapping[str, Any], objects: list[str]) -> SweepSpec:
    """Plans a sweep from Python. `settings` are a `sweep` section's, and `objects` are given."""
    try:
        plain = to_jsonable_python(settings, fallback=_as_list)
    except (TypeError, ValueError) as error:
        raise InputError(f"sweep: a grid holds settings, and not objects: {error}") from None
    sweep = section("sweep", SweepSettings, plain)
    for grid in (sweep.grid, *sweep.arms.values()):
        for key, name in product(grid or (), objects):
            if f"{key}.".startswith(_REPLACED.get(name, ())):
                raise InputError(
                    f"{key}: the {name} that you gave takes its place, so it can't vary"
                )
    return _plan(experiment._values(), sweep, {}, Path.cwd())


def _as_list(value: Any) -> Any:
    """Returns an array, a tensor or a range as Python's own numbers."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _plan(values: dict[str, Any], sweep: SweepSettings, given: Grid, folder: Path) -> SweepSpec:
    """Plans a sweep, whose paths start from `folder`. The `given` grid overrules the others."""
    shared = as_grid(sweep.grid)
    seeds = given.pop("seed", None) or shared.pop("seed", None) or sweep.seeds
    shared.pop("seed", None)

    arms = (sweep.arms or {"": {}}).items()
    grids = {arm: shared | as_grid(own or {}) | given for arm, own in arms}
    check_size(sum(map(count_combinations, grids.values())) * max(1, len(seeds)))

    candidates = []
    for arm, grid in grids.items():
        if "seed" in grid:
            raise InputError(f"sweep.arms.{arm}: all arms share their seeds, in sweep.seeds")
        for chosen in combinations(grid):
            source = dict(flatten(apply_overrides(values, chosen))).get("data.source")
            for key in chosen.keys() - given:
                chosen[key] = _anchored(key, chosen[key], source, folder)
            experiment = Experiment.from_dict(apply_overrides(values, chosen))
            varied = {key: value for key, value in chosen.items() if len(grid[key]) > 1}
            candidates.append(_candidate(arm, varied, experiment))
    chosen_alike = with_shared_choices([candidate.experiment for candidate in candidates])
    candidates = [replace(c, experiment=e) for c, e in zip(candidates, chosen_alike, strict=True)]
    first = candidates[0].experiment
    seeds = [first.override({"seed": seed}).seed for seed in seeds or [first.seed]]
    spec = SweepSpec(candidates, seeds, seeds[: sweep.tuning_seeds])
    _check(spec)
    return spec


def _candidate(arm: str, varied: dict[str, Any], experiment: Experiment) -> Candidate:
    """Puts an experiment in its arm. Without `arms`, each algorithm and each name has its own."""
    names = [arm] if arm else []
    if not arm and (varied.pop("algorithm.name", None) or "monitor.name" not in varied):
        names.append(experiment.algorithm.name)
    if varied.pop("monitor.name", None) is not None:
        names.append(str(experiment.monitor.name))
    return Candidate(" ".join(names) or experiment.algorithm.name, varied, experiment)


def _anchored(key: str, value: Any, source: Any, folder: Path) -> Any:
    """Starts a value's paths from `folder`. The data's source decides what counts as a path."""
    values = anchor_paths(apply_overrides({"data": {"source": source}}, {key: value}), folder)
    for part in key.split("."):
        values = values[part]
    return values


def check_size(runs: int) -> None:
    if runs > MAX_COMBINATIONS:
        raise InputError(f"The sweep has {runs:,} runs; the limit is {MAX_COMBINATIONS:,}")


def check_no_ports(monitors: Iterable[MonitorSettings]) -> None:
    if any(each.metrics_port or each.control_port for each in monitors):
        raise InputError(
            "monitor.metrics_port, monitor.control_port: a sweep's runs can't share one"
        )


def check_distinct(folders: Iterable[str]) -> None:
    seen = set()
    for name in folders:
        if name.lower() in seen:
            raise InputError(f"{name} is in the sweep twice")
        seen.add(name.lower())


def _check(spec: SweepSpec) -> None:
    check_distinct(c.folder(seed) for c in spec.candidates for seed in spec.seeds)
    experiments = [candidate.experiment for candidate in spec.candidates]
    check_no_ports(e.monitor for e in experiments)
    if len({(e.code, *(getattr(e.execution, k) for k in _POOL)) for e in experiments}) > 1:
        raise InputError(
            f"A sweep has one pool: code and execution's {', '.join(_POOL)} can't vary"
        )
    for arm in {candidate.arm for candidate in spec.candidates}:
        own = (c.experiment.evaluation for c in spec.candidates if c.arm == arm)
        if len({(each.select or bool(each.patience), each.better) for each in own}) > 1:
            raise InputError(f"evaluation.select: the runs of {arm} must all be judged alike")
    if spec.tuning_seeds != spec.seeds and not all(e.data.validation_fraction for e in experiments):
        raise InputError("sweep.tuning_seeds: choosing settings needs data.validation_fraction")
