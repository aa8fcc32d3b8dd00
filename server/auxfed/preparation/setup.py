"""Puts an experiment's parts together, and refuses whatever can't run."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aux_opt import Algorithm
from auxfed.backends.base import Backend
from auxfed.config.choices import check_choices, check_schedules
from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.coordinator.rounds import Coordinator
from auxfed.evaluation.choosing import check_own_examples, goal_of, metric_names
from auxfed.evaluation.selection import Goal
from auxfed.network.chunks import choose_chunk_size
from auxfed.network.dispatch import Dispatcher, Usage
from auxfed.network.population import Roles
from auxfed.network.system import System
from auxfed.network.trace import Trace
from auxfed.preparation import checks, compatibility
from auxfed.preparation.algorithm import build_algorithm, first_state
from auxfed.preparation.data import Objects
from auxfed.preparation.fitting import Fitted, fit, with_split_probe
from auxfed.preparation.mixing import build_mixing
from auxfed.preparation.model import needs_pairs
from auxfed.preparation.network import Wiring, wire
from auxfed.preparation.optimizer import optimizer_recipe, with_own_lr
from auxfed.preparation.participation import with_participation
from auxfed.preparation.personal import set_personal
from auxfed.preparation.pipeline import build_attack, build_pipeline, channels_of
from auxfed.preparation.preflight import Preflight
from auxfed.preparation.privacy_seeds import privacy_seeds
from auxfed.preparation.roles import assign_roles, held_out_weights, with_objectives, with_phases
from auxfed.preparation.scenario import function_shifted, with_scenario
from auxfed.privacy.accounting import Accounting
from auxfed.privacy.calibration import calibrate, check_stopping
from auxfed.state.run_state import RunState
from auxfed.state.store import ClientStore
from auxfed_client.data.examples import Data
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Partition
from auxfed_client.data.stored import StoredData
from auxfed_client.engines.outputs import PIECE
from auxfed_client.model.info import ModelInfo
from auxfed_client.model.network import Network
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import PrivacySeeds
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError
from auxfed_common.usercode import bundle

log = logging.getLogger("auxfed")

_LARGE_MODEL = 2**25
"""In bytes. The preflight takes a dozen copies of it, and a worker's start for it some seconds."""
_SCORED_AT_ONCE = 2**24
"""An evaluation's batch with more activations is cut to a step's size, if probes are."""


