"""Building an experiment's algorithm from its settings."""

import inspect
import math
from collections.abc import Mapping

from torch import Tensor

from aux_opt import Algorithm, Channel, Costs, Probe, Vectors, algorithms
from aux_opt.algorithms.lora import FederatedLoRA
from aux_opt.algorithms.streaming import StreamingDiLoCo
from aux_opt.interface.algorithm import overrides
from auxfed.config.experiment import Experiment
from auxfed.preparation.misspellings import names_read, refuse_misspellings
from auxfed_client.hooks.memory import copied
from auxfed_client.hooks.running import Hooks, is_built_in
from auxfed_client.model.network import Network
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.workers.trial import Trial
from auxfed_common.errors import InputError
from auxfed_common.settings.algorithm import OTHER_SECTIONS, AlgorithmSettings
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference

_HOOKS = [name for name, member in vars(Algorithm).items() if inspect.isfunction(member)]
_CALLERS = {
    **dict.fromkeys(("probe_at", "broadcast", "aggregate"), "round"),
    **dict.fromkeys(("take_steps", "send"), "train"),
    "train_client": "take_steps",
}
"""The hook that calls each of these, unless it is overridden."""


def build_algorithm(
    experiment: Experiment, given: Algorithm | None = None, is_new: bool = True
) -> Algorithm:
    """Returns the algorithm. Whatever its constructor draws at random follows from the seed.

    Only a run that `is_new` is refused for a hook that would never be called.
    """
    settings, local = experiment.algorithm, experiment.local
    seed_globals(derive(experiment.seed, Purpose.HOOKS))
    if experiment.sync.is_on or experiment.lora.has_own_round:
        algorithm = _in_place_of_fedavg(experiment)
    elif given is not None:
        algorithm = given
    elif is_reference(settings.name):
        algorithm = Reference("algorithm.name", settings.name, settings.args)()
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm.name: {settings.name} must subclass aux_opt.Algorithm")
        _refuse_unreached_keys(algorithm, settings)
    else:
        kind = algorithms.load(settings.name, settings.form)
        values = dict(settings) | _other_settings(experiment)
        names = inspect.signature(kind).parameters
        if unknown := names.keys() - values.keys():
            raise InputError(
                f"algorithm.{min(unknown)}: {kind.__name__} needs it, and gives it no default. "
                "A name that starts with a section's, such as local_, must be one of its keys"
            )
        try:
            algorithm = kind(**{name: values[name] for name in names})
        except ValueError as error:
            raise InputError(f"algorithm: {settings.name}: {error}") from None
    _check_other_settings(algorithm, experiment)
    if algorithm.splits_steps and not (local.common_steps or algorithm.steps):
        key = "epochs" if local.epochs else "steps"
        raise InputError(
            f"local.{key}: {settings.name} divides a round's steps. Set local.steps to one number"
        )
    if is_new:
        refuse_misspellings("algorithm", algorithm, Algorithm)
        _refuse_idle_hooks(algorithm)
    check_declarations(algorithm)
    return algorithm.asynchronous() if experiment.asynchrony.is_on else algorithm


def _in_place_of_fedavg(experiment: Experiment) -> Algorithm:
    """Returns the algorithm that the section `sync` or `lora` asks for."""
    sync, lora, outer = experiment.sync, experiment.lora, experiment.outer
    steps = experiment.local.common_steps
    if sync.is_on and lora.has_own_round:
        raise InputError("sync, lora: Streaming DiLoCo takes the mean of adapters with one rank")
    if sync.is_on:
        if experiment.algorithm.name != "fedavg" or not steps:
            raise InputError(
                "sync: Streaming DiLoCo needs algorithm.name: fedavg, and local.steps as one number"
            )
        try:
            return StreamingDiLoCo(**dict(sync), local_steps=steps)
        except ValueError as error:
            raise InputError(str(error)) from None
    if experiment.algorithm.name != "fedavg":
        raise InputError("lora: its aggregate and its ranks need algorithm.name: fedavg")
    plain = (outer.optimizer, outer.alpha, outer.schedule.kind, outer.schedule.warmup)
    if lora.aggregate != "mean" and plain != ("lookahead", 1, "constant", 0):
        raise InputError(f"outer: lora.aggregate: {lora.aggregate} takes the outer step's place")
    return FederatedLoRA(lora.aggregate, lora.ranks)


