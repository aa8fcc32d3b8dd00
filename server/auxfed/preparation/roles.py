"""Who takes steps, whose loss is f, and which held-out examples measure it."""

import logging
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed.config.experiment import Experiment
from auxfed.network.population import Population, Roles
from auxfed_client.data.helpers import make_helper
from auxfed_client.data.names import described, number_of
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.model.info import ModelInfo
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")


def with_objectives(experiment: Experiment, problem: Problem) -> Problem:
    """Returns the problem with the f and the h_i that its clients' examples make.

    The coordinator's examples go to workers as those of a client of their own.
    """
    data = problem.data
    target = own = Objective(data.train, problem.partition)
    if data.server is not None and experiment.target.kind == "server":
        target = Objective(data.server, Partition.of_sizes([len(data.server)]))
    helper = make_helper(experiment.helper, own, data.classes, problem.scaling, experiment.seed)
    return replace(problem, target=target, helper=helper)


def _fewest(experiment: Experiment, pairs: bool) -> int:
    return max(experiment.partition.min_examples, 1 + pairs)


def _can_train(experiment: Experiment, problem: Problem, pairs: bool) -> NDArray[np.bool_]:
    enough = problem.partition.sizes >= _fewest(experiment, pairs)
    return enough & (problem.helper.partition.sizes > pairs)


def assign_roles(experiment: Experiment, problem: Problem, trial: Trial, pairs: bool) -> Roles:
    """Finds who takes steps and who holds f. With `pairs`, no batch may be of one example."""
    if pairs and 1 in (trial.local.batch_size, trial.probe_sampler.batch_size):
        raise InputError(
            "local.batch_size, algorithm.probe_batch_size: BatchNorm needs batches of at least 2"
        )
    target, floor = experiment.target, _fewest(experiment, pairs)
    names, able = problem.data.names, _can_train(experiment, problem, pairs)
    if len(excluded := np.flatnonzero(~able)):
        log.warning(
            "%d clients can't train, having fewer than %d examples, and are left out: [%s]%s",
            *(len(excluded), floor, ", ".join(described(c, names) for c in excluded[:10])),
            " …" if len(excluded) > 10 else "",
        )
    owner = 0
    if target.kind == "client":
        owner = named_client("target.client", target.client, problem)
        if not able[owner]:
            raise InputError(
                f"target.client: {described(owner, names)} isn't one of the clients with {floor} "
                "or more examples"
            )
        able[owner] = False
    ids = np.flatnonzero(able)
    asked = {
        "partition.clients" if target.kind == "client" else "partition.min_examples": 1,
        "cohort.size": experiment.cohort.size,
        "algorithm.probe_clients": experiment.algorithm.probe_clients,
    }
    for key, number in asked.items():
        if isinstance(number, int) and number > len(ids):
            besides = ", besides the target," if target.kind == "client" else ""
            raise InputError(
                f"{key}: only {len(ids):,} clients{besides} have {floor} or more examples"
            )
    weighting, seed = experiment.cohort.weighting, experiment.seed
    poisson = experiment.cohort.sampling == "poisson"
    population = target_clients = Population(problem.partition, ids, weighting, seed, poisson)
    if target.kind != "average":
        target_clients = Population(problem.target.partition, np.array([owner]), weighting, seed)
    sizes = experiment.cohort.size, experiment.algorithm.probe_clients
    return Roles(population, target_clients, target.kind, *sizes)


def with_phases(experiment: Experiment, problem: Problem, roles: Roles, pairs: bool) -> Roles:
    """Adds each phase's roles. Its cohorts are of those who can train then, and may be smaller."""
    changes_classes, phases = any(phase.classes for phase in experiment.phases), {}
    for start, held in problem.phases.items():
        able, ids = _can_train(experiment, held, pairs), roles.population.ids
        during = f"data.phases: in the phase of round {start},"
        needed = roles.target_clients.ids if roles.target == "client" else ids[:0]
        needed = ids if experiment.topology.kind != "star" else needed
        for client in needed[~able[needed]][:1]:
            raise InputError(
                f"{during} client {described(client, problem.data.names)} has too few examples to "
                f"train, and {'target.client' if roles.target == 'client' else 'topology'} needs it"
            )
        if not len(ids := ids[able[ids]]):
            raise InputError(f"{during} no client has enough examples to train")
        population = replace(
            roles.population,
            partition=held.partition,
            ids=ids,
            members=len(roles.population),
            is_reweighed=changes_classes and roles.population.weighting == "examples",
        )
        targets = replace(roles.target_clients, partition=held.target.partition)
        targets = replace(targets, ids=ids) if roles.target == "average" else targets
        sizes = (roles.cohort_setting, roles.probe_setting)
        cohort, probe = (n if isinstance(n, str) else min(n, len(ids)) for n in sizes)
        phases[start] = replace(
            roles,
            population=population,
            target_clients=targets,
            cohort_setting=cohort,  # type: ignore[arg-type]
            probe_setting=probe,
        )
    return replace(roles, phases=phases)


def named_client(key: str, client: int | str, problem: Problem) -> int:
    """Returns the number of the client in a setting, unless it is also another client's name."""
    names = problem.data.names or ()
    number = number_of(client, names, len(problem.partition), key)
    namesakes = [name for name in names if name.isdecimal() and int(name) == client]
    if namesakes and names[number] not in namesakes:
        raise InputError(
            f"{key}: {client} is the number of the client named {names[number]!r}, and another is "
            f"named {namesakes[0]!r}. Give the name of the one that you mean, in quotes"
        )
    return number


def held_out_weights(
    roles: Roles, problem: Problem, info: ModelInfo
) -> dict[str, NDArray[np.float64]]:
    """Returns each held-out example's weight in its split's metrics."""
    weights, client = {}, int(roles.target_clients.ids[0])
    for name, (examples, owners) in problem.data.held_out().items():
        mass: NDArray[np.float64] | None = np.ones(len(examples))
        if roles.target == "client":
            labels = examples.all_targets().numpy() if problem.data.classes else None
            mass = client_weights(problem, client, owners, labels)
            if mass is not None and not info.per_example and np.ptp(mass[mass > 0]):
                raise InputError(
                    f"target.kind: client weighs each {name} example by its label, which needs a "
                    "loss with one value per example. Use one, or data with natural clients"
                )
        if mass is None:
            raise InputError(
                f"target.client: no {name} example belongs to client "
                f"{described(client, problem.data.names)}, or has one of its classes, so "
                "nothing would measure it"
            )
        weights[name] = mass / mass.sum()
    return weights


def client_weights(
    problem: Problem, client: int, owners: Indices | None, labels: Indices | None
) -> NDArray[np.float64] | None:
    """Picks out a client's own held-out examples, or else reweights all of them to its labels."""
    if owners is not None and (own := owners == client).any():
        return np.asarray(own, np.float64)
    if labels is None or problem.data.classes is None:
        return None
    held = problem.data.train.targets_of(
        torch.from_numpy(problem.partition.indices(client))
    ).numpy()
    wanted = np.bincount(held, minlength=len(problem.data.classes))
    mass = wanted[labels] / np.bincount(labels)[labels]
    return mass if mass.any() else None
