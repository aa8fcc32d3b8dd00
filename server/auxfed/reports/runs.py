"""Run folders as numbers, and runs that differ only in their seed as groups."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from auxfed.config.flower import FlowerExperiment
from auxfed.config.problem_keys import problem_of
from auxfed.config.reading import flatten
from auxfed.config.resuming import settings_affecting
from auxfed.evaluation.selection import UNSCHEDULED, Goal, Selection
from auxfed.network.trace import Numbers
from auxfed.storage.folder import RunFolder
from auxfed_common.settings.base import Affects

TRAFFIC = ("bytes_up", "bytes_down", "bytes_peer", "bytes_backhaul")
_SUMMED = (
    *("exchanges", *TRAFFIC, "tokens"),
    *("f_calls", "h_calls", "simulated_seconds"),
)
TOTALS = (*_SUMMED, "bytes", "seconds", "epsilon")
"""The columns that are running totals."""
_FAILURES = ("diverged", "untrained")
_SPLITS = ("personal_validation_", "personal_", "validation_", "test_")
_OF_WEIGHTS = ("train_loss", "grad_norm", "attack_success")
_APPS = re.compile(r"(server|train|evaluate|query)(\.\w+)?/")
_SCORE = re.compile(
    r"^(?!.*(loss|err)).*(acc(?!um)|auc|auroc|dice|f1|iou(?!s)|precision|recall|r2|score)", re.I
)
"""The names by which an app's metric is taken to improve as it rises."""
_SPELT = {"lr": "step size η", "online": "clients online", "unused": "updates unused"}
_SPELT |= {"dissimilarity": "dissimilarity δ", "smoothness": "smoothness L"}
_SPELT |= {"auroc": "AUROC", "f1": "F1", "iou": "IoU", "mae": "MAE", "r2": "R²"}
_TITLES = {
    "consensus": "consensus distance",
    "links": "links in use",
    "secure_clipped": "values beyond the secure range",
    "weights_noise": "noise on the sum of updates, in clips",
}
_NOT_METRICS = {
    *_SUMMED,
    *("round", "bytes", "f_examples", "h_examples", "skipped", "noise_multiplier", "epsilon"),
    *("loss_queries", "loss_examples", "undone", "unmeasured", "bytes_saved", UNSCHEDULED),
    *("seconds", "probe_seconds", "steps_seconds", "evaluation_seconds"),
}


