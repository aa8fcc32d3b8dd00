"""Building an experiment's compressors, rule and attack, and routing each channel through them."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from aux_opt import Algorithm, Attack, Channel, Compressor, Rule
from aux_opt.pipeline import ATTACKS, COMPRESSORS, RULES, attacks, compressors, rules
from aux_opt.pipeline.privacy import Gaussian
from aux_opt.pipeline.rules import Defence
from auxfed.config.experiment import Experiment
from auxfed.network.population import Roles
from auxfed.preparation.misspellings import refuse_misspellings
from auxfed.preparation.network import Wiring, plain_mean
from auxfed.preparation.roles import named_client
from auxfed.privacy.calibration import Noise
from auxfed_client.aggregators.base import Aggregator, Collected, Mean
from auxfed_client.aggregators.compression import Compressed, Compression
from auxfed_client.aggregators.pipeline import Pipeline, Route
from auxfed_client.aggregators.privacy import Clipped, Private
from auxfed_client.aggregators.robustness import Attacked, Robust, Watched
from auxfed_client.data.limits import check_size
from auxfed_client.data.names import described
from auxfed_client.data.partition import Indices
from auxfed_client.hooks.memory import Attributes, copied
from auxfed_client.hooks.running import errors_of, is_built_in
from auxfed_client.model.buffers import float_buffers
from auxfed_client.randomness import Purpose, derive, generator, seed_globals
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial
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


def channels_of(algorithm: Algorithm) -> Mapping[str, Channel]:
    return algorithm.channels or {"delta": Channel()}


def build_pipeline(
    experiment: Experiment,
    problem: Problem,
    trial: Trial,
    roles: Roles,
    noise: Noise,
    wiring: Wiring,
) -> Pipeline:
    """Returns the run's pipeline. Each channel's aggregators nest in this order:

    attack(privacy(compression(the clip again(the wiring's sum, a rule or all the rows))))
    """
    seed_globals(derive(experiment.seed, Purpose.HOOKS))
    algorithm, channels = trial.algorithm, channels_of(trial.algorithm)
    compressions = {key: _compression(key, each, problem) for key, each in experiment.compression}
    links = compressions.pop("update") if trial.is_on_graph else None  # a node keeps its own exact
    attack, robust = build_attack(experiment.attack), _robust(experiment.aggregation)
    _check_attack(experiment.attack, attack, problem)

    def nested(
        kind: str,
        inner: Aggregator,
        mechanism: Gaussian | None,
        sent: bool,
        counted: bool = False,
        honest: bool = False,
    ) -> Aggregator:
        adapts, compression = bool(noise.adaptive) and kind == "update", compressions.get(kind)
        if robust and sent and not honest:
            inner = replace(robust, remembers=robust.remembers and kind != "buffers")
        if compression and sent:  # compressing can lengthen a row
            inner = Compressed(
                Clipped(inner, mechanism, adapts) if mechanism else inner, compression
            )
        if mechanism:
            inner = Private(inner, mechanism, adapts, counted)
        if attack and sent and not honest:
            attributes = _attributes("attack.kind", attack, "Use only corrupt's arguments")
            inner = (Watched if attack.omniscient else Attacked)(inner, attack, attributes)
        return inner

    routes, updates = {}, [name for name, channel in channels.items() if channel.kind == "update"]
    for name, channel in channels.items():
        shape, keys = _shapes(name, channel, problem.size)
        mechanism = noise.channels.get(channel.kind)
        sent = not trial.steps_need_no_data
        inner = wiring.innermost(channel, mechanism, math.prod(shape), roles.population)
        if name in algorithm.collected:
            inner = Collected()
        elif inner.hides_rows and not sent:
            inner = plain_mean(channel, mechanism)
        counted = [name] == updates[:1]
        aggregator = nested(channel.kind, inner, mechanism, sent, counted)
        routes[name] = Route(shape, channel.kind, aggregator, keys, channel.weighted)
    _check_routes(experiment, algorithm, routes)
    probes = algorithm.probe is not None and roles.target != "server"
    innermost = wiring.innermost if probes else plain_mean
    inner = innermost(Channel("probe"), noise.probe, problem.size, roles.target_clients)
    probe = nested("probe", inner, noise.probe, probes, honest=roles.target == "client")
    floats, buffers = sum(b.numel() for b in float_buffers(problem.shared_buffers).values()), None
    inner = wiring.innermost(Channel("number"), None, floats, roles.population)
    # Under client-level privacy, none may change.
    if floats and (attack or robust or inner != Mean()) and not noise.channels:
        buffers = Route((floats,), "buffers", nested("buffers", inner, None, sent=True))
    has_probes = algorithm.probe or any(channel.kind == "probe" for channel in channels.values())
    pipeline = Pipeline(
        channels=routes,
        probe=Route((problem.size,), "probe", probe),
        buffers=buffers,
        message=compressions["probe"] if has_probes else None,
        broadcast=compressions["broadcast"],
        links=links,
        attack=attack,
        attackers=_attackers(experiment, problem, roles),
        adaptive=noise.adaptive,
        correlation=noise.correlation,
        examples=noise.examples,
    )
    points = algorithm.probe.points if algorithm.probe else 0
    _check_rows(
        experiment, problem, roles, roles.cohort_size, [*routes.values(), *filter(None, [buffers])]
    )
    _check_rows(experiment, problem, roles, roles.probe_size, [pipeline.probe] * points)
    return pipeline


def _shapes(name: str, channel: Channel, weights: int) -> tuple[tuple[int, ...], Any]:
    """Returns the shape of a client's value on a channel, and each key's if it has any."""

    def shape(size: object) -> tuple[int, ...]:
        sides = tuple(size) if isinstance(size, tuple | list) else (size,)
        if not all(isinstance(side, Integral) and int(side) >= 0 for side in sides):
            raise InputError(
                f"algorithm: the channel {name!r} needs a length or a shape, not {size!r}"
            )
        return tuple(map(int, sides))

    default = () if channel.kind == "number" else weights
    own = shape(default if channel.size is None else channel.size)
    if channel.keys is None:
        return own, None
    if isinstance(channel.keys, Mapping):
        keys = {key: shape(size) for key, size in channel.keys.items()}
    else:
        keys = dict.fromkeys(range(*shape(channel.keys)[:1]), own)
    if not keys or len({*map(str, keys)}) < len(keys):
        raise InputError(f"algorithm: the channel {name!r} needs at least one key, and none twice")
    return own, keys


def _check_routes(
    experiment: Experiment, algorithm: Algorithm, routes: Mapping[str, Route]
) -> None:
    if unknown := {*algorithm.collected} - {*routes, "buffers"}:
        raise InputError(
            f"algorithm: {experiment.algorithm.name} collects {min(unknown)!r}, which isn't one of "
            f"its channels, {sorted(routes)}. Declare it in `channels`"
        )
    in_use = {
        "privacy": experiment.privacy.protects == "client",
        "compression": any(each.kind for _, each in experiment.compression),
        "aggregation": experiment.aggregation.is_robust or experiment.aggregation.secure.enabled,
        "topology": experiment.topology.kind != "star",
        "attack": experiment.attack.kind,
    }
    for section, used in in_use.items():
        if used and not all(route.size for route in routes.values()):
            raise InputError(f"{section}: all the weights are personal, so no message is sent")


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


def _compression(key: str, settings: CompressorSettings, problem: Problem) -> Compression | None:
    if settings.kind is None:
        return None
    keys = {"fraction": settings.fraction, "bits": settings.bits}
    made = _build(Compressor, f"compression.{key}.kind", settings.kind, settings.args, **keys)  # type: ignore[type-abstract]
    if isinstance(made, compressors.BlockTopK):
        made.shapes = [part.shape for part in problem.layout.parts if part.role == "shared"]
    advice = f"For what it leaves out, set compression.{key}.error_feedback"
    attributes = _attributes(f"compression.{key}.kind", made, advice)
    compression = Compression(made, settings.error_feedback, attributes, settings.feedback_decay)
    if compression.bytes(problem.size, problem.model.dtype) < 0:
        raise InputError(f"compression.{key}.kind: {settings.kind}'s encoded_bits is negative")
    return compression


def _robust(settings: AggregationSettings) -> Robust | None:
    if not settings.is_robust:
        return None
    rule = _build(Rule, "aggregation.rule", settings.rule, settings.args)  # type: ignore[type-abstract]
    f = settings.tolerate
    if f is None:
        f = 1 if rule.reads_f or settings.before == "nnm" else 0
    attributes = _attributes("aggregation.rule", rule, "Set remembers, and read `previous`")
    return Robust(
        Defence(rule, f, settings.before, settings.bucket_size), attributes, rule.remembers
    )


def build_attack(settings: AttackSettings) -> Attack | None:
    if settings.kind is None:
        return None
    attack = _build(Attack, "attack.kind", settings.kind, settings.args)
    if settings.scale is not None:
        attack.scale = settings.scale
    return attack


def _check_attack(settings: AttackSettings, attack: Attack | None, problem: Problem) -> None:
    examples, classes = problem.data.train, len(problem.data.classes or ())
    if isinstance(attack, attacks.LabelFlip | attacks.Backdoor) and classes < 2:
        raise InputError(f"attack.kind: {settings.kind} needs a class label for each example")
    if isinstance(attack, attacks.Backdoor):
        first = problem.scaling(examples.take(torch.zeros(1, dtype=torch.int64))[0])
        if not (examples.form.plain_inputs and first.is_floating_point() and first.ndim > 1):
            raise InputError(
                "attack.kind: backdoor stamps pixels or features. For other inputs, subclass "
                "aux_opt.Attack with a trigger of your own"
            )
        if not 0 <= attack.label < classes:
            raise InputError(f"attack.args.label: the classes are numbered 0 to {classes - 1}")


def _attackers(experiment: Experiment, problem: Problem, roles: Roles) -> Indices:
    """Returns the attackers. Those of a smaller fraction are among those of a larger."""
    settings, ids = experiment.attack, roles.population.ids
    if settings.kind is None:
        return ids[:0]
    if settings.clients is not None:
        listed = {named_client("attack.clients", client, problem) for client in settings.clients}
        if outside := sorted(listed - set(ids.tolist())):
            client = described(outside[0], problem.data.names)
            raise InputError(f"attack.clients: {client} isn't a client that takes steps")
        return np.array(sorted(listed), np.int64)
    count = math.floor((settings.fraction or 0) * len(ids) + 0.5)
    if settings.fraction and not count:
        raise InputError(
            f"attack.fraction: {settings.fraction:g} of {len(ids):,} clients is nobody"
        )
    return np.sort(generator(experiment.seed, Purpose.ATTACK).permutation(ids)[:count])


def _check_rows(
    experiment: Experiment, problem: Problem, roles: Roles, size: int, routes: list[Route]
) -> None:
    """Refuses `size` clients, if they are too few for the rule, or too many to hold."""
    settings = experiment.aggregation
    found = (route.aggregator.find(Robust) for route in routes)
    for defence in (rule.defence for rule in found if rule):
        with errors_of(defence.rule, "the rule's least_rows"):
            least = defence.least_rows(defence.f)
        if size < least:
            after = f" after {settings.before}" if settings.before else ""
            raise InputError(
                f"aggregation.tolerate: {settings.rule}{after} needs {least:,} clients in a round "
                f"to tolerate {defence.f:,}, and the cohort is {size:,}"
            )
    if roles.population.poisson:
        size = min(len(roles.population), math.ceil(size + 6 * math.sqrt(size)))
    ruled = sum(route.size for route in routes if route.aggregator.find(Collected))
    seen = sum(route.size for route in routes if route.aggregator.find(Watched))
    if ruled or seen:
        distances = 8 * size**2 if settings.before == "nnm" or "krum" in settings.rule else 0
        key = "aggregation.rule" if settings.is_robust else "algorithm" if ruled else "attack.kind"
        key = "topology.kind" if experiment.topology.is_graph else key
        check_size(
            size * (ruled + seen) * problem.model.dtype.itemsize + distances,
            f"{key}: it needs every client's message at once, and {size:,} of them",
            "Use a smaller cohort.size, or fewer trainable weights",
        )
