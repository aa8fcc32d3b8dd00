"""Building an experiment's compressors, rule and attack, and routing each channel through them."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from aux_opt import Algorithm, Attack, Channel, Compressor, Rule
from aux_opt.pipeline import ATTACKS, COMPRESSORS, RULES, attacks, compressors, rules
from aux_opt.pipeline.rules import Defence
from auxfed.config.experiment import Experiment
from auxfed.coordinator.population import Roles
from auxfed.preparation.misspellings import refuse_misspellings
from auxfed.preparation.roles import named_client
from auxfed_client.data.limits import check_size
from auxfed_client.data.names import described
from auxfed_client.data.partition import Indices
from auxfed_client.model.buffers import float_buffers
from auxfed_client.randomness import Purpose, derive, generator, seed_globals
from auxfed_client.workers.hook_memory import Attributes, copied
from auxfed_client.workers.hooks import collected_names, errors_of, is_built_in, overrides
from auxfed_client.workers.job import Job
from auxfed_client.workers.pipeline import (
    CheckedDefence,
    Compression,
    Pipeline,
    Route,
    encoded_bytes,
)
from auxfed_common.errors import InputError, user_errors
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.pipeline import AggregationSettings, AttackSettings, CompressorSettings
from auxfed_common.usercode import Reference

Part = TypeVar("Part")

_BUILT_IN: dict[type, tuple[ModuleType, Mapping[str, str]]] = {
    Compressor: (compressors, COMPRESSORS),
    Rule: (rules, RULES),
    Attack: (attacks, ATTACKS),
}


def build_pipeline(experiment: Experiment, job: Job, roles: Roles) -> Pipeline:
    """Returns the run's pipeline, without privacy, or refuses settings that make no sense."""
    seed_globals(derive(experiment.seed, Purpose.HOOKS))
    algorithm, channels = job.algorithm, _channels(experiment, job.algorithm)
    compressions = {key: _compression(key, each, job) for key, each in experiment.compression}
    if not job.size and (section := _in_use(experiment)):
        raise InputError(f"{section}: all the weights are personal, so no message is sent")
    _check_unsent_steps(experiment, job)
    attack, defence = _attack(experiment.attack, job), _defence(experiment.aggregation)

    def route(kind: str, size: int, sent: bool = True) -> Route:
        if not sent:
            return Route(size, kind)
        return Route(
            size,
            kind,
            attack=attack,
            attack_attributes=_attributes("attack.kind", attack, "Use only corrupt's arguments"),
            compression=compressions.get(kind),
            defence=defence,
        )

    # Where a server could take the steps, the moves are no message.
    sent, routes = algorithm.costs.uploads != 0, dict[str, Route]()
    for name, channel in channels.items():
        size = 1 if channel.kind == "number" else channel.size or job.size
        first = channel.kind == "update" and not any(each.counted for each in routes.values())
        collected = name in collected_names(algorithm)
        routes[name] = replace(route(channel.kind, size, sent), counted=first, collected=collected)
    probe = route("probe", job.size, algorithm.probe is not None and roles.target != "server")
    if roles.target == "client":  # there is one row, and it is honest
        probe = replace(probe, attack=None, defence=None)
    floats = sum(buffer.numel() for buffer in float_buffers(job.shared_buffers).values())
    has_probes = algorithm.probe or any(c.kind == "probe" for c in channels.values())
    pipeline = Pipeline(
        routes,
        probe,
        buffers=route("buffers", floats) if floats and (attack or defence) else None,
        message=compressions["probe"] if has_probes else None,
        broadcast=compressions["broadcast"],
        attack=attack,
        attackers=_attackers(experiment, job, roles),
    )
    updates = [*routes.values(), *filter(None, [pipeline.buffers])]
    _check_rows(experiment, job, roles, roles.cohort_size, updates)
    points = algorithm.probe.points if algorithm.probe else 0
    _check_rows(experiment, job, roles, roles.probe_size, [probe] * points)
    return pipeline