@dataclass(frozen=True)
class Run:
    """A stored run, as numbers."""

    path: Path
    status: str
    settings: dict[str, Any]
    """By `key.path`."""
    decisive: dict[str, Any]
    """Those of them that runs must share to be pooled as seeds of one experiment."""
    columns: dict[str, Numbers]
    """A value for each round, NaN where there is none. Costs are running totals."""
    clients: dict[str, Any]
    client_scores: dict[str, Any]
    """The line of clients.jsonl for `shown_round`, or else for the last, if there is one."""
    selection: Selection
    higher_is_better: dict[str, bool | None]
    updates: Counter[int]
    """How many of each client's updates were used."""
    population: int
    """How many clients could train."""
    fingerprints: dict[str, Any]
    warnings: list[str]
    objects: list[str]
    """The names of those that a script gave it, such as `model`."""
    name: str
    """`monitor.name`, or else its algorithm. A study gives it that of its row."""
    scenario: str = ""
    sweep: Path | None = None

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        about = folder.metadata()
        records, updates, clients = [], Counter[int](), folder.clients()
        for record in folder.records():
            updates.update(record.pop("clients"))
            records.append(record)
        names = dict.fromkeys(name for record in records for name in record)
        columns = {n: np.array([record.get(n) for record in records], float) for n in names}
        if np.isnan(columns.get("epsilon", [0])).all():  # the run only clipped
            del columns["epsilon"]
        if records:
            columns |= {name: columns[name].cumsum() for name in _SUMMED if name in columns}
            columns["bytes"] = np.sum([columns[name] for name in TRAFFIC if name in columns], 0)
            columns["seconds"] = columns["seconds"].cumsum()
        if "flower" in about:
            return cls._of_app(folder.path, about, columns, updates)
        experiment = folder.experiment_as_run()
        settings = dict(flatten(experiment.model_dump(mode="json")))
        decisive = settings_affecting(experiment, Affects.RESULT, Affects.LENGTH, Affects.LOCATION)
        unused = experiment.algorithm.unused_keys()
        decisive = {key: value for key, value in decisive.items() if key not in unused}
        selection = Selection.of(about["goal"] and Goal(**about["goal"]), records)
        lines = {line["round"]: line for line in folder.client_scores()()}
        is_target = experiment.target.kind == "client"
        return cls(
            folder.path,
            about["status"],
            settings,
            dict(flatten(decisive)),
            columns,
            clients,
            lines.get(selection.round) or lines.get(len(records), {}),
            selection,
            about["higher_is_better"],
            updates,
            clients.get("clients", 0) - len(about["excluded_clients"]) - is_target,
            about["fingerprints"],
            about["warnings"],
            objects=about["objects"],
            name=experiment.monitor.name or experiment.algorithm.name,
        )

    @classmethod
    def _of_app(
        cls, path: Path, about: dict[str, Any], columns: dict[str, Numbers], updates: Counter[int]
    ) -> "Run":
        """A Flower app divides its own data, and doesn't say which way its metrics improve."""
        experiment = FlowerExperiment.from_dict(about["flower"])
        names = {"monitor.name": experiment.monitor.name, "algorithm.name": experiment.name}
        draws = dict.fromkeys(("seed", "partition.seed"), experiment.seed)
        return cls(
            path=path,
            status=about["status"],
            settings=experiment.decisive() | names | draws,
            decisive=experiment.decisive(),
            columns=columns,
            clients={},
            client_scores={},
            selection=Selection(None),
            higher_is_better={name: bool(_SCORE.search(name)) for name in filter(is_apps, columns)},
            updates=updates,
            population=experiment.clients,
            fingerprints=about["fingerprints"],
            warnings=about["warnings"],
            objects=[],
            name=experiment.monitor.name or experiment.name,
        )

    @property
    def rounds(self) -> int:
        return len(self.columns.get("round", ()))

    @property
    def problem(self) -> dict[str, Any]:
        """Those of the decisive settings that say what the problem is."""
        return problem_of(self.decisive)

    @property
    def shown_round(self) -> int:
        """The round that `evaluation.select` picked, or else the last."""
        return self.selection.round or self.rounds

    @property
    def metrics(self) -> list[str]:
        """The columns that aren't costs."""
        return [name for name in self.columns if name not in _NOT_METRICS]

    @property
    def judged_by(self) -> str:
        """The record by which a sweep ranks it."""
        if self.selection.goal:
            return self.selection.goal.record
        split = "personal_validation" if self.settings["evaluation.by_client"] else "validation"
        return f"{split}_{'accuracy' if f'{split}_accuracy' in self.columns else 'loss'}"

    def rises(self, metric: str) -> bool:
        """Returns whether more is better."""
        name, goal = without_split(metric), self.selection.goal
        if goal and without_split(goal.record) == name:
            return goal.higher
        known = self.higher_is_better.get(name)
        return metric.endswith("_accuracy") if known is None else known

    def has_direction(self, metric: str) -> bool:
        """Returns whether `rises` knows, and doesn't only guess."""
        name, goal = without_split(metric), self.selection.goal
        if is_apps(metric):
            return self.rises(metric) or bool(re.search("loss|err", metric, re.I))
        is_goal = bool(goal and without_split(goal.record) == name)
        is_usual = name in ("accuracy", "loss", "train_loss")
        return is_goal or is_usual or self.higher_is_better.get(name) is not None

    def final(self, metric: str) -> float:
        """Returns the value in the round that was picked, or else the mean over the last tenth.

        The last round alone is too noisy to rank by.
        """
        values = self.columns.get(metric, np.zeros(0))
        if metric in TOTALS:
            return float(values[-1]) if len(values) else math.nan
        tail = values[len(values) - math.ceil(len(values) / 10) :]
        if self.selection.round:
            tail = values[self.selection.round - 1 : self.selection.round]
        tail = tail[~np.isnan(tail)]
        return float(tail.mean()) if len(tail) and self.status not in _FAILURES else math.nan

    def reaches(self, metric: str, target: float) -> int | None:
        """Returns the index of the first round at which the metric is as good as the target."""
        values = self.columns.get(metric, np.zeros(0))
        good = values >= target if self.rises(metric) else values <= target
        return int(good.argmax()) if good.any() else None

    def by_client(self, metric: str) -> dict[int, float]:
        """Returns the clients' test scores in that line, where they are defined."""
        line = self.client_scores
        each = zip(line.get("client", ()), line.get(f"test_{metric}", ()), strict=False)
        return {client: value for client, value in each if value is not None}

    def worst_first(self, metric: str) -> Numbers:
        """Returns those scores, from the worst to the best."""
        values = np.sort([*self.by_client(metric).values()])
        return values if self.rises(f"test_{metric}") else values[::-1]

    def client_name(self, client: int) -> str:
        names = self.clients.get("names") or ()
        return names[client] if client < len(names) else str(client)


