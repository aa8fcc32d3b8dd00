"""Refuses settings that could have no effect, such as those of a feature that was never chosen.

A key may go unused where the user chose another kind, so that one file serves a comparison.
"""

import logging
from collections.abc import Iterator, Sequence

from auxfed.config.experiment import Experiment
from auxfed.config.reading import flatten
from auxfed.config.resuming import ended_schedule
from auxfed_common.errors import InputError
from auxfed_common.settings.scenario import ShiftSettings

log = logging.getLogger("auxfed")

_LINKS = "system.download_mbps system.upload_mbps system.latency_seconds system.trace"
_PORTS = "monitor.metrics_port monitor.control_port"
_SHIFTS = " ".join(f"partition.shift.{key}" for key in ShiftSettings.known_keys())
_CHOSEN_BY = {
    "partition": {
        "concentration over shards_per_client": "partition.kind",
        "shift_held_out": f"{_SHIFTS} data.phases",
    },
    "cohort": {"candidates args": "cohort.sampling"},
    "asynchrony": {"staleness_exponent max_staleness": "asynchrony.buffer"},
    "target": {"client examples": "target.kind"},
    "helper": {"fraction method labels noise angle": "helper.kind"},
    "local": {"betas alpha eps adamw_factor": "local.optimizer", "no_decay": "local.weight_decay"},
    "local.schedule": {"final rate every": "local.schedule.kind"},
    "outer": {"beta beta2 tau": "outer.optimizer"},
    "outer.schedule": {"final rate every": "outer.schedule.kind"},
    "privacy": {
        "delta accountant clip_rate count_noise": "privacy.clip",
        "rounds": "privacy.epsilon privacy.noise",
        "bands blt_decays blt_scales": "privacy.noise",
    },
    "topology": {
        "degree path gossip_rate groups every": "topology.kind",
        "backhaul_mbps backhaul_latency_seconds": "topology.kind",
    },
    "aggregation": {
        "tolerate": "aggregation.rule aggregation.before",
        "args": "aggregation.rule",
        "bucket_size": "aggregation.before",
    },
    "attack": {"clients fraction scale args": "attack.kind"},
    "evaluation": {"better": "evaluation.select evaluation.patience"},
    "system": {
        "speed_spread": "system.examples_per_second system.trace",
        "link_spread": _LINKS,
        "trace_hours": "system.trace",
    },
    "monitor": {"host": _PORTS, "tls_certificate tls_key": "monitor.control_port"},
}
"""For each section, some of its keys, with the keys of which one must be given for them to act."""


def check_choices(experiment: Experiment) -> None:
    """Refuses a key that was given without the key that would choose its feature."""
    for key, choosers in _unchosen(experiment):
        raise InputError(f"{key}: it has no effect unless you set {' or '.join(choosers)}")


def with_shared_choices(experiments: Sequence[Experiment]) -> list[Experiment]:
    """Lets a sweep's runs leave a key unused if one of them chooses its feature."""
    chosen = {key for experiment in experiments for key in _given(experiment)}
    shared = []
    for experiment in experiments:
        keys = {key for _, choosers in _unchosen(experiment) for key in choosers} & chosen
        defaults = {leaf.key: leaf.value for leaf in experiment.leaves() if leaf.key in keys}
        shared.append(experiment.override(defaults) if defaults else experiment)
    return shared


def check_schedules(experiment: Experiment) -> None:
    """Refuses a warm-up that never ends, and rounds at a step size of 0. It needs the defaults."""
    for section in ("local", "outer"):
        schedule = getattr(experiment, section).schedule
        per_round = len(schedule.factors(1, experiment.local.common_steps))
        if schedule.warmup > max(schedule.rounds, experiment.rounds) * per_round:
            raise InputError(
                f"{section}.schedule.warmup: it counts {schedule.unit}s, and {schedule.warmup:,} "
                f"are more than the run's {experiment.rounds * per_round:,}. If the run is to be "
                f"extended, set {section}.schedule.rounds to its full length"
            )
        if late := [m for m in schedule.milestones if m >= experiment.rounds * per_round]:
            message = "%s.schedule.milestones: they count %ss, and the run doesn't go past %s."
            log.warning(message, section, schedule.unit, late[0])
    if ended := ended_schedule(experiment):
        end = getattr(experiment, ended).schedule.rounds
        raise InputError(
            f"{ended}.schedule.rounds: the step size is 0 after round {end:,}, so the rest of the "
            f"run's {experiment.rounds:,} would learn nothing"
        )


def _given(experiment: Experiment) -> dict[str, object]:
    return dict(flatten(experiment.model_dump(mode="json", exclude_unset=True)))


def _unchosen(experiment: Experiment) -> Iterator[tuple[str, list[str]]]:
    """Yields each such key, with the keys that would choose its feature."""
    given = _given(experiment)
    needs = {
        f"{section}.{name}": choosers.split()
        for section, groups in _CHOSEN_BY.items()
        for names, choosers in groups.items()
        for name in names.split()
    }
    if "algorithm.name" not in given and any(key.startswith("algorithm.") for key in given):
        needs |= {key: ["algorithm.name"] for key in experiment.algorithm.unused_keys()}
    for key, value in given.items():
        key = key.partition(".args.")[0] + ".args" if ".args." in key else key
        if value not in (None, {}, []) and key in needs and given.keys().isdisjoint(needs[key]):
            yield key, needs[key]
