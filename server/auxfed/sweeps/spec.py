"""From a sweep file and the command line to the settings to try."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import getitem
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
from auxfed.config.problem_keys import problem_of
from auxfed.config.reading import anchor_paths, apply_overrides, flatten
from auxfed.config.stored import read_settings
from auxfed.reports.grouping import differing
from auxfed.reports.naming import describe
from auxfed.storage.manifest import Label, run_name
from auxfed_common.errors import InputError, advised
from auxfed_common.settings.base import Count, Seed, Settings
from auxfed_common.settings.operation import MonitorSettings

_NAME_BYTES = 160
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
    """The `sweep` section, which makes an experiment file a sweep file.

    With `arms` or `scenarios`, it describes the whole study. A stored run that it no longer names
    stays in the folder, is left out of the study's tables and figures, and comes back when it is
    named again. Without either, each command adds to what the folder holds, and an arm's best is
    picked from all of that.
    """

    seeds: list[Seed] = []
    """The seeds that every arm is run with, in every scenario. By default there is `seed`."""
    tuning_seeds: Count | None = None
    """How many of the seeds, from the first, every combination is run with. The others are for
    each arm's best alone. It needs `data.validation_fraction`."""
    grid: dict[str, JsonValue] = {}
    """The values to try in every arm, as in `local.lr: [0.01, 0.1]`. A list holds the values to
    try, so a value that is a list goes inside another.

    A key that says what the problem is is never tuned: each of its values makes a scenario. Those
    are the keys under `partition`, `target` and `attack`; under `data`, but for `augment`,
    `normalize`, `collate`, `lazy` and `memory_gb`; under `system`, but for `deadline_seconds`;
    under `topology`, but for `gossip_rate` and `every`; under `helper`, but for `method` and
    `labels`; and privacy's `level`, `epsilon`, `delta`, `population`, `noise_cohort` and noise
    multipliers.
    """
    arms: dict[str, dict[str, JsonValue] | None] = {}
    """For each method's name, a further grid, which overrules `grid`. An arm is a row of the table.
    By default each `algorithm.name` and each `monitor.name` is an arm."""
    scenarios: dict[str, dict[str, JsonValue] | None] = {}
    """For each scenario's name, its changes to the experiment. A scenario is a column of the table:
    every arm is run in it, and has its own best settings there.

    It isn't a grid, so a list is one value. As in a grid, `partition.kind: iid` changes one key,
    and `partition: {kind: iid}` replaces the section. Only the command line may overrule it.
    """


@dataclass(frozen=True)
class Candidate:
    """One combination of settings, which is run once for each seed."""

    label: Label
    experiment: Experiment
    stem: str
    """How its runs' folders begin."""

    @property
    def arm(self) -> str:
        return self.label.arm

    def seeded(self, seed: int) -> Experiment:
        return self.experiment.override({"seed": seed, "monitor.name": self.arm})

    def folder(self, seed: int) -> str:
        return run_name(self.stem, seed)


def stem(name: str) -> str:
    """Returns how runs' folders begin: readable where it can be, and always distinct and valid."""
    safe = re.sub(r"[^\w.,=+-]+|^[.-]", "_", name).encode()[:_NAME_BYTES].decode(errors="ignore")
    if safe != name.replace(" ", "_"):
        safe += f"-{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:8]}"
    return safe


@dataclass(frozen=True)
class SweepSpec:
    """What a sweep is to run."""

    candidates: list[Candidate]
    seeds: list[int]
    tuning_seeds: list[int]
    """Those that every candidate is run with. The others are for each arm's best."""
    is_whole: bool
    """Whether it describes the whole study, and doesn't only add to the stored one."""

    def first_of_each_scenario(self) -> dict[str, Experiment]:
        firsts: dict[str, Experiment] = {}
        for candidate in self.candidates:
            firsts.setdefault(candidate.label.scenario, candidate.seeded(self.seeds[0]))
        return firsts

    def at_the_edge(self, label: Label) -> list[str]:
        """Returns the keys in which a candidate is the least or the most of 3 or more values."""
        rivals = [each.label.tuned for each in self.candidates if each.label.cell == label.cell]
        numbers = (key for key, value in label.tuned.items() if type(value) in (int, float))
        tried = {k: {own[k] for own in rivals if type(own.get(k)) in (int, float)} for k in numbers}
        ends = {key: (min(values), max(values)) for key, values in tried.items() if len(values) > 2}
        return [key for key in ends if label.tuned[key] in ends[key]]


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
    for grid in (sweep.grid, *sweep.arms.values(), *sweep.scenarios.values()):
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
    scenarios = {name: own or {} for name, own in sweep.scenarios.items()} or {"": {}}
    check_size(sum(map(count_combinations, grids.values())) * len(scenarios) * max(1, len(seeds)))
    _check_sections(sweep, grids)

    of_problem = {key for grid in grids.values() for key in grid if _varies_problem(key, grid)}
    candidates = []
    for (arm, grid), (scenario, changes) in product(grids.items(), scenarios.items()):
        for chosen in combinations(grid):
            own = {key: value for key, value in chosen.items() if key not in given}
            _check_kept(scenario, changes, arm, own)
            source = dict(flatten(_changed(values, changes, chosen))).get("data.source")
            anchored = chosen | _anchored(own, source, folder)
            settings = _changed(values, _anchored(changes, source, folder), anchored)
            with advised(f"This is in the scenario {scenario}." if scenario else ""):
                experiment = Experiment.from_dict(settings)
            varied = {key: value for key, value in anchored.items() if len(grid[key]) > 1}
            problem = {key: value for key, value in chosen.items() if key in of_problem}
            candidates.append(_candidate(arm, scenario, varied, problem, experiment))
    chosen_alike = with_shared_choices([candidate.experiment for candidate in candidates])
    candidates = [replace(c, experiment=e) for c, e in zip(candidates, chosen_alike, strict=True)]
    first = candidates[0].experiment
    seeds = [first.override({"seed": seed}).seed for seed in seeds or [first.seed]]
    is_whole = bool(sweep.arms or sweep.scenarios)
    spec = SweepSpec(candidates, seeds, seeds[: sweep.tuning_seeds], is_whole)
    _check(spec)
    return spec


