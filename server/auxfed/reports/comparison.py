"""A paper's table as numbers: each arm's score in each scenario, and the note on how to read it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from auxfed.reports import leads
from auxfed.reports.naming import describe
from auxfed.reports.runs import Group, Run, in_words
from auxfed.reports.study import Study
from auxfed.reports.table import Estimate, Table

UNNAMED = "default"
"""Stands for the scenario of runs that have none, beside others that have."""


@dataclass(frozen=True)
class Score:
    """One cell of the table."""

    estimate: Estimate
    """Over all the seeds. It is NaN unless each of them finished."""
    is_lead: bool


@dataclass(frozen=True)
class Comparison:
    """The scores of a study's arms."""

    metrics: Sequence[str]
    scenarios: Sequence[str]
    groups: dict[tuple[str, str], Group]
    """By the row's name and the scenario."""
    scores: dict[tuple[str, str, str], Score]
    """By those and the metric."""

    @classmethod
    def of(cls, study: Study, metrics: Sequence[str]) -> "Comparison":
        groups, scores = study.compared(), {}
        for scenario in study.scenarios():
            rivals = [group for group in groups if group.scenario == scenario]
            for metric in metrics:
                leader = leads.leader(rivals, metric)
                for group in rivals:
                    estimate = Estimate.of(() if setbacks(group) else group.finals(metric))
                    scores[group.name, scenario, metric] = Score(estimate, group is leader)
        return cls(metrics, study.scenarios(), {(g.name, g.scenario): g for g in groups}, scores)

    @property
    def rows(self) -> list[str]:
        return [*dict.fromkeys(name for name, _ in self.groups)]

    @property
    def has_rivals(self) -> bool:
        """Whether some scenario has several rows."""
        return len(self.groups) > len(self.scenarios)

    def records(self) -> list[dict[str, Any]]:
        """Returns each cell in full. A percentage is a share, from 0 to 1."""
        records = []
        for metric in self.metrics:
            for (name, scenario), group in self.groups.items():
                score = self.scores[name, scenario, metric]
                records.append({
                    "arm": name,
                    "scenario": scenario,
                    "metric": metric,
                    "mean": score.estimate.mean,
                    "sd": score.estimate.spread,
                    "seeds": group.seeds,
                    "status": setbacks(group) or "finished",
                    "lead": score.is_lead,
                    "settings": describe(group.chosen or {}),
                    "picked on": _picked_on(group) or "nothing was picked",
                })  # fmt: skip
        return records

    def table(self) -> Table:
        records = self.records()
        return Table([*records[0]], [[*record.values()] for record in records])

    def note(self) -> str:
        """Says how the numbers were made, how the settings were picked, and what a lead is."""
        groups = [*self.groups.values()]
        sentences = [on_rounds([run for group in groups for run in group.runs])]
        if any(map(setbacks, groups)):
            sentences.append("No mean is given unless every seed finished.")
        sentences += self._on_picks()
        if self.has_rivals:
            sentences += [leads.RULE, *self._on_obstacles()]
        return " ".join(sentences)

    def _on_picks(self) -> Iterator[str]:
        groups = [*self.groups.values()]
        if judges := sorted({in_words(on) for group in groups if (on := _picked_on(group))}):
            where = " in each scenario" if len(self.scenarios) > 1 else ""
            yield f"Settings were picked for each arm{where} on {' or '.join(judges)}."
        rows = Counter((group.arm, group.scenario) for group in groups if group.chosen is None)
        if unpicked := [*dict.fromkeys(arm for (arm, _), count in rows.items() if count > 1)]:
            yield (
                f"No settings were picked for {'; '.join(unpicked)}, as that takes a finished "
                "sweep with validation data. All that were tried are shown."
            )
        elif not judges:
            yield "No settings were picked."

    def _on_obstacles(self) -> Iterator[str]:
        places: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for scenario in self.scenarios:
            rivals = [group for group in self.groups.values() if group.scenario == scenario]
            for metric in self.metrics:
                if len(rivals) > 1 and (reason := leads.obstacle(rivals, metric)):
                    places[reason].append((scenario, metric))
        for reason, own in places.items():
            scenarios, metrics = ([*dict.fromkeys(each)] for each in zip(*own, strict=True))
            where = ""
            if len(metrics) < len(self.metrics):
                where += f" for {' or '.join(map(in_words, metrics))}"
            if len(scenarios) < len(self.scenarios):
                where += f" in {' or '.join(each or UNNAMED for each in scenarios)}"
            yield f"No lead is tested{where}, as {reason}."


def setbacks(group: Group) -> str:
    """Counts the seeds that didn't finish, as in "1 of 3 diverged". It is empty if all did."""
    counts = Counter(
        run.status if run.status in ("diverged", "untrained") else "unfinished"
        for run in group.runs
        if run.status != "finished"
    )
    counts += Counter(unfinished=group.waiting)
    return ", ".join(f"{n} of {group.seeds} {what}" for what, n in sorted(counts.items()))


def on_rounds(runs: Sequence[Run]) -> str:
    """Says which of a run's rounds its score is from."""
    goals = sorted({run.selection.goal.record for run in runs if run.selection.goal})
    tail = "its mean over the last tenth of the rounds"
    if not goals:
        return f"A run's score is {tail}."
    best = f"A run's score is from its round with the best {' or '.join(map(in_words, goals))}"
    return f"{best}." if all(run.selection.goal for run in runs) else f"{best}, or else {tail}."


def _picked_on(group: Group) -> str | None:
    return group.runs[0].judged_by if group.chosen and group.runs else None