def _channels(experiment: Experiment, algorithm: Algorithm) -> Mapping[str, Channel]:
    """Returns what the algorithm's clients send, or nothing if its `upload` hides that."""
    name, channels = experiment.algorithm.name, algorithm.channels
    if not isinstance(channels, Mapping):
        raise InputError(f"algorithm: {name}'s channels must be a dictionary of aux_opt.Channel")
    if overrides(algorithm, "upload"):
        if channels or overrides(algorithm, "send"):
            raise InputError(
                f"algorithm: {name} has {'channels' if channels else 'send'}, so it must override "
                "send, not upload, which would take its place"
            )
        if section := _in_use(experiment):
            raise InputError(
                f"{section}: {name} overrides upload, which sums before anything can come between. "
                "Declare its channels, and override send instead"
            )
        return {}
    channels = channels or {"delta": Channel()}
    for key, channel in channels.items():
        known = isinstance(channel, Channel) and channel.kind in ("update", "probe", "number")
        if not known or key in ("share", "g_f") or not str(key).isidentifier():
            raise InputError(
                f"algorithm: its channels[{key!r}] must be an aux_opt.Channel of kind update, "
                "probe or number, under an identifier other than share and g_f"
            )
    _check_collected(experiment, collected_names(algorithm), channels)
    return channels


def _check_collected(
    experiment: Experiment, collected: frozenset[str], channels: Mapping[str, Channel]
) -> None:
    name = experiment.algorithm.name
    if unknown := collected - channels.keys():
        raise InputError(
            f"algorithm: {name} collects {min(unknown)!r}, which isn't one of its channels, "
            f"{sorted(channels)}. Declare it in `channels`"
        )
    if collected and experiment.privacy.protects == "client":
        raise InputError(
            f"privacy: {name} collects each client's row of {min(collected)!r}, and client-level "
            "noise covers only their sum. Use privacy.level: example"
        )
    if collected and experiment.aggregation.is_robust:
        raise InputError(
            f"aggregation.rule: {name} collects the rows of {min(collected)!r} and combines them "
            "itself, so the rule would never see them. Set it to mean"
        )


def _check_unsent_steps(experiment: Experiment, job: Job) -> None:
    """Refuses `Costs(uploads=0)` where it would spare real updates their compressor or rule."""
    costs, steps = job.algorithm.costs, job.algorithm.steps
    if costs.uploads != 0 or (steps and steps <= costs.free_steps):
        return
    used = {
        "compression.update": experiment.compression.update.kind,
        "aggregation.rule": experiment.aggregation.is_robust,
        "attack.kind": experiment.attack.kind,
    }
    if key := next((key for key, value in used.items() if value), None):
        raise InputError(
            f"{key}: the costs of {experiment.algorithm.name} say that its clients upload nothing, "
            "so there is no update to apply it to. Leave `uploads` out of its Costs"
        )


def _in_use(experiment: Experiment) -> str | None:
    """Returns the first section that does something to the clients' messages."""
    in_use = {
        "privacy": experiment.privacy.protects == "client",
        "compression": any(each.kind for _, each in experiment.compression),
        "aggregation": experiment.aggregation.is_robust,
        "attack": experiment.attack.kind,
    }
    return next((section for section, used in in_use.items() if used), None)


def _build(base: type[Part], key: str, name: str, args: Mapping[str, Any], **keys: Any) -> Part:
    """Makes a built-in class or the user's, from `args` and from those `keys` that it takes."""
    section, (module, built_in) = key.rpartition(".")[0], _BUILT_IN[base]
    kind = Reference(key, name).load() if is_reference(name) else getattr(module, built_in[name])
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{key}: {name} must subclass aux_opt.{base.__name__}")
    if inspect.isabstract(kind):
        missing = " and ".join(sorted(kind.__abstractmethods__))  # type: ignore[attr-defined]
        raise InputError(f"{key}: {name} must define {missing}")
    parameters = inspect.signature(kind).parameters
    values = {k: v for k, v in keys.items() if k in parameters and v is not None} | dict(args)
    for needed in keys.keys() & parameters.keys() - values.keys():
        if parameters[needed].default is inspect.Parameter.empty:
            raise InputError(f"{section}.{needed}: {name} needs it")
    try:
        inspect.signature(kind).bind(**values)
        if not is_reference(name):
            return kind(**{k: _as_declared(parameters[k], v) for k, v in values.items()})
    except (TypeError, ValueError) as error:
        raise InputError(f"{section}: {name}: {error}") from None
    with user_errors(f"by {name}"):
        made = kind(**values)
    refuse_misspellings(key, made, base)
    return made


def _attributes(key: str, part: object, advice: str) -> Attributes:
    """Notes a user's part's attributes, as the rounds will find them."""
    return Attributes(
        key, advice, None if part is None or is_built_in(part) else copied(vars(part))
    )


def _as_declared(parameter: inspect.Parameter, value: Any) -> Any:
    """Returns a built-in class's setting, if it is the kind of number that the class declares."""
    if type(value) not in (int, parameter.annotation) or not math.isfinite(value):
        wanted = "a whole number" if parameter.annotation is int else "a number"
        raise ValueError(f"its {parameter.name} must be {wanted}, not {value!r}")
    return value


