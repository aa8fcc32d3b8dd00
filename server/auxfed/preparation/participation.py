"""Settling how clients are chosen and awaited, and refusing what would have no meaning."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from aux_opt import Algorithm
from auxfed.config.experiment import Experiment
from auxfed.network.population import Roles
from auxfed.network.selectors import Selector, by_size, power_of_choice
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference, check_arguments

log = logging.getLogger("auxfed")


def with_participation(experiment: Experiment, algorithm: Algorithm, roles: Roles) -> Roles:
    """Returns the roles with their selector, their over-selection and their buffer."""
    cohort, population = experiment.cohort, roles.population
    if experiment.asynchrony.buffer:
        _check_asynchrony(experiment, algorithm, roles)
        roles = replace(roles, cohort_setting=experiment.asynchrony.buffer)
    elif cohort.size == "all" and (cohort.extra or cohort.favours_large):
        key = "extra" if cohort.extra else "sampling"
        raise InputError(f"cohort.{key}: {getattr(cohort, key)} needs a number as cohort.size")
    elif (asked := roles.cohort_size + cohort.extra) > len(population):
        raise InputError(
            f"cohort.extra: a round would ask {asked:,} clients, and {len(population):,} can train"
        )
    _check_privacy(experiment)
    roles = replace(roles, extra=cohort.extra)
    roles = replace(roles, selector=_selector(experiment, roles))
    sizes, phases = population.partition.sizes[population.ids], experiment.data.phases
    uneven = cohort.weighting == "examples" and (np.ptp(sizes) or any(p.classes for p in phases))
    return (
        _averaged_evenly(experiment, algorithm, roles) if cohort.favours_large and uneven else roles
    )


def _selector(experiment: Experiment, roles: Roles) -> Selector | None:
    cohort, name = experiment.cohort, str(experiment.cohort.sampling)
    if is_reference(name):
        function = Reference("cohort.sampling", name).load()
        check_arguments("cohort.sampling", partial(function, None), cohort.args)
        return partial(function, **cohort.args)
    if cohort.args:
        raise InputError("cohort.args is for a selector of your own, named as module:function")
    if name != "power_of_choice":
        return by_size if name == "by_size" else None
    count = cohort.candidates or min(2 * roles.asked, len(roles.population))
    if not roles.asked <= count <= len(roles.population):
        raise InputError(
            f"cohort.candidates: it must lie between the {roles.asked:,} clients that are kept and "
            f"the {len(roles.population):,} that can train"
        )
    return partial(power_of_choice, count=count)


def _averaged_evenly(experiment: Experiment, algorithm: Algorithm, roles: Roles) -> Roles:
    sampling = experiment.cohort.sampling
    population = target_clients = replace(roles.population, evenly=True)
    if roles.target != "average" or roles.probe_setting == "all":
        target_clients = roles.target_clients
    elif algorithm.probe and roles.probe_size != roles.cohort_size:
        raise InputError(
            f"algorithm.probe_clients: with cohort.sampling: {sampling} it must be cohort or all, "
            "since no weights suit a mixture of two kinds of draw"
        )
    return replace(roles, population=population, target_clients=target_clients)


def _check_privacy(experiment: Experiment) -> None:
    """Refuses to calibrate the noise, if nobody knows how often a client will take part."""
    cohort, privacy = experiment.cohort, experiment.privacy
    chosen = {
        "asynchrony": experiment.asynchrony.is_on,
        "cohort.extra": cohort.extra,
        "cohort.sampling": cohort.sampling not in ("uniform", "poisson"),
    }
    planned = cohort.sampling == "poisson" or cohort.size == "all"
    chosen["system.trace"] = bool(experiment.system.trace) and not planned
    for key in (key for key, used in chosen.items() if used):
        if privacy.protects and privacy.epsilon:
            raise InputError(
                f"privacy.epsilon: under {key}, how often a client will take part isn't known "
                "beforehand. Set privacy.noise_multiplier, and read ε from the records"
            )


def _check_asynchrony(experiment: Experiment, algorithm: Algorithm, roles: Roles) -> None:
    settings, cohort, system = experiment.asynchrony, experiment.cohort, experiment.system
    probe, clients = algorithm.probe, len(roles.population)
    refused = {
        f"asynchrony.concurrency: only {clients:,} clients can train": (settings.concurrency or 0)
        > clients,
        "cohort.size: under asynchrony, asynchrony.buffer takes its place. Set it to all": (
            cohort.size not in ("all", settings.buffer)
        ),
        "algorithm.probe_clients: under asynchrony, only those who arrive can probe": (
            probe and roles.probe_setting != "cohort"
        ),
        "target.kind: under asynchrony, g_f comes with the updates, so f must be their average": (
            probe and roles.target != "average"
        ),
        "system.dropout, system.late_dropout: at 1, asynchrony's buffer would never fill": (
            1 in (system.dropout, system.late_dropout)
        ),
    }
    for message in (message for message, applies in refused.items() if applies):
        raise InputError(message)
    if not system.has_clock and settings.concurrency != settings.buffer:
        log.warning("asynchrony: all clients arrive together. Give them speeds, under system.")