def _changed(values: dict[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    return reduce(apply_overrides, overrides, values)


def _varies_problem(key: str, grid: Grid) -> bool:
    """Returns whether a key's values, which may be whole sections, differ in the problem."""
    return bool(differing([problem_of({key: value}) for value in grid[key]]))


def _candidate(
    arm: str, scenario: str, varied: dict[str, Any], problem: dict[str, Any], experiment: Experiment
) -> Candidate:
    """Puts an experiment in its arm. Without `arms`, each algorithm and each name has its own."""
    names = [arm] if arm else []
    if not arm and (varied.pop("algorithm.name", None) or "monitor.name" not in varied):
        names.append(experiment.algorithm.name)
    if varied.pop("monitor.name", None) is not None:
        names.append(str(experiment.monitor.name))
    label = Label(
        arm=" ".join(names) or experiment.algorithm.name,
        scenario=", ".join(filter(None, [scenario, describe(problem)])),
        problem=problem,
        tuned={key: value for key, value in varied.items() if key not in problem},
    )
    parts = label.arm, scenario and f"scenario={scenario}", describe(varied, ",")
    return Candidate(label, experiment, stem(",".join(filter(None, parts))))


def _anchored(settings: Mapping[str, Any], source: Any, folder: Path) -> dict[str, Any]:
    """Starts the settings' paths from `folder`. The data's source decides what counts as a path."""
    anchored = {}
    for key, value in settings.items():
        values = anchor_paths(apply_overrides({"data": {"source": source}}, {key: value}), folder)
        anchored[key] = reduce(getitem, key.split("."), values)
    return anchored


def _check_sections(sweep: SweepSettings, grids: Mapping[str, Grid]) -> None:
    for kind, sections in (("arms", grids), ("scenarios", sweep.scenarios)):
        for name, own in sections.items():
            if "seed" in (own or ()):
                raise InputError(
                    f"sweep.{kind}.{name}: all {kind} share their seeds, in sweep.seeds"
                )
    if not all(name.strip() for name in sweep.scenarios):
        raise InputError("sweep.scenarios: each needs a name")


def _check_kept(
    scenario: str, changes: Mapping[str, Any], arm: str, chosen: Mapping[str, Any]
) -> None:
    """Refuses a grid that would undo a scenario, whose name would then mislead."""
    if not changes:
        return
    before, after = (dict(flatten(_changed({}, changes, each))) for each in ({}, chosen))
    for key, value in before.items():
        now = after.get(key, after.get(f"{key}.kind"))  # a bare name stands for a section's kind
        if value not in ({}, now):
            raise InputError(
                f"sweep.scenarios.{scenario}: it sets {key}, which the grid"
                f"{f' of arm {arm}' if arm else ''} would replace. Set it in one place, and name "
                "a key by its whole path to leave the rest of its section alone"
            )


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
    judged: dict[tuple[str, str], object] = {}
    for candidate in spec.candidates:
        own = candidate.experiment.evaluation
        goal = own.select or bool(own.patience), own.better
        if judged.setdefault(candidate.label.cell, goal) != goal:
            raise InputError(
                f"evaluation.select: the runs of {candidate.arm} must all be judged alike"
            )
    if spec.tuning_seeds != spec.seeds and not all(e.data.validation_fraction for e in experiments):
        raise InputError("sweep.tuning_seeds: choosing settings needs data.validation_fraction")