def _compression(key: str, settings: CompressorSettings, job: Job) -> Compression | None:
    if settings.kind is None:
        return None
    keys = {"fraction": settings.fraction, "bits": settings.bits}
    made = _build(Compressor, f"compression.{key}.kind", settings.kind, settings.args, **keys)  # type: ignore[type-abstract]
    advice = f"For what it leaves out, set compression.{key}.error_feedback"
    attributes = _attributes(f"compression.{key}.kind", made, advice)
    compression = Compression(made, settings.error_feedback, attributes)
    if encoded_bytes(compression, job.size, job.model.dtype) < 0:
        raise InputError(f"compression.{key}.kind: {settings.kind}'s encoded_bits is negative")
    return compression


def _defence(settings: AggregationSettings) -> Defence | None:
    if not settings.is_robust:
        return None
    rule = _build(Rule, "aggregation.rule", settings.rule, settings.args)  # type: ignore[type-abstract]
    f = settings.tolerate
    if f is None:
        f = 1 if rule.reads_f or settings.before == "nnm" else 0
    attributes = _attributes("aggregation.rule", rule, "Set remembers, and read `previous`")
    return CheckedDefence(rule, f, settings.before, settings.bucket_size, attributes)


def _attack(settings: AttackSettings, job: Job) -> Attack | None:
    if settings.kind is None:
        return None
    attack = _build(Attack, "attack.kind", settings.kind, settings.args)
    if settings.scale is not None:
        attack.scale = settings.scale
    examples, classes = job.data.train, len(job.data.classes or ())
    if isinstance(attack, attacks.LabelFlip | attacks.Backdoor) and classes < 2:
        raise InputError(f"attack.kind: {settings.kind} needs a class label for each example")
    if isinstance(attack, attacks.Backdoor):
        first = job.scaling(examples.take(torch.zeros(1, dtype=torch.int64))[0])
        if not (examples.form.plain_inputs and first.is_floating_point() and first.ndim > 1):
            raise InputError(
                "attack.kind: backdoor stamps pixels or features. For other inputs, subclass "
                "aux_opt.Attack with a trigger of your own"
            )
        if not 0 <= attack.label < classes:
            raise InputError(f"attack.args.label: the classes are numbered 0 to {classes - 1}")
    return attack


def _attackers(experiment: Experiment, job: Job, roles: Roles) -> Indices:
    """Returns the attackers. Those of a smaller fraction are among those of a larger."""
    settings, ids = experiment.attack, roles.population.ids
    if settings.kind is None:
        return ids[:0]
    if settings.clients is not None:
        listed = {named_client("attack.clients", client, job) for client in settings.clients}
        if outside := sorted(listed - set(ids.tolist())):
            client = described(outside[0], job.data.names)
            raise InputError(f"attack.clients: {client} isn't a client that takes steps")
        return np.array(sorted(listed), np.int64)
    count = math.floor((settings.fraction or 0) * len(ids) + 0.5)
    if settings.fraction and not count:
        raise InputError(
            f"attack.fraction: {settings.fraction:g} of {len(ids):,} clients is nobody"
        )
    return np.sort(generator(experiment.seed, Purpose.ATTACK).permutation(ids)[:count])


def _check_rows(
    experiment: Experiment, job: Job, roles: Roles, size: int, routes: list[Route]
) -> None:
    """Refuses `size` clients, if they are too few for the rule, or too many to hold."""
    settings = experiment.aggregation
    for defence in (route.defence for route in routes if route.defence):
        with errors_of(defence.rule, "by the rule's least_rows"):
            least = defence.least_rows(defence.f)
        if size < least:
            after = f" after {settings.before}" if settings.before else ""
            raise InputError(
                f"aggregation.tolerate: {settings.rule}{after} needs {least:,} clients in a round "
                f"to tolerate {defence.f:,}, and the cohort is {size:,}"
            )
    if roles.population.poisson:
        size = min(len(roles.population), math.ceil(size + 6 * math.sqrt(size)))
    ruled = sum(route.size for route in routes if route.defence or route.collected)
    seen = sum(route.size for route in routes if route.attack and route.attack.omniscient)
    if ruled or seen:
        distances = 8 * size**2 if settings.before == "nnm" or "krum" in settings.rule else 0
        key = "aggregation.rule" if settings.is_robust else "algorithm" if ruled else "attack.kind"
        check_size(
            size * (ruled + seen) * job.model.dtype.itemsize + distances,
            f"{key}: it needs every client's message at once, and {size:,} of them",
            "Use a smaller cohort.size, or fewer trainable weights",
        )
