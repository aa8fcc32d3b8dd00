"""Which runs are seeds of one experiment, and so are pooled, and what each group is called."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from auxfed.reports.runs import Group, Run, is_apps
from auxfed_common.definitions import first_edit

_OF_INPUTS = ("as_read", "weights", "trace", "topology", "tokenizer")
"""The fingerprints of files and datasets that no seed changes."""
_OF_OBJECTS = {"model": ("model", "layers"), "loss": ("loss",), "algorithm": ("algorithm",)}
"""Those of a script's objects, which its settings say nothing of."""


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({show(each.get(key)) for each in settings}) > 1]


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def grouped(runs: Iterable[Run]) -> list[Group]:
    """Groups the runs of each scenario. A group has their name, and what tells it apart."""
    groups = []
    for namesakes in _split(_distinct(runs), lambda run: show([run.name, run.scenario])):
        alike = _split(namesakes, lambda run: show(run.decisive))
        found = [each for members in alike for each in _over_seeds(members)]
        found = [each for settings, members in found for each in _by_inputs(settings, members)]
        keys = differing([settings for settings, _ in found])
        for settings, members in found:
            parts = (f"{key}={show(settings.get(key))}" for key in keys if key in settings)
            name = ", ".join([members[0].name, *parts])
            groups.append(Group(name, members, settings, members[0].scenario))
    return groups


def _distinct(runs: Iterable[Run]) -> list[Run]:
    """Leaves out a run that only repeats another, as a copy of its folder does."""

    def identity(run: Run) -> str:
        inputs = {key: value for key, value in run.fingerprints.items() if key != "code"}
        finals = [run.final(name) for name in ("train_loss", *filter(is_apps, run.columns))]
        return show([run.name, run.scenario, run.settings, inputs, run.status, run.rounds, finals])

    return [same[0] for same in _split(runs, identity)]


def _split(runs: Iterable[Run], key: Callable[[Run], str]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _over_seeds(runs: list[Run]) -> Iterator[tuple[dict[str, Any], list[Run]]]:
    """Pools runs, unless they fix different partitions or repeat a seed with other settings."""
    each = [run.settings for run in runs]
    keys = ["partition.seed"] if any(s["partition.seed"] != s["seed"] for s in each) else []
    if len({(s["seed"], s["partition.seed"]) for s in each}) < len(runs):
        keys += [key for key in differing(each) if key not in ("seed", "partition.seed")]
    for members in _split(runs, lambda run: show([run.settings.get(key) for key in keys])):
        yield members[0].decisive | {key: members[0].settings.get(key) for key in keys}, members


def _by_inputs(settings: dict[str, Any], runs: list[Run]) -> list[tuple[dict[str, Any], list[Run]]]:
    """Parts runs whose code or data differs, and those that repeat a seed."""
    parts: list[list[Run]] = []
    for run in runs:
        fitting = (part for part in parts if all(_may_pool(run, other) for other in part))
        if (part := next(fitting, None)) is None:
            parts.append(part := [])
        part.append(run)
    if len(parts) == 1:
        return [(settings, runs)]
    firsts = [part[0].path for part in parts]
    depths = range(1, max(len(path.parts) for path in firsts) + 1)
    depth = next(d for d in depths if len({path.parts[-d:] for path in firsts}) == len(firsts))
    names = (Path(*path.parts[-depth:]).as_posix() for path in firsts)
    return [(settings | {"first run": n}, part) for n, part in zip(names, parts, strict=True)]


def _may_pool(one: Run, other: Run) -> bool:
    keys = [*_OF_INPUTS]
    if one.settings["partition.seed"] == other.settings["partition.seed"]:
        if one.settings["seed"] == other.settings["seed"]:
            return False
        keys.append("data")
    if not one.sweep or one.sweep != other.sweep:  # a sweep has checked its own
        keys += [key for name in one.objects for key in _OF_OBJECTS.get(name, ())]
    for key in keys & one.fingerprints.keys() & other.fingerprints.keys():
        values = {one.fingerprints[key], other.fingerprints[key]}
        if len(values) > 1 and "unknown" not in values:
            return False
    is_edited = first_edit(one.fingerprints, other.fingerprints, values=False)
    return one.objects == other.objects and not is_edited
