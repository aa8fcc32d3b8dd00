"""Which metrics a run has, whether they fit it, and which of them selects the best weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from auxfed.evaluation.preflight import MetricPreflight
from auxfed.evaluation.selection import Goal
from auxfed_client.model.metrics import load_metrics, record_name
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.training import EvaluationSettings

log = logging.getLogger("auxfed")

_OF_CLASSES = {"auroc", "average_precision", "f1", "iou", "balanced_accuracy"}


def metric_names(settings: EvaluationSettings, classifies: bool, is_text: bool) -> tuple[str, ...]:
    """Returns the metrics to try: accuracy or perplexity if it may apply, and those asked for."""
    own = [name for name in settings.metrics if name not in ("grad_norm", "drift", "accuracy")]
    taken = {"loss"}
    for name in own:
        if (short := record_name(name)) in taken:
            raise InputError(f"evaluation.metrics: test_{short} is taken. Rename or remove {name}")
        taken.add(short)
    if is_text:
        own, classifies = [*dict.fromkeys(["perplexity", *own])], False
    tried = classifies or {*own} & _OF_CLASSES or settings.outputs or _asks_for_accuracy(settings)
    return ("accuracy", *own) if tried else tuple(own)


def _asks_for_accuracy(settings: EvaluationSettings) -> bool:
    return "accuracy" in (*settings.metrics, _selected(settings))


def _selected(settings: EvaluationSettings) -> str:
    return (settings.select or "").removeprefix("personal_").removeprefix("validation_")


def with_metrics(
    settings: EvaluationSettings,
    worker: Worker,
    plan: Plan,
    held_out: Mapping[str, NDArray[np.float64]],
) -> tuple[Problem, Plan]:
    """Returns the problem without an accuracy that would be wrong, and the outputs' meaning.

    A metric that was asked for, and would be wrong, is refused.
    """
    problem = worker.problem
    _check_whole_metrics(problem, held_out)
    splits = [*(split for split, _ in problem.data.own_held_out().values()), *held_out]
    names = problem.metrics
    labels = problem.loss.built_in == "cross_entropy" and problem.data.classes is not None
    if labels and names == ("accuracy",) and not settings.outputs:  # the likeliest class is plain
        return problem, plan
    with MetricPreflight(worker, plan, splits[-1] if splits else "train") as preflight:
        preflight.check_masks()
        plan = replace(plan, info=replace(plan.info, meaning=preflight.meaning()))
        for name in names if splits else ():
            try:
                preflight.check(name)
            except InputError as error:
                if name in settings.metrics or _selected(settings) == name:
                    raise
                log.info("%s isn't recorded. %s.", name.capitalize(), error)
                problem = replace(problem, metrics=tuple(n for n in problem.metrics if n != name))
    return problem, plan


def _check_whole_metrics(problem: Problem, held_out: Mapping[str, NDArray[np.float64]]) -> None:
    """Refuses examples that the metrics which aren't means over examples can't take."""
    metrics = load_metrics(problem.metrics)
    whole = tuple(name for name in problem.metrics if not metrics[record_name(name)].by_example)
    for split, weights in held_out.items() if whole else ():
        if np.ptp(weights[weights > 0]):
            raise InputError(
                f"evaluation.metrics: {whole[0]} can't weigh each {split} example by its label, as "
                "target.kind: client does. Give the client its own, with partition.test_fraction"
            )
        examples = problem.data.splits()[split]
        values = examples.target_values() if examples.form.padded_targets else None
        if values is not None and (values.is_floating_point() or {"mae", "r2"} & {*whole}):
            raise InputError(
                f"evaluation.metrics: the targets have unequal lengths, and {whole[0]} would count "
                "their padding"
            )


def check_own_examples(settings: EvaluationSettings, problem: Problem, on_graph: bool) -> None:
    """Says so if clients are to be scored one by one, and have nothing to be scored on."""
    own = problem.data.own_held_out()
    if on_graph and problem.data.test is not None:  # it is dealt out
        return
    advice = "Set partition.test_fraction, or give each a test set"
    if settings.fine_tune_steps and not own:
        raise InputError(f"evaluation.fine_tune_steps: no client has examples to score. {advice}")
    if settings.by_client and "test" not in own and problem.data.test is not None:
        log.warning("The clients' own models aren't tested, as none has test examples. %s.", advice)


def goal_of(settings: EvaluationSettings, problem: Problem) -> Goal | None:
    """Returns what picks the best weights, if anything does."""
    if not (settings.select or settings.patience):
        if settings.better:
            raise InputError("evaluation.better is set, but evaluation.select isn't")
        return None
    key, asked = "select" if settings.select else "patience", settings.select or "loss"
    metrics = load_metrics(problem.metrics)
    prefixes = ["personal_validation_"] if settings.by_client else []
    prefixes += [] if problem.personal.width else ["validation_"]
    name = asked
    if asked not in metrics:
        name = asked.removeprefix("personal_validation_").removeprefix("validation_")
    if name not in metrics:
        if asked.startswith(("test_", "train_", "personal_")) and name == asked:
            raise InputError(
                f"evaluation.select: {asked} isn't measured on validation examples, which alone "
                "may choose. Name the metric alone"
            )
        raise InputError(
            f"evaluation.select: {name!r} isn't among evaluation.metrics. "
            + suggestion(name, metrics)
        )
    if problem.data.validation is None:
        raise InputError(f"evaluation.{key}: it needs data.validation_fraction")
    higher = settings.better == "higher" if settings.better else metrics[name].higher_is_better
    if higher is None:
        raise InputError(f"evaluation.better: say whether a higher or a lower {name} is better")
    records = [prefix + name for prefix in prefixes]
    return Goal(asked if asked in records else records[0], higher, settings.patience)
