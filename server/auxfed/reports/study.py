"""Runs, sweeps and folders of runs as one study, with arms, scenarios and chosen settings."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from auxfed.config.reading import flatten
from auxfed.reports.grouping import differing, grouped, show
from auxfed.reports.naming import describe
from auxfed.reports.runs import TOTALS, Group, Run, all_metrics, first_metric
from auxfed.storage.folder import ENDED, RunFolder
from auxfed.storage.manifest import Label, Manifest, seed_of, stem_of
from auxfed_common.errors import InputError

_MOST_IN_TITLE = 4


@dataclass(frozen=True)
class Entry:
    """One run of a study."""

    path: Path
    run: Run | None
    """It is None if a sweep has planned the run, and has yet to begin it."""
    seed: int
    label: Label
    sweep: Path | None = None
    is_labelled: bool = False
    """Whether its sweep stored the label. Otherwise that follows from the runs' settings."""
    chosen: dict[str, Any] | None = None
    """The values that were picked, if it has its arm's best settings."""
    is_dropped: bool = False

    @property
    def candidate(self) -> Path:
        """What it shares with the runs of its sweep that differ only in their seed."""
        return self.sweep / stem_of(self.path.name) if self.sweep else self.path


@dataclass(frozen=True)
class Study:
    """All the runs in some folders, as they were when they were read."""

    title: str
    entries: list[Entry]
    dropped: list[Entry]
    """The runs that their sweeps no longer name."""

    @classmethod
    def read(cls, folders: Sequence[Path], read: Callable[[Path], Run] = Run.read) -> "Study":
        paths = [RunFolder(folder).path for folder in folders]
        found = {entry.path: entry for path in paths for entry in _entries(path, read)}
        entries = _in_scenarios([each for each in found.values() if not each.is_dropped])
        title = ", ".join(path.name for path in paths[:_MOST_IN_TITLE])
        title += " …" if len(paths) > _MOST_IN_TITLE else ""
        return cls(title, _with_tuned(entries), [e for e in found.values() if e.is_dropped])

    @property
    def has_scenarios(self) -> bool:
        return any(entry.label.scenario for entry in self.entries)

    def compared(self) -> list[Group]:
        """Returns each arm's best in each scenario, or all its settings where none was picked.

        A group whose runs have all yet to begin has none.
        """
        picked = {(e.sweep, e.label.cell) for e in self.entries if e.chosen is not None}
        shown = [
            entry
            for entry in self.entries
            if entry.chosen is not None or (entry.sweep, entry.label.cell) not in picked
        ]
        entries = {entry.path: entry for entry in shown}
        runs = (_named(entry.run, entry, _row_name(entry)) for entry in shown if entry.run)
        waiting = _by((entry for entry in shown if not entry.run), lambda e: e.candidate)
        groups = []
        for group in grouped(runs):
            own = [entries[run.path] for run in group.runs]
            count = sum(len(waiting.pop(entry.candidate, ())) for entry in own)
            groups.append(replace(group, arm=own[0].label.arm, chosen=own[0].chosen, waiting=count))
        for first, *others in waiting.values():
            arm, scenario = first.label.cell
            groups.append(
                Group(_row_name(first), [], {}, scenario, arm, first.chosen, 1 + len(others))
            )
        arms = {arm: place for place, arm in enumerate(_by(shown, lambda e: e.label.arm))}
        return sorted(groups, key=lambda group: arms[group.arm])

    def scenarios(self) -> list[str]:
        return [*dict.fromkeys(entry.label.scenario for entry in self.entries)]

    def metrics(self, asked: Sequence[str]) -> list[str]:
        """Returns the metrics that were asked for, if the runs have them, or else the first."""
        groups = self.compared()
        known = all_metrics(groups)
        known += [name for name in TOTALS if any(group.has(name) for group in groups)]
        if not (first := first_metric(groups)):
            raise InputError("No round has been evaluated yet, so there is nothing to show")
        for metric in (metric for metric in asked if metric not in known):
            raise InputError(
                f"`metric`: these runs have no {metric} to show. They have {', '.join(known)}"
            )
        return [*dict.fromkeys(asked)] or [first]

    def tried(self, ended: bool = False) -> list[Group]:
        """Returns every run that has begun, or `ended`, in groups that name their scenarios."""
        runs = (_named(e.run, e, e.label.arm) for e in [*self.entries, *self.dropped] if e.run)
        groups = grouped(run for run in runs if run.status in ENDED or not ended)
        return [group.with_scenario_in_name() for group in groups]


