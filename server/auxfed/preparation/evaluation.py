"""Which metrics a run has, whether they fit it, and which of them selects the best weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from auxfed.coordinator.selection import Goal
from auxfed_client.model.metrics import load_metrics, record_name
from auxfed_client.model.network import Network
from auxfed_client.workers.evaluation import ModelState, Slice, evaluate
from auxfed_client.workers.job import Job
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.training import EvaluationSettings

log = logging.getLogger("auxfed")

_TRIED_EXAMPLES = 8


def metric_names(settings: EvaluationSettings, classifies: bool) -> tuple[str, ...]:
    """Returns the metrics of held-out examples: accuracy if it applies, and those asked for."""
    if "accuracy" in settings.metrics and not classifies:
        raise InputError(
            "evaluation.metrics: accuracy needs scores for the targets' classes. Under loss: "
            "model, a sequence has token_accuracy"
        )
    own = [name for name in settings.metrics if name not in ("grad_norm", "drift", "accuracy")]
    taken = {"loss"}
    for name in own:
        if (short := record_name(name)) in taken:
            raise InputError(f"evaluation.metrics: test_{short} is taken. Rename or remove {name}")
        taken.add(short)
    return ("accuracy", *own) if classifies else tuple(own)


def with_metrics(
    settings: EvaluationSettings,
    job: Job,
    network: Network,
    held_out: Mapping[str, NDArray[np.float64]],
) -> Job:
    """Returns the job with the metrics that fit it."""
    check_metrics(job, network, held_out)
    return job


def check_metrics(job: Job, network: Network, held_out: Mapping[str, NDArray[np.float64]]) -> None:
    """Tries the metrics that aren't means over examples, on a few held-out ones."""
    metrics = load_metrics(job.metrics)
    whole = tuple(name for name in job.metrics if not metrics[record_name(name)].by_example)
    for split, weights in held_out.items() if whole else ():
        if np.ptp(weights[weights > 0]):
            raise InputError(
                f"evaluation.metrics: {whole[0]} can't weigh each {split} example by its label, as "
                "target.kind: client does. Give the client its own, with partition.test_fraction"
            )
        examples = job.data.splits()[split]
        values = examples.target_values() if examples.form.padded_targets else None
        if values is not None and (values.is_floating_point() or {"mae", "r2"} & {*whole}):
            raise InputError(
                f"evaluation.metrics: the targets have unequal lengths, and {whole[0]} would count "
                "their padding"
            )
        model, count = ModelState(0, network.weights(), network.buffers()), len(weights)
        indices = np.arange(min(count, _TRIED_EXAMPLES))
        worker = Worker(replace(job, metrics=whole, engine="loop"), "cpu", network)
        evaluate(worker, model, Slice(split, indices, np.ones(len(indices)))).values(metrics)
        network.load_buffers(model.buffers)
        worker.begin(training=True)


def check_own_examples(settings: EvaluationSettings, job: Job) -> None:
    """Says so if clients are to be scored one by one, and have nothing to be scored on."""
    own, advice = job.data.own_held_out(), "Set partition.test_fraction, or give each a test set"
    if settings.fine_tune_steps and not own:
        raise InputError(f"evaluation.fine_tune_steps: no client has examples to score. {advice}")
    if settings.by_client and "test" not in own and job.data.test is not None:
        log.warning("The clients' own models aren't tested, as none has test examples. %s.", advice)


def goal_of(settings: EvaluationSettings, job: Job) -> Goal | None:
    """Returns what picks the best weights, if anything does."""
    if not (settings.select or settings.patience):
        if settings.better:
            raise InputError("evaluation.better is set, but evaluation.select isn't")
        return None
    key, asked = "select" if settings.select else "patience", settings.select or "loss"
    metrics = load_metrics(job.metrics)
    prefixes = ["personal_validation_"] if settings.by_client else []
    prefixes += [] if job.personal.width else ["validation_"]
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
    if job.data.validation is None:
        raise InputError(f"evaluation.{key}: it needs data.validation_fraction")
    higher = settings.better == "higher" if settings.better else metrics[name].higher_is_better
    if higher is None:
        raise InputError(f"evaluation.better: say whether a higher or a lower {name} is better")
    records = [prefix + name for prefix in prefixes]
    return Goal(asked if asked in records else records[0], higher, settings.patience)
