"""The defaults that depend on other settings."""

from auxfed.config.experiment import Experiment
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.pipeline import MOST_CORRELATED_ROUNDS

_DEFAULT_STEPS = 10
_PROBE_SHARE = 0.2
_COMPRESSED_GOSSIP_RATE = 0.3


def data_seed(experiment: Experiment) -> int:
    """Returns the seed that decides which data is generated or held out, and who holds the rest."""
    return experiment.seed if experiment.partition.seed is None else experiment.partition.seed


def is_about_drift(experiment: Experiment) -> bool:
    """Returns whether f is the mean of the h_i, so that a correction is only for drift."""
    return (experiment.target.kind, experiment.helper.kind) == ("average", "own")


def _default_form(experiment: Experiment) -> str | None:
    """Returns AuxMOM's form, where per_client would harm the run."""
    is_auxmom = experiment.algorithm.name == "auxmom" and experiment.local.lr != "auto"
    if not (is_auxmom and is_about_drift(experiment)):
        return None
    if experiment.local.optimizer != "sgd":
        return "moves"
    return "undo" if experiment.privacy.protects == "client" else None


def _with_privacy_defaults(experiment: Experiment) -> Experiment:
    """Fills in private AuxMOM's probe, and the matrix of correlated noise."""
    algorithm, privacy, found = experiment.algorithm, experiment.privacy, dict[str, object]()
    rounds = privacy.rounds or experiment.rounds
    if privacy.epsilon or privacy.noise != "independent":
        found["rounds"] = rounds
    if (algorithm.name, algorithm.form, privacy.protects) == ("auxmom", "undo", "client"):
        assert privacy.clip
        local = experiment.local
        span = local.nominal_lr * max(local.work, default=_DEFAULT_STEPS)
        found["probe_clip"] = privacy.probe_clip or min(max(privacy.clip / span / 2, 1e-18), 1e18)
        if privacy.probe_noise_multiplier is None:
            found["probe_share"] = privacy.probe_share or _PROBE_SHARE
    if privacy.noise != "independent" and max(rounds, experiment.rounds) > MOST_CORRELATED_ROUNDS:
        raise InputError(
            f"privacy.noise: correlated noise is for runs of {MOST_CORRELATED_ROUNDS:,} rounds "
            "or fewer"
        )
    if privacy.noise == "banded":
        found["bands"] = privacy.bands or min(privacy.separation or 1, MOST_CORRELATED_ROUNDS)
        found["separation"] = privacy.separation or privacy.bands
    if privacy.noise == "blt" and not privacy.blt_decays:
        from aux_opt.pipeline.correlation import best_blt  # it imports torch

        best = best_blt(rounds, privacy.separation)
        found |= {"blt_decays": [*best.decays], "blt_scales": [*best.scales]}
    return experiment.override({f"privacy.{key}": value for key, value in found.items()})


def with_stream(experiment: Experiment) -> Experiment:
    """Gives packed text its default sampling. DP-SGD draws its own batches."""
    if "sampling" in experiment.local.model_fields_set or experiment.privacy.protects == "example":
        return experiment
    return experiment.override({"local.sampling": "stream"})


def with_defaults(experiment: Experiment) -> Experiment:
    """Fills them in. A schedule's length is fixed, so that extending a run keeps its past."""
    if (form := _default_form(experiment)) and "form" not in experiment.algorithm.model_fields_set:
        experiment = experiment.override({"algorithm.form": form})
    if is_reference(experiment.local.optimizer) and "lr" not in experiment.local.model_fields_set:
        experiment = experiment.override({"local.lr": "own"})
    if experiment.data.source == "text":
        experiment = with_stream(experiment)
    if experiment.privacy.protects:
        experiment = _with_privacy_defaults(experiment)
    if experiment.topology.is_graph and not experiment.topology.gossip_rate:
        rate = _COMPRESSED_GOSSIP_RATE if experiment.compression.update.kind else 1.0
        experiment = experiment.override({"topology.gossip_rate": rate})
    algorithm, local, outer = experiment.algorithm, experiment.local, experiment.outer
    cohort, privacy = experiment.cohort, experiment.privacy
    unweighted = privacy.protects == "client" or experiment.aggregation.is_robust
    by_chance = privacy.protects and not (experiment.asynchrony.is_on or cohort.extra)
    return experiment.override({
        "cohort.sampling": cohort.sampling or ("poisson" if by_chance else "uniform"),
        "cohort.weighting": "uniform" if unweighted else cohort.weighting,
        **{f"algorithm.{key}": value for key, value in algorithm.declared_defaults().items()},
        "partition.seed": data_seed(experiment),
        "local.steps": local.steps or (None if local.epochs else _DEFAULT_STEPS),
        "local.schedule.rounds": local.schedule.rounds or experiment.rounds,
        "outer.schedule.rounds": outer.schedule.rounds or experiment.rounds,
        "outer.alpha": outer.alpha or (0.01 if outer.is_adaptive else 1.0),
    })  # fmt: skip