def _named(run: Run, entry: Entry, name: str) -> Run:
    return replace(run, name=name, scenario=entry.label.scenario, sweep=entry.sweep)


def _row_name(entry: Entry) -> str:
    tuned = describe(entry.label.tuned) if entry.chosen is None else ""
    return ", ".join(filter(None, [entry.label.arm, tuned]))


def _by(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> dict[Any, list[Entry]]:
    parts = defaultdict(list)
    for entry in entries:
        parts[key(entry)].append(entry)
    return dict(parts)


def _entries(folder: Path, read: Callable[[Path], Run]) -> list[Entry]:
    if manifest := Manifest.read(folder):
        return _of_sweep(folder, manifest, read)
    paths = [path.parent for path in sorted(folder.glob("*/run.json"))]
    runs = map(read, paths or [folder])
    return [Entry(r.path, r, r.settings["seed"], Label(r.name, "", {}, {})) for r in runs]


def _of_sweep(folder: Path, manifest: Manifest, read: Callable[[Path], Run]) -> list[Entry]:
    begun = (name for name in manifest.runs if RunFolder(folder / name).metadata_file.exists())
    runs = {name: read(folder / name) for name in begun}
    arms = {stem_of(name): run.name for name, run in runs.items()}
    chosen, dropped = manifest.chosen(), {*manifest.dropped}
    entries = []
    for name in manifest.runs:
        stem = stem_of(name)
        label = manifest.labels.get(stem) or Label(arms.get(stem, stem), "", {}, {})
        entries.append(
            Entry(
                path=folder / name,
                run=runs.get(name),
                seed=seed_of(name),
                label=label,
                sweep=folder,
                is_labelled=stem in manifest.labels,
                chosen=label.tuned if name in chosen else None,
                is_dropped=name in dropped,
            )
        )
    return [entry for own in _by(entries, lambda e: e.candidate).values() for entry in own]


def _settings(entries: Iterable[Entry]) -> dict[Path, dict[str, Any]]:
    """Returns the settings of each candidate that has a run."""
    return {entry.candidate: entry.run.decisive for entry in entries if entry.run}


def _in_scenarios(entries: list[Entry]) -> list[Entry]:
    """Gives scenarios to the runs that no one sweep has placed.

    A run without one joins the only scenario that has its problem. If an arm's runs in a scenario
    then differ in their problem, the keys in which they do divide that scenario.
    """
    problems = {entry.candidate: entry.run.problem for entry in entries if entry.run}
    homes = defaultdict(set)
    for entry in (each for each in entries if each.label.scenario and each.run):
        homes[show(problems[entry.candidate])].add(entry.label.scenario)
    joined = []
    for entry in entries:
        found = homes.get(show(problems.get(entry.candidate)), set())
        scenario = entry.label.scenario or (min(found) if len(found) == 1 else "")
        joined.append(replace(entry, label=replace(entry.label, scenario=scenario)))

    keys: dict[str, dict[str, None]] = defaultdict(dict)
    for (_, scenario), own in _by(joined, lambda entry: entry.label.cell).items():
        if not all(entry.is_labelled and entry.sweep == own[0].sweep for entry in own):
            keys[scenario] |= dict.fromkeys(differing([problems[c] for c in _settings(own)]))
    divided = []
    for entry in joined:
        label, problem = entry.label, problems.get(entry.candidate, {})
        values = {key: problem[key] for key in keys[label.scenario] if key in problem}
        scenario = ", ".join(filter(None, [label.scenario, describe(values)]))
        label = replace(label, scenario=scenario, problem=label.problem | values)
        divided.append(replace(entry, label=label))
    return divided


def _with_tuned(entries: list[Entry]) -> list[Entry]:
    """Finds what sets a cell's candidates apart, where their labels don't agree on the keys."""
    found = {}
    for own in _by(entries, lambda entry: (entry.sweep, entry.label.cell)).values():
        keys = {frozenset(entry.label.tuned) for entry in own}
        if not own[0].sweep or (all(entry.is_labelled for entry in own) and len(keys) == 1):
            continue
        settings = _settings(own)
        varied = differing([*settings.values()])
        for entry in (each for each in own if each.candidate in settings):
            tuned = {key: settings[entry.candidate].get(key) for key in varied}
            tuned |= dict(flatten(entry.label.tuned))
            chosen = entry.chosen if entry.is_labelled or entry.chosen is None else tuned
            found[entry.path] = replace(
                entry, label=replace(entry.label, tuned=tuned), chosen=chosen
            )
    return [found.get(entry.path, entry) for entry in entries]
