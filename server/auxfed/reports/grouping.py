"""Which runs are seeds of one experiment, and so are pooled, and what each group is called."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from auxfed.reports.runs import Group, Run, is_apps
from auxfed_common.definitions import first_edit


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({show(each.get(key)) for each in settings}) > 1]


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def grouped(runs: Iterable[Run]) -> list[Group]:
    """Groups runs. Each is named by `monitor.name` or its algorithm, and what tells it apart."""
    groups = []
    for namesakes in _split(_distinct(runs), _name):
        alike = _split(namesakes, lambda run: show(run.decisive))
        found = [each for members in alike for each in _over_seeds(members)]
        found = [each for settings, members in found for each in _by_code(settings, members)]
        keys = differing([settings for settings, _ in found])
        for settings, members in found:
            parts = (f"{key}={show(settings.get(key))}" for key in keys if key in settings)
            groups.append(Group(", ".join([_name(members[0]), *parts]), members, settings))
    return groups


def _distinct(runs: Iterable[Run]) -> list[Run]:
    """Leaves out a run that only repeats another, as one does when a sweep's grid gains a key."""

    def identity(run: Run) -> str:
        inputs = {key: value for key, value in run.fingerprints.items() if key != "code"}
        finals = [run.final(name) for name in ("train_loss", *filter(is_apps, run.columns))]
        return show([run.settings, inputs, run.status, run.rounds, finals])

    return [same[0] for same in _split(runs, identity)]


def _name(run: Run) -> str:
    return str(run.settings["monitor.name"] or run.settings["algorithm.name"])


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


def _by_code(settings: dict[str, Any], runs: list[Run]) -> list[tuple[dict[str, Any], list[Run]]]:
    """Parts runs whose code differs, and those that repeat a seed, which are no further seeds."""
    parts: list[list[Run]] = []
    for run in runs:
        fitting = (part for part in parts if all(_may_pool(run, other) for other in part))
        if (part := next(fitting, None)) is None:
            parts.append(part := [])
        part.append(run)
    if len(parts) == 1:
        return [(settings, runs)]
    return [(settings | {"first run": part[0].path.name}, part) for part in parts]


def _may_pool(one: Run, other: Run) -> bool:
    repeated = all(one.settings[key] == other.settings[key] for key in ("seed", "partition.seed"))
    return not (repeated or first_edit(one.fingerprints, other.fingerprints, values=False))