@dataclass(frozen=True)
class Setup:
    """An experiment that is ready to run. Whoever starts it hands its parts to the others."""

    experiment: Experiment
    """With its defaults. `examined` and `with_chunk_size` add those that need the device."""
    problem: Problem
    plan: Plan
    trial: Trial
    roles: Roles
    source: Problem
    """With the examples as the source has them, before any shift, and as its f and its h_i."""
    network: Network
    first_state: RunState
    accounting: Accounting | None
    goal: Goal | None
    trace: Trace | None
    wiring: Wiring
    stored: StoredData
    as_read: str | None
    """A fingerprint of the data before any seed divided it."""
    is_new: bool
    """Whether it is refused for what only a new run is."""

    def examined(self, backend: Backend | None = None, code: Path | None = None) -> "Setup":
        """Runs the preflight where the backend's workers will run, and chooses the kernels too.

        Without a backend it runs on this process's CPU, as it does for a small model on CPUs.
        """
        problem, plan, roles = self.problem, self.plan, self.roles
        preflight = Preflight(
            experiment=self.experiment,
            trial=self.trial,
            first_state=replace(self.first_state, algorithm={}),
            clients=roles.population.ids,
            cohort_size=roles.cohort_size,
            held_out=self.held_out(),
            is_new=self.is_new,
            chooses_kernels=backend is not None,
        )
        if backend and code and (backend.device != "cpu" or (backend.is_remote and self.is_large)):
            found = backend.try_out(partial(Worker, problem, plan), bundle(code), preflight)
        else:
            found = preflight(Worker(problem, plan, "cpu", self.network))
        chosen = {"execution.engine": found.plan.engine, "execution.kernels": found.kernels}
        experiment = self.experiment.override(chosen)
        phases = {n: replace(each, metrics=found.metrics) for n, each in problem.phases.items()}
        problem = replace(problem, metrics=found.metrics, phases=phases)
        check_own_examples(experiment.evaluation, problem, self.trial.is_on_graph)
        goal = goal_of(experiment.evaluation, problem)
        return replace(self, experiment=experiment, problem=problem, plan=found.plan, goal=goal)

    def held_out(self) -> dict[str, NDArray[np.float64]]:
        """Returns the weights of each held-out split's examples."""
        return held_out_weights(self.roles, self.problem, self.plan.info)

    def during(self, start: int) -> "Setup":
        """Returns it as it is in the phase that begins with this round, if it has phases."""
        if not self.problem.phases:
            return self
        problem, trial = self.problem.phases[start], replace(self.trial, phase=start)
        return replace(self, problem=problem, roles=self.roles.phases[start], trial=trial)

    @property
    def is_large(self) -> bool:
        """Whether a process that does none of the work should spare its copies of the model."""
        return self.first_state.x.nbytes >= _LARGE_MODEL

    def with_chunk_size(self, device: str) -> "Setup":
        """Chooses the chunks' size, unless the experiment gives it."""
        size = self.experiment.execution.chunk_size or choose_chunk_size(
            self.problem, self.plan, self.trial, self.roles.cohort_size, device
        )
        experiment = self.experiment.override({"execution.chunk_size": size})
        return replace(self, plan=replace(self.plan, chunk_size=size), experiment=experiment)

    def with_partition(self, partition: Partition, seed: int) -> "Setup":
        """Returns the same experiment with this partition, and with other batches."""
        experiment = self.experiment.model_copy(update={"seed": seed})
        problem = with_objectives(experiment, replace(self.problem, partition=partition))
        trial = replace(self.trial, seed=seed, privacy_seeds=PrivacySeeds.plain(seed))
        roles = replace(
            self.roles,
            population=replace(self.roles.population, partition=partition, seed=seed),
            target_clients=replace(
                self.roles.target_clients, partition=problem.target.partition, seed=seed
            ),
        )
        return replace(self, experiment=experiment, problem=problem, trial=trial, roles=roles)

    def coordinator(
        self,
        store: ClientStore,
        backend: Backend,
        measured: Collection[str] = (),
        usage: Usage | None = None,
    ) -> Coordinator:
        """Returns what runs the rounds. The chunks' size must have been chosen."""
        experiment = self.experiment
        dispatcher = Dispatcher(
            self.problem, self.plan, self.trial, self.roles, store, backend, usage or Usage()
        )
        _ = dispatcher.shared_trial  # one that can't be sent is refused before anything is written
        return Coordinator(
            dispatcher=dispatcher,
            system=System(experiment.system, experiment.seed, self.trace),
            new_network=self.wiring.new_network,
            run_round=self.wiring.run_round,
            outer=experiment.outer,
            model=self.network.module,
            accounting=self.accounting,
            measured=measured,
        )


def prepare(*arguments: Any) -> Setup:
    """Returns what `assemble` does, after a preflight on this process's CPU."""
    return assemble(*arguments).examined()


