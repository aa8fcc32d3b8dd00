"""Building an experiment's algorithm from its settings."""

import inspect
import math

from torch import Tensor

from aux_opt import Algorithm, Costs, Probe, Vectors, algorithms
from aux_opt.algorithms.auxmom import AsynchronousAuxMOM, SharedAuxMOM
from aux_opt.algorithms.fednova import FedNova
from auxfed.config.experiment import Experiment
from auxfed.preparation.misspellings import refuse_misspellings
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.workers.hook_memory import copied
from auxfed_client.workers.hooks import Hooks, is_built_in, named, overrides
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError
from auxfed_common.settings.algorithm import LOCAL, AlgorithmSettings
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference


def build_algorithm(
    experiment: Experiment, given: Algorithm | None = None, is_new: bool = True
) -> Algorithm:
    """Returns the algorithm. Whatever its constructor draws at random follows from the seed.

    Only a run that `is_new` is refused for a hook that would never be called.
    """
    settings, local = experiment.algorithm, experiment.local
    seed_globals(derive(experiment.seed, Purpose.HOOKS))
    if given is not None:
        algorithm = given
    elif is_reference(settings.name):
        algorithm = Reference("algorithm.name", settings.name, settings.args)()
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm.name: {settings.name} must subclass aux_opt.Algorithm")
        _refuse_unreached_keys(algorithm, settings)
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
    _check_declarations(algorithm)
    if is_new:
        refuse_misspellings("algorithm", algorithm, Algorithm)
        _refuse_idle_hooks(algorithm)
    if isinstance(algorithm, FedNova) and (local.optimizer, local.momentum) != (
        "sgd",
        algorithm.rho,
    ):
        raise InputError(
            f"local.momentum: {settings.name} counts the steps of SGD with a momentum of "
            f"{algorithm.rho:g}, and the clients take those of {local.optimizer} with "
            f"{local.momentum:g}"
        )
    if type(algorithm) is SharedAuxMOM and experiment.asynchrony.is_on:
        assert algorithm.probe and algorithm.probe.batch_size
        return AsynchronousAuxMOM(algorithm.a, probe_batch_size=algorithm.probe.batch_size)
    return algorithm


def first_state(name: str, job: Job, x: Tensor) -> Vectors:
    """Returns what `start` does. A built-in algorithm refuses a model there, with a ValueError.

    It also notes the algorithm's attributes in the job, as the rounds will find them.
    """
    algorithm = job.algorithm
    with Hooks(algorithm, job.layout, job.seed, round=0).running("start"):
        try:
            state = named("the first state", algorithm.start(x))
        except ValueError as error:
            if not is_built_in(algorithm):
                raise
            raise InputError(f"algorithm: {name}: {error}") from None
    job.attributes.first = None if is_built_in(algorithm) else copied(vars(algorithm))
    return state


def _check_declarations(algorithm: Algorithm) -> None:
    if algorithm.probe and not isinstance(algorithm.probe, Probe):
        raise InputError("algorithm: its probe must be an aux_opt.Probe, or None")
    if not isinstance(costs := algorithm.costs, Costs):
        raise InputError("algorithm: its costs must be an aux_opt.Costs")
    counts = costs.uploads or 0, costs.gradients_per_step, costs.free_steps
    if not all(0 <= count < math.inf for count in counts):
        raise InputError(f"algorithm: its costs must be finite and not negative, unlike {costs}")
    if isinstance(kept := algorithm.client_state, str) and len(kept) > 1:
        raise InputError(f"algorithm: client_state is a tuple of names, as in ({kept!r},)")


def _refuse_idle_hooks(algorithm: Algorithm) -> None:
    """Refuses a hook or an attribute that does nothing without another."""
    kind = type(algorithm)
    owners = [algorithm, *kind.__mro__[: kind.__mro__.index(Algorithm)]]
    if overrides(algorithm, "probe_at") and not any("probe" in vars(each) for each in owners):
        raise InputError(
            f"algorithm: {kind.__name__} has probe_at, which is called only for a probe. Give it "
            "one, as in probe = Probe()"
        )
    if algorithm.keeps_own_model and not overrides(algorithm, "take_steps"):
        raise InputError(
            f"algorithm: {kind.__name__} keeps a model on each client, which nothing would train. "
            "Give it a take_steps that calls local.descend(own_model=True)"
        )


def _refuse_unreached_keys(algorithm: Algorithm, settings: AlgorithmSettings) -> None:
    """Refuses a built-in algorithm's key, if the user's class has another value under its name."""
    changed = settings.model_dump(
        exclude_defaults=True, exclude={"name", "a", "args", "probe_clients", *settings.args}
    )
    parameters = inspect.signature(type(algorithm)).parameters
    for key in sorted(changed.keys() & parameters.keys()):
        if changed[key] != parameters[key].default:
            raise InputError(
                f"algorithm.{key}: it doesn't reach {settings.name}, whose own {key} is "
                f"{parameters[key].default!r}. Set algorithm.args.{key} to the value that it needs"
            )
