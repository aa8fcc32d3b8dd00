"""Settling how clients are chosen and awaited, and refusing what would have no meaning."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from aux_opt.algorithms.feddyn import FedDyn
from aux_opt.algorithms.scaffold import Scaffold
from auxfed.config.experiment import Experiment
from auxfed.coordinator.cohorts import Selector, by_size, power_of_choice
from auxfed.coordinator.population import Roles
from auxfed_client.workers.hooks import overrides
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference, check_arguments

log = logging.getLogger("auxfed")


def with_participation(experiment: Experiment, job: Job, roles: Roles) -> Roles:
    """Returns the roles with their selector, their over-selection and their buffer."""
    cohort, population = experiment.cohort, roles.population
    if experiment.asynchrony.buffer:
        _check_asynchrony(experiment, job, roles)
        roles = replace(roles, cohort_setting=experiment.asynchrony.buffer)
    elif cohort.size == "all" and (cohort.extra or cohort.favours_large):
        key = "extra" if cohort.extra else "sampling"
        raise InputError(f"cohort.{key}: {getattr(cohort, key)} needs a number as cohort.size")
    elif (asked := roles.cohort_size + cohort.extra) > len(population):
        raise InputError(
            f"cohort.extra: a round would ask {asked:,} clients, and {len(population):,} can train"
        )
    if cohort.extra and population.poisson:
        raise InputError("cohort.extra: a poisson sample has no fixed size to go beyond")
    _check_privacy(experiment)
    roles = replace(roles, extra=cohort.extra)
    roles = replace(roles, selector=_selector(experiment, roles))
    uneven = cohort.weighting == "examples" and np.ptp(job.partition.sizes[population.ids])
    return _averaged_evenly(experiment, job, roles) if cohort.favours_large and uneven else roles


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
    if roles.target == "server":
        raise InputError("cohort.sampling: power_of_choice needs losses of f, which the server has")
    return partial(power_of_choice, count=count)


def _averaged_evenly(experiment: Experiment, job: Job, roles: Roles) -> Roles:
    name, sampling = experiment.algorithm.name, experiment.cohort.sampling
    if type(job.algorithm).aggregate in (Scaffold.aggregate, FedDyn.aggregate):
        raise InputError(
            f"cohort.sampling: {sampling} averages its cohort equally, which can't keep {name}'s "
            "mean over all the clients' examples"
        )
    population = target_clients = replace(roles.population, evenly=True)
    if roles.target != "average" or roles.probe_setting == "all":
        target_clients = roles.target_clients
    elif job.algorithm.probe and roles.probe_size != roles.cohort_size:
        raise InputError(
            f"algorithm.probe_clients: with cohort.sampling: {sampling} it must be cohort or all, "
            "since no weights suit a mixture of two kinds of draw"
        )
    return replace(roles, population=population, target_clients=target_clients)


def _check_privacy(experiment: Experiment) -> None:
    """Refuses a choice of clients that the accounts don't cover."""
    cohort, privacy = experiment.cohort, experiment.privacy
    if privacy.protects and cohort.sampling == "power_of_choice":
        raise InputError(
            "privacy: cohort.sampling: power_of_choice reads losses that have no noise"
        )
    chosen = {
        "asynchrony": experiment.asynchrony.is_on,
        "cohort.extra": cohort.extra,
        "cohort.sampling": cohort.sampling not in ("uniform", "poisson"),
    }
    for key in (key for key, used in chosen.items() if used):
        if privacy.protects == "client":
            raise InputError(
                f"{key}: client-level privacy is accounted for Poisson sampling, in which no "
                "client's part depends on who else came"
            )
    planned = cohort.sampling == "poisson" or cohort.size == "all"
    chosen["system.trace"] = bool(experiment.system.trace) and not planned
    for key in (key for key, used in chosen.items() if used):
        if privacy.protects and privacy.epsilon:
            raise InputError(
                f"privacy.epsilon: under {key}, how often a client will take part isn't known "
                "beforehand. Set privacy.noise_multiplier, and read ε from the records"
            )


def _check_asynchrony(experiment: Experiment, job: Job, roles: Roles) -> None:
    settings, cohort, system = experiment.asynchrony, experiment.cohort, experiment.system
    name, probe, clients = experiment.algorithm.name, job.algorithm.probe, len(roles.population)
    if probe and (not probe.with_update or overrides(job.algorithm, "probe_at")):
        advice = "Use an algorithm without one, or auxmom with algorithm.form: shared"
        raise InputError(
            f"asynchrony: {name}'s probe is a barrier, at which all would wait. {advice}"
        )
    refused = {
        f"asynchrony.concurrency: only {clients:,} clients can train": (settings.concurrency or 0)
        > clients,
        "cohort.size: under asynchrony, asynchrony.buffer takes its place. Set it to all": (
            cohort.size not in ("all", settings.buffer)
        ),
        "cohort.extra: under asynchrony, nobody waits for a slow client": cohort.extra,
        "cohort.sampling: poisson draws a whole cohort, and asynchrony starts a client at a time": (
            cohort.sampling == "poisson"
        ),
        "cohort.sampling: power_of_choice reads the weights, which asynchrony's clock may not": (
            cohort.sampling == "power_of_choice"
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
