"""The defaults that depend on other settings."""

from auxfed.config.experiment import Experiment
from auxfed_common.settings.base import is_reference

_DEFAULT_STEPS = 10


def data_seed(experiment: Experiment) -> int:
    """Returns the seed that decides which data is generated or held out, and who holds the rest."""
    return experiment.seed if experiment.partition.seed is None else experiment.partition.seed


def is_about_drift(experiment: Experiment) -> bool:
    """Returns whether f is the mean of the h_i, so that a correction is only for drift."""
    return (experiment.target.kind, experiment.helper.kind) == ("average", "own")


def corrects_moves_by_default(experiment: Experiment) -> bool:
    is_auxmom = experiment.algorithm.name == "auxmom" and experiment.local.lr != "auto"
    return is_auxmom and experiment.local.optimizer != "sgd" and is_about_drift(experiment)


def with_stream(experiment: Experiment) -> Experiment:
    """Gives packed text its default sampling. DP-SGD draws its own batches."""
    if "sampling" in experiment.local.model_fields_set or experiment.privacy.protects == "example":
        return experiment
    return experiment.override({"local.sampling": "stream"})


def with_defaults(experiment: Experiment) -> Experiment:
    """Fills them in. A schedule's length is fixed, so that extending a run keeps its past."""
    if (
        corrects_moves_by_default(experiment)
        and "form" not in experiment.algorithm.model_fields_set
    ):
        experiment = experiment.override({"algorithm.form": "moves"})
    if is_reference(experiment.local.optimizer) and "lr" not in experiment.local.model_fields_set:
        experiment = experiment.override({"local.lr": "own"})
    if experiment.data.source == "text":
        experiment = with_stream(experiment)
    algorithm, local, outer = experiment.algorithm, experiment.local, experiment.outer
    cohort, privacy = experiment.cohort, experiment.privacy
    unweighted = privacy.protects == "client" or experiment.aggregation.is_robust
    by_chance = privacy.protects and not (experiment.asynchrony.is_on or cohort.extra)
    return experiment.override({
        "cohort.sampling": cohort.sampling or ("poisson" if by_chance else "uniform"),
        "cohort.weighting": "uniform" if unweighted else cohort.weighting,
        "privacy.rounds": privacy.rounds or (experiment.rounds if privacy.epsilon else None),
        **{f"algorithm.{key}": value for key, value in algorithm.declared_defaults().items()},
        "partition.seed": data_seed(experiment),
        "local.steps": local.steps or (None if local.epochs else _DEFAULT_STEPS),
        "local.schedule.rounds": local.schedule.rounds or experiment.rounds,
        "outer.schedule.rounds": outer.schedule.rounds or experiment.rounds,
        "outer.alpha": outer.alpha or (0.01 if outer.is_adaptive else 1.0),
    })  # fmt: skip