def first_state(name: str, trial: Trial, network: Network, x: Tensor, clients: int) -> Vectors:
    """Returns what `start` does, and notes the algorithm's attributes as the rounds find them."""
    algorithm = trial.algorithm
    offers = {"model": lambda: network.module, "population": lambda: clients}
    if callable(getattr(algorithm, "upload", None)):
        raise InputError(
            f"algorithm: {name} has upload, which is never called. Declare its `channels`, and "
            "give a row for each client from `send`, as CHANGELOG.md shows"
        )
    with Hooks(algorithm, network.layout, trial.seed, round=0, offers=offers).running("start"):
        try:
            state = algorithm.start(x if is_built_in(algorithm) else x.clone())
        except ValueError as error:
            raise InputError(f"algorithm: {name}'s start: {error}") from None
        state = trial.stateful.first(state)
    check_declarations(algorithm)
    for buffer in {*algorithm.changed_buffers} - dict(network.live_buffers()).keys():
        raise InputError(f"algorithm: its changed_buffers has {buffer!r}, and the model doesn't")
    trial.attributes.first = None if is_built_in(algorithm) else copied(vars(algorithm))
    return state


def check_declarations(algorithm: Algorithm) -> None:
    """Refuses an attribute that isn't of the kind that `Algorithm` gives it."""
    probe = algorithm.probe
    costs = algorithm.costs
    channels = algorithm.channels
    kept = algorithm.client_state
    if isinstance(algorithm.collected, str):
        algorithm.collected = (algorithm.collected,)
    firsts = kept.values() if isinstance(kept, Mapping) else ()
    wanted = {
        "probe must be an aux_opt.Probe, or None": not probe or isinstance(probe, Probe),
        "costs must be an aux_opt.Costs, of numbers that are finite and not negative": (
            isinstance(costs, Costs) and all(0 <= n < math.inf for n in vars(costs).values())
        ),
        "channels must be a dictionary of aux_opt.Channel": isinstance(channels, Mapping),
        'client_state is a tuple of names, as in ("m",), or a dictionary of first values': (
            not (isinstance(kept, str) and len(kept) > 1)
            and all(isinstance(name, str) for name in kept)
            and all(isinstance(first, Tensor | float | int) for first in firsts)
        ),
        "public_fraction must be at least 0, and below 1": 0 <= algorithm.public_fraction < 1,
    }
    wanted |= {
        f"{hook} is a hook, and must be a method": callable(getattr(algorithm, hook))
        for hook in _HOOKS
    }
    for text, holds in wanted.items():
        if not holds:
            raise InputError(f"algorithm: its {text}")
    for key, channel in channels.items():
        known = isinstance(channel, Channel) and channel.kind in ("update", "probe", "number")
        if not known or key in ("share", "g_f", "buffers") or not str(key).isidentifier():
            raise InputError(
                f"algorithm: its channels[{key!r}] must be an aux_opt.Channel of kind update, "
                "probe or number, under an identifier other than share, g_f and buffers"
            )


def _other_settings(experiment: Experiment) -> dict[str, object]:
    """Returns the keys of other sections that a constructor may take, such as local_momentum."""
    sections = {prefix: getattr(experiment, prefix.rstrip("_")) for prefix in OTHER_SECTIONS}
    return {prefix + key: value for prefix in sections for key, value in sections[prefix]}


def _check_other_settings(algorithm: Algorithm, experiment: Experiment) -> None:
    """Refuses a built-in algorithm that was made for other settings than the run's."""
    built_in = (kind for kind in type(algorithm).__mro__ if kind.__module__.startswith("aux_opt."))
    settings = _other_settings(experiment)
    for name in inspect.signature(next(built_in)).parameters:
        if name in settings and getattr(algorithm, name) != settings[name]:
            raise InputError(
                f"{name.replace('_', '.', 1)}: {type(algorithm).__name__} was made for "
                f"{getattr(algorithm, name)}, and the run has {settings[name]}"
            )


def _refuse_idle_hooks(algorithm: Algorithm) -> None:
    """Refuses a hook or an attribute that does nothing without another."""
    kind = type(algorithm)
    owners = [algorithm, *kind.__mro__[: kind.__mro__.index(Algorithm)]]
    if overrides(algorithm, "probe_at") and not any("probe" in vars(each) for each in owners):
        raise InputError(
            f"algorithm: {kind.__name__} has probe_at, which is called only for a probe. Give it "
            "one, as in probe = Probe()"
        )
    if algorithm.keeps_own_model and not overrides(algorithm, "take_steps", "train", "round"):
        raise InputError(
            f"algorithm: {kind.__name__} keeps a model on each client, which nothing would train. "
            "Give it a take_steps that calls local.descend(own_model=True), or local.keep"
        )
    read = names_read(owners[1:])
    for hook, caller in _CALLERS.items():
        reached = {hook, caller, "train_each" if hook == "train_client" else hook} & read
        if overrides(algorithm, hook) and overrides(algorithm, caller) and not reached:
            raise InputError(
                f"algorithm: {kind.__name__} has {hook}, which its own {caller} never calls"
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
