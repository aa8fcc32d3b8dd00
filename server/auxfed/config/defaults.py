"""The defaults that depend on other settings."""

from auxfed.config.experiment import Experiment

_DEFAULT_STEPS = 10


def data_seed(experiment: Experiment) -> int:
    """Decides which data is generated, which is held out, and who holds the rest."""
    return experiment.seed if experiment.partition.seed is None else experiment.partition.seed


def with_defaults(experiment: Experiment) -> Experiment:
    """A schedule's length is fixed here, so that extending a run doesn't change its past."""
    algorithm, local, outer = experiment.algorithm, experiment.local, experiment.outer
    adaptive = outer.optimizer in ("adam", "yogi", "adagrad")
    # a = 1 did best in experiments/cross-*.yaml, but would leave the others no momentum to keep.
    memoryless = (algorithm.name, algorithm.form) == ("auxmom", "per_client")
    return experiment.override({
        "algorithm.a": algorithm.a or (1.0 if memoryless else 0.7),
        "partition.seed": data_seed(experiment),
        "local.steps": local.steps or (None if local.epochs else _DEFAULT_STEPS),
        "local.schedule.rounds": local.schedule.rounds or experiment.rounds,
        "outer.schedule.rounds": outer.schedule.rounds or experiment.rounds,
        "outer.alpha": outer.alpha or (0.01 if adaptive else 1.0),
    })  # fmt: skip