def without_split(metric: str) -> str:
    """Returns a record's name without the examples that it is measured on."""
    return metric.removeprefix(next(filter(metric.startswith, _SPLITS), ""))


def on_test(metric: str) -> str:
    """Returns the test examples' record that goes with a validation record."""
    return f"{'personal' if metric.startswith('personal_') else 'test'}_{without_split(metric)}"


def is_validation(metric: str) -> bool:
    return metric.startswith(("validation_", "personal_validation_"))


def is_apps(metric: str) -> bool:
    """Returns whether a Flower app returned it. Such a name begins with where it came from."""
    return bool(_APPS.match(metric))


def is_evaluated(metric: str) -> bool:
    """Returns whether an evaluation measures it, rather than a round."""
    return without_split(metric) != metric or metric in _OF_WEIGHTS or is_apps(metric)


def is_share(metric: str) -> bool:
    """Returns whether it is shown as a percentage."""
    return (metric.endswith("_accuracy") and not is_apps(metric)) or metric == "attack_success"


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    name: str
    runs: Sequence[Run]
    settings: dict[str, Any]
    """Those that its runs share, and that decide their results."""
    scenario: str = ""
    arm: str = ""
    chosen: dict[str, Any] | None = None
    """The values that a sweep picked, if these are its arm's best settings."""
    waiting: int = 0
    """How many more seeds its sweep has yet to begin."""

    @property
    def seeds(self) -> int:
        return len(self.runs) + self.waiting

    def with_scenario_in_name(self) -> "Group":
        return replace(self, name=", ".join(filter(None, [self.name, self.scenario])))

    def finals(self, metric: str) -> Numbers:
        return np.array([run.final(metric) for run in self.runs])

    def has(self, column: str) -> bool:
        return bool(self.runs) and all(column in run.columns for run in self.runs)

    def curve(self, cost: str, metric: str) -> tuple[Numbers, Numbers]:
        """Returns the mean cost, and each seed's values of the metric, in the rounds all have."""
        rounds = min(run.rounds for run in self.runs)
        x, y = (np.array([run.columns[n][:rounds] for run in self.runs]) for n in (cost, metric))
        measured = ~np.isnan(y).any(0)
        x, y = x[:, measured], y[:, measured]
        return x.mean(0), y


def rises(groups: Sequence[Group], metric: str) -> bool:
    """Returns whether more is better, by the runs that have the metric."""
    return any(run.rises(metric) for g in groups for run in g.runs if metric in run.columns)


def repeats_personal(groups: Sequence[Group], metric: str) -> bool:
    """Returns whether a shared model's score is always its personal score too."""
    twin = f"personal_{metric.removeprefix('test_')}"
    columns = [run.columns for group in groups for run in group.runs if metric in run.columns]
    return all(
        twin in own and np.allclose(own[metric], own[twin], equal_nan=True) for own in columns
    )


def in_words(metric: str) -> str:
    """Returns a record's name as a title has it."""
    if metric in _TITLES or is_apps(metric):
        return _TITLES.get(metric, metric)
    return " ".join(_SPELT.get(word, word) for word in metric.split("_"))


def in_title(metric: str) -> str:
    """Returns a record's name as a paper's heading has it, with its unit."""
    words = in_words(metric)
    words = words if is_apps(metric) else words[:1].upper() + words[1:]
    return f"{words} (%)" if is_share(metric) else words


def first_metric(groups: Sequence[Group]) -> str | None:
    """Returns the most telling of the evaluated metrics."""
    evaluated = filter(is_evaluated, all_metrics(groups))
    return next((metric for metric in evaluated if not repeats_personal(groups, metric)), None)


def all_metrics(groups: Sequence[Group]) -> list[str]:
    """Returns the runs' metrics: those of test examples first, and of them the most telling."""
    runs = [run for group in groups for run in group.runs]
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    judged = {without_split(run.selection.goal.record) for run in runs if run.selection.goal}

    def rank(name: str) -> tuple[Any, ...]:
        held_out, short = without_split(name) != name, without_split(name)
        kind = 2 if is_validation(name) else 0 if held_out else 1 if name in _OF_WEIGHTS else 3
        everywhere = all(name in run.columns for run in runs if run.rounds)
        order = short not in judged, short != "accuracy", short == "loss"
        if is_apps(name):
            kind = 0 if name.startswith(("server/", "evaluate/")) else 1
            is_main = name.lower().endswith(("acc", "accuracy", "loss"))
            order = not is_main, not _SCORE.search(name), name.startswith("eval")
        return kind, not everywhere, *order, not name.startswith("personal_")

    return sorted(names, key=rank)
