"""Which changes of settings a stored run can go on with."""

from collections.abc import Iterable, Mapping
from typing import Any

from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.config.reading import flatten
from auxfed_common.errors import InputError
from auxfed_common.settings.base import Affects

_FOR_TEXT = {"local.sampling": ("stream",), "model.name": ("llama", "causal_lm")}
"""The defaults that a run takes once it finds that its data is packed text."""
_FROM_WEIGHTS = (
    "To start a new run from this one's weights, set model.weights to its model.safetensors"
)


def settings_affecting(experiment: Experiment, *affects: Affects) -> dict[str, Any]:
    """Returns the settings of these kinds, by `key.path`."""
    return {leaf.key: leaf.value for leaf in experiment.leaves() if leaf.affects in affects}


def check_changes(stored: Experiment, asked: Experiment, allow_changes: bool) -> None:
    """Refuses a change to what the run computes, and one to its rounding unless that is allowed."""
    if key := first_change(stored, asked, Affects.RESULT, Affects.DRAWS):
        raise InputError(
            f"{key}: a resumed run can't change it, here or in its experiment.yaml. {_FROM_WEIGHTS}"
        )
    if not allow_changes and (key := first_change(stored, asked, Affects.ROUNDING)):
        raise alters_rounding(key)
    if asked.rounds > stored.rounds and (section := ended_schedule(asked)):
        end = getattr(asked, section).schedule.rounds
        raise InputError(
            f"{section}.schedule.rounds: the step size is 0 after round {end}, so more rounds "
            f"would learn nothing. {_FROM_WEIGHTS}"
        )


def alters_rounding(key: str) -> InputError:
    return InputError(
        f"{key}: changing it alters how sums round, and so the weights. To go on "
        "regardless, pass `allow_changes=True`"
    )


def ended_schedule(experiment: Experiment) -> str | None:
    """Returns the section whose schedule falls to 0 before the last round, if there is one."""
    for section in ("local", "outer"):
        schedule = getattr(experiment, section).schedule
        last = schedule.factors(experiment.rounds, experiment.local.common_steps)
        if schedule.ends and not any(last):
            return section
    return None


def with_choices_of(stored: Experiment, asked: Experiment) -> Experiment:
    """Returns the experiment asked for, with the stored run's choices where it leaves one open."""
    chosen = {leaf.key: leaf.value for leaf in stored.leaves()}
    left_open = [x.key for x in asked.leaves() if x.chosen_at_start and x.value in (None, "auto")]
    if stored.data.source == asked.data.source == "synthetic" and "clients" in stored.data.args:
        asked = asked.override(
            {"data.args": {"clients": stored.data.args["clients"]} | asked.data.args}
        )
    given = dict(flatten(asked.model_dump(mode="json", exclude_unset=True)))
    if asked.data.source == "text" or (asked.data.pack and "tokenizer" in asked.data.args):
        left_open += [k for k, ours in _FOR_TEXT.items() if k not in given and chosen[k] in ours]
    return with_defaults(asked.override({key: chosen[key] for key in left_open}))


def with_implied(asked: Experiment, implied: Iterable[Mapping[str, Any]]) -> Experiment:
    """Adds the settings that stand for what an earlier release did unasked, from a run.json."""
    given = dict(flatten(asked.model_dump(mode="json", exclude_defaults=True)))
    unset = (each for each in implied if given.get(each["key"]) in (None, each["was"]))
    return asked.override({each["key"]: each["now"] for each in unset})


def first_change(stored: Experiment, asked: Experiment, *affects: Affects) -> str | None:
    """Returns a key of these kinds that differs, and that either experiment's algorithm reads."""
    before, after = (dict(flatten(settings_affecting(each, *affects))) for each in (stored, asked))
    ignored = stored.algorithm.unused_keys() & asked.algorithm.unused_keys()
    if stored.evaluation.outputs is None:  # it can only supply what the run wasn't told
        ignored.add("evaluation.outputs")
    if {*asked.evaluation.metrics} <= {*stored.evaluation.metrics}:  # a metric may be dropped
        ignored.add("evaluation.metrics")
    changed = [k for k in before | after if before.get(k) != after.get(k) and k not in ignored]
    # Where empty `args` gained or lost a key, that key says more.
    return min(changed, key=lambda key: {} in (before.get(key), after.get(key)), default=None)