def assemble(
    experiment: Experiment,
    objects: Objects,
    data: Data | None = None,
    stored: StoredData | None = None,
    seeds: PrivacySeeds | None = None,
    accepted: bool = False,
) -> Setup:
    """Reads the data, and builds the model. The setup has yet to be `examined`.

    `data` spares reading the source again. A run that goes on gives what it `stored` of its data,
    and its `seeds`. Its settings were accepted when it began, so those that only a new run is
    refused for aren't checked again. The same holds for a further seed of a stored run, whose
    settings are `accepted`.
    """
    given, is_new = objects.named_in(experiment), seeds is None and not accepted
    experiment = with_defaults(given)
    if is_new:
        check_choices(given)
        check_schedules(experiment)
    checks.check_factors(experiment)
    algorithm = build_algorithm(experiment, objects.algorithm, is_new)
    compatibility.check(experiment, algorithm, attack := build_attack(experiment.attack))
    experiment, fitted = fit(experiment, objects, algorithm, data, stored)
    experiment = with_split_probe(experiment, objects, fitted)
    source, network = _problem(experiment, objects, algorithm, fitted), fitted.network
    problem = with_scenario(experiment, source)
    on_graph = experiment.topology.is_graph
    trial = Trial(
        seed=experiment.seed,
        privacy_seeds=seeds
        or privacy_seeds(experiment, objects, fitted, function_shifted(experiment, problem)),
        algorithm=algorithm,
        local=with_own_lr(experiment.local, network),
        optimizer=optimizer_recipe(experiment.local, network),
        has_personal_models=bool(problem.personal.width or algorithm.keeps_own_model or on_graph),
        is_on_graph=on_graph,
        staleness_exponent=experiment.asynchrony.staleness_exponent
        if experiment.asynchrony.is_on
        else None,
        hooks_by_chunk=experiment.execution.hooks == "by_chunk",
    )
    state = _first_state(experiment.algorithm.name, problem, trial, network)
    compatibility.check(experiment, algorithm, attack)  # `start` may have declared channels
    checks.check_round_size(trial.step_sampler, int(problem.helper.partition.sizes.max()))
    roles = assign_roles(experiment, problem, trial, pairs := needs_pairs(network.module))
    if experiment.privacy.protects == "client":
        seed, separation = trial.privacy_seeds.samples, experiment.privacy.separation or 1
        roles = replace(
            roles, population=replace(roles.population, seed=seed, separation=separation)
        )
    roles = with_participation(experiment, algorithm, roles)
    roles = with_phases(experiment, problem, roles, pairs)
    for start, held in problem.phases.items():  # so that a later phase is refused now
        held_out_weights(roles.phases[start], held, fitted.info)
    trace = None
    if experiment.system.trace:
        from auxfed.network.trace_files import read_trace  # it imports pandas

        trace = read_trace(experiment.system.trace, experiment, problem, roles)
    kinds = [channel.kind for channel in channels_of(algorithm).values()]
    noise, accounting = calibrate(experiment, problem, trial, roles, [*kinds], pairs)
    wiring = wire(experiment, problem, algorithm, roles)
    pipeline = build_pipeline(experiment, problem, trial, roles, noise, wiring)
    trial = replace(trial, pipeline=pipeline)
    if accounting and is_new:
        check_stopping(experiment)
    plan = _first_plan(problem, trial, fitted.info)
    return Setup(
        experiment=experiment,
        problem=problem,
        plan=plan,
        trial=trial,
        roles=roles,
        source=source,
        network=network,
        first_state=state,
        accounting=accounting,
        goal=None,
        trace=trace,
        wiring=wiring,
        stored=fitted.stored,
        as_read=fitted.as_read,
        is_new=is_new,
    )


def _problem(
    experiment: Experiment, objects: Objects, algorithm: Algorithm, fitted: Fitted
) -> Problem:
    data, network, own = fitted.data, fitted.network, Objective(fitted.data.train, fitted.partition)
    if experiment.helper.is_weighted and not fitted.info.per_example:
        raise InputError(
            "helper.method: kmeans weighs examples, so it needs a loss with one value per example"
        )
    personal = set_personal(experiment, algorithm, network)
    return Problem(
        data=data,
        partition=fitted.partition,
        target=own,
        helper=own,
        scaling=fitted.scaling,
        reading=experiment.data,
        model=fitted.recipe,
        frozen=network.frozen(),
        first_buffers=network.buffers(),
        layout=network.layout,
        personal=personal,
        precision=experiment.execution.precision,
        loss=objects.loss_recipe(experiment),
        metrics=metric_names(experiment.evaluation, fitted.classifies, bool(data.packed)),
        mixing=build_mixing(experiment, objects.loss_recipe(experiment), fitted),
    )


def _first_state(name: str, problem: Problem, trial: Trial, network: Network) -> RunState:
    model, packing = ClientModels(network.weights(), problem.first_buffers), problem.personal
    personal = {"first": packing.pack(model, 1)[0]} if packing.width else {}
    x = model.weights[: problem.size].detach()  # a view would hold on to its base
    values = first_state(name, trial, network, x, len(problem.partition))
    return RunState(0, x, problem.shared_buffers, values, personal=personal)


def _first_plan(problem: Problem, trial: Trial, info: ModelInfo) -> Plan:
    """Returns the plan that the preflight starts from."""
    own_loss, size = problem.loss.built_in == "model", info.examples_at_once()
    size = size - size % PIECE or size
    if own_loss:
        size = trial.step_sampler.pass_width(info.examples_at_once())
    elif trial.local.split_probe and info.activations * size > _SCORED_AT_ONCE:
        size = trial.step_sampler.pass_width(size)
    compares = not (problem.loss.built_in and info.per_example)
    return Plan(
        info=info,
        scoring_size=size,
        loss_may_compare=compares,
        scores_whole_splits=compares and not own_loss,
    )
