"""Building an experiment's algorithm from its settings."""

import difflib
import inspect
import logging

from aux_opt import Algorithm, Costs, Probe, algorithms
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_common.errors import InputError
from auxfed_common.settings.algorithm import LOCAL, AlgorithmSettings
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.training import LocalSettings
from auxfed_common.usercode import Reference

log = logging.getLogger("auxfed")


def build_algorithm(settings: AlgorithmSettings, local: LocalSettings, seed: int) -> Algorithm:
    """Returns the algorithm. Whatever its constructor draws at random follows from `seed`."""
    seed_globals(derive(seed, Purpose.HOOKS))
    if is_reference(settings.name):
        algorithm = Reference("algorithm.name", settings.name, settings.args)()
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm.name: {settings.name} must subclass aux_opt.Algorithm")
        _warn_of_ignored_keys(algorithm, settings)
    else:
        kind = algorithms.load(settings.name, settings.form)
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
    inherited = [name for name in vars(Algorithm) if name not in own and name[0] != "_"]
    for name in sorted(name for name in own - vars(Algorithm).keys() if name[0] != "_"):
        is_method = callable(getattr(type(algorithm), name, None))
        alike = [each for each in inherited if callable(getattr(Algorithm, each)) == is_method]
        cutoff = 0.8 if is_method else 0.9  # `step` and `cost` are ordinary attributes
        for meant in difflib.get_close_matches(name.lower(), alike, n=1, cutoff=cutoff):
            kind = type(algorithm).__name__
            log.warning("%s has %s, which auxfed never uses. Did you mean %s?", kind, name, meant)
