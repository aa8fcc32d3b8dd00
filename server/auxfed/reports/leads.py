"""Whether one row of a table is ahead of all the others by more than the noise of the seeds."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from auxfed.network.trace import Numbers
from auxfed.reports.grouping import differing
from auxfed.reports.runs import Group, Run
from auxfed_common.definitions import first_edit

RULE = (
    "Bold marks a lead over every other row that exceeds the noise: with the runs paired by seed, "
    "the 95% t interval of each difference excludes zero."
)
_CONFIDENCE = 0.95
_ROUNDING = 1e-9
"""A relative difference below this is none, however little it varies."""
_MAY_DIFFER = ("topology.", "helper.", "data.path", "data.test_path", "partition.path")
"""Rows may be ways to connect clients or to make helpers. Fingerprints say what the files hold."""


def is_ahead(ours: Numbers, theirs: Numbers) -> bool:
    """Returns whether the two-sided t interval of paired differences lies above zero."""
    from scipy.special import stdtrit

    differences = ours - theirs
    count = len(differences)
    error = differences.std(ddof=1) / math.sqrt(count)
    lowest = differences.mean() - stdtrit(count - 1, (1 + _CONFIDENCE) / 2) * error
    return bool(lowest > _ROUNDING * np.abs(ours).max())


def leader(groups: Sequence[Group], metric: str) -> Group | None:
    """Returns the group that is ahead of all the others in one scenario, if there is one."""
    if len(groups) < 2 or obstacle(groups, metric):
        return None
    sign = 1 if groups[0].runs[0].rises(metric) else -1
    scores = [sign * np.array([run.final(metric) for run in _by_seed(g)]) for g in groups]
    first = int(np.argmax([each.mean() for each in scores]))
    others = (each for index, each in enumerate(scores) if index != first)
    return groups[first] if all(is_ahead(scores[first], each) for each in others) else None


def obstacle(groups: Sequence[Group], metric: str) -> str | None:
    """Says why the groups of one scenario can't be tested against each other, if they can't."""
    runs = [run for group in groups for run in group.runs]
    if len({group.arm for group in groups}) < len(groups):
        return "an arm has several rows, which test data mustn't choose from"
    if any(group.waiting for group in groups) or any(run.status != "finished" for run in runs):
        return "a row has a seed that diverged or didn't finish"
    if not all(np.isfinite(group.finals(metric)).all() for group in groups):
        return "a row has no value"
    if any(len(group.runs) < 2 for group in groups):
        return "a row has only one seed"
    if len({tuple(map(_seeds, _by_seed(group))) for group in groups}) > 1:
        return "the rows' seeds aren't the same"
    pairs = [*zip(*map(_by_seed, groups), strict=True)]
    for key in differing([*map(_task, pairs[0])]):
        return f"the rows differ in {key}"
    if any(len({run.fingerprints.get("data") for run in pair}) > 1 for pair in pairs):
        return "the rows' data isn't the same"
    firsts = (group.runs[0].fingerprints for group in groups)
    if any(first_edit(one, other, values=False) for one, other in combinations(firsts, 2)):
        return "the rows ran different versions of code that they share"
    directions = {run.rises(metric) if run.has_direction(metric) else None for run in runs}
    if directions not in ({True}, {False}):
        return "it isn't known whether more or less is better"
    return None


def _seeds(run: Run) -> tuple[int, int]:
    return run.settings["seed"], run.settings["partition.seed"]


def _by_seed(group: Group) -> list[Run]:
    return sorted(group.runs, key=_seeds)


def _task(run: Run) -> dict[str, Any]:
    """Returns the settings that say what a run had to learn, under what, and for how long."""
    problem = {key: value for key, value in run.problem.items() if not key.startswith(_MAY_DIFFER)}
    return problem | {"rounds": run.decisive.get("rounds")}
