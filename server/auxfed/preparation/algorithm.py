"""Building an experiment's algorithm from its settings."""

import difflib
import inspect
import logging

from torch import Tensor

from aux_opt import Algorithm, Costs, Probe, Vectors, algorithms
from aux_opt.algorithms.auxmom import AsynchronousAuxMOM, SharedAuxMOM
from auxfed.config.experiment import Experiment
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.workers.hooks import Hooks, is_built_in
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError
from auxfed_common.settings.algorithm import LOCAL, AlgorithmSettings
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference

log = logging.getLogger("auxfed")


def build_algorithm(experiment: Experiment, given: Algorithm | None = None) -> Algorithm:
    """Returns the algorithm. Whatever its constructor draws at random follows from the seed."""
    settings, local = experiment.algorithm, experiment.local
    seed_globals(derive(experiment.seed, Purpose.HOOKS))
    if given is not None:
        algorithm = given
    elif is_reference(settings.name):
        algorithm = Reference("algorithm.name", settings.name, settings.args)()
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm.name: {settings.name} must subclass aux_opt.Algorithm")
        _warn_of_ignored_keys(algorithm, settings)
    else:
        kind = algorithms.load(settings.name, settings.form)
        if kind is SharedAuxMOM and experiment.asynchrony.is_on:
            kind = AsynchronousAuxMOM
        values = dict(settings) | {f"{LOCAL}{key}": value for key, value in local}
        names = inspect.signature(kind).parameters
        if unknown := names.keys() - values.keys():
            raise InputError(
                f"algorithm.{min(unknown)}: {kind.__name__} needs it, and gives it no default. "
                f"A name that starts with {LOCAL} must be a key of the local section"
            )
        try:
            algorithm = kind(**{name: values[name] for name in names})
        except ValueError as error:
            raise InputError(f"algorithm: {settings.name}: {error}") from None
    if algorithm.probe and not isinstance(algorithm.probe, Probe):
        raise InputError("algorithm: its probe must be an aux_opt.Probe, or None")
    if not isinstance(algorithm.costs, Costs):
        raise InputError("algorithm: its costs must be an aux_opt.Costs")
    if isinstance(kept := algorithm.client_state, str) and len(kept) > 1:
        raise InputError(f"algorithm: client_state is a tuple of names, as in ({kept!r},)")
    _warn_of_misspellings(algorithm)
    return algorithm


def first_state(name: str, job: Job, x: Tensor) -> Vectors:
    """Returns what `start` does. A built-in algorithm refuses a model there, with a ValueError."""
    with Hooks(job.algorithm, job.layout, job.seed, round=0).running("start"):
        try:
            return job.algorithm.start(x)
        except ValueError as error:
            if not is_built_in(job.algorithm):
                raise
            raise InputError(f"algorithm: {name}: {error}") from None


def _warn_of_ignored_keys(algorithm: Algorithm, settings: AlgorithmSettings) -> None:
    """Warns of a built-in algorithm's key that is set, where the user's class has one so named."""
    changed = settings.model_dump(
        exclude_defaults=True, exclude={"name", "a", "args", *settings.args}
    )
    for key in sorted(changed.keys() & inspect.signature(type(algorithm)).parameters.keys()):
        log.warning(
            "algorithm.%s doesn't reach %s. Set algorithm.args.%s.", key, settings.name, key
        )


def _warn_of_misspellings(algorithm: Algorithm) -> None:
    """Warns of a name that is close to a hook's or an attribute's that isn't overridden."""
    subclasses = (kind for kind in type(algorithm).__mro__ if kind not in Algorithm.__mro__)
    own = {name for owner in (algorithm, *subclasses) for name in vars(owner)}
    inherited = [n for n in vars(Algorithm) if n not in {*own, "context"} and n[0] != "_"]
    for name in sorted(name for name in own - vars(Algorithm).keys() if name[0] != "_"):
        is_method = callable(getattr(type(algorithm), name, None))
        alike = [each for each in inherited if callable(getattr(Algorithm, each)) == is_method]
        cutoff = 0.8 if is_method else 0.9  # `step` and `cost` are ordinary attributes
        for meant in difflib.get_close_matches(name.lower(), alike, n=1, cutoff=cutoff):
            kind = type(algorithm).__name__
            log.warning("%s has %s, which auxfed never uses. Did you mean %s?", kind, name, meant)
