"""Puts an experiment's parts together, and refuses whatever can't run."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from auxfed.backends.base import Backend
from auxfed.config.choices import check_choices, check_schedules
from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.coordinator.accounting import Accounting, refuse_changing_buffers
from auxfed.coordinator.chunks import choose_chunk_size
from auxfed.coordinator.dispatch import Dispatcher
from auxfed.coordinator.population import Roles
from auxfed.coordinator.rounds import Coordinator
from auxfed.coordinator.selection import Goal
from auxfed.coordinator.state import State
from auxfed.coordinator.store import ClientStore
from auxfed.coordinator.system import System
from auxfed.coordinator.trace import Trace
from auxfed.preparation import checks
from auxfed.preparation.algorithm import build_algorithm, first_state
from auxfed.preparation.data import Objects
from auxfed.preparation.evaluation import check_own_examples, goal_of, metric_names, with_metrics
from auxfed.preparation.fitting import fit
from auxfed.preparation.kernels import choose_kernels
from auxfed.preparation.model import needs_pairs
from auxfed.preparation.participation import with_participation
from auxfed.preparation.personal import set_personal
from auxfed.preparation.pipeline import build_pipeline
from auxfed.preparation.privacy import check_stopping, with_privacy
from auxfed.preparation.privacy_seeds import privacy_seeds
from auxfed.preparation.roles import assign_roles, held_out_weights, target_objective
from auxfed.preparation.trace import read_trace
from auxfed_client.data.examples import Data
from auxfed_client.data.helpers import make_helper
from auxfed_client.data.names import described
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Partition
from auxfed_client.data.stored import StoredData
from auxfed_client.model.network import Network
from auxfed_client.model.personal import ClientModels
from auxfed_client.model.traits import Traits
from auxfed_client.randomness import PrivacySeeds
from auxfed_client.workers import trial
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError, attributed_errors

log = logging.getLogger("auxfed")


@dataclass(frozen=True)
class Setup:
    """An experiment that is ready to run. Whoever starts it hands its parts to the others."""

    experiment: Experiment
    """With every default filled in. The `with_` methods add those that need the device."""
    job: Job
    roles: Roles
    held_out: dict[str, NDArray[np.float64]]
    """For each held-out split, its examples' weights."""
    network: Network
    first_state: State
    accounting: Accounting | None
    goal: Goal | None
    trace: Trace | None
    stored: StoredData

    def with_kernels(self, device: str) -> "Setup":
        """Chooses the kernels."""
        settings = self.experiment.execution
        job, name = choose_kernels(self.job, self.network, self.roles, settings, device)
        experiment = self.experiment.override({"execution.kernels": name})
        return replace(self, job=job, experiment=experiment)

    def with_chunk_size(self, device: str) -> "Setup":
        """Chooses the chunks' size, unless the experiment gives it."""
        size = self.experiment.execution.chunk_size
        size = size or choose_chunk_size(self.job, self.roles.cohort_size, device)
        return replace(self, experiment=self.experiment.override({"execution.chunk_size": size}))

    def with_partition(self, partition: Partition, seed: int) -> "Setup":
        """Returns the same experiment with this partition, and with other batches."""
        experiment, job = self.experiment.model_copy(update={"seed": seed}), self.job
        own, classes = Objective(job.data.train, partition), job.data.classes
        helper = make_helper(experiment.helper, own, classes, job.scaling, seed)
        target = target_objective(job.data, own)
        job = replace(job, seed=seed, partition=partition, target=target, helper=helper)
        job = replace(job, privacy_seeds=PrivacySeeds.plain(seed))
        roles = replace(
            self.roles,
            population=replace(self.roles.population, partition=partition, seed=seed),
            target_clients=replace(
                self.roles.target_clients, partition=target.partition, seed=seed
            ),
        )
        return replace(self, experiment=experiment, job=job, roles=roles)

    def coordinator(
        self, store: ClientStore, backend: Backend, measured: Collection[str] = ()
    ) -> Coordinator:
        """Returns what runs the rounds. The chunks' size must have been chosen."""
        experiment, size = self.experiment, self.experiment.execution.chunk_size
        system = System(experiment.system, experiment.seed, self.trace)
        assert size is not None
        workers = Dispatcher(self.job, self.roles, size, store, backend)
        parts = system, experiment.asynchrony, experiment.outer, store, workers, self.accounting
        return Coordinator(self.job, self.roles, *parts, measured)


def prepare(
    experiment: Experiment,
    objects: Objects,
    data: Data | None = None,
    stored: StoredData | None = None,
    seeds: PrivacySeeds | None = None,
    accepted: bool = False,
) -> Setup:
    """Reads the data, builds the model and tries them. `data` spares reading the source again.

    A run that goes on gives what it `stored` of its data, and its `seeds`. Its settings were
    accepted when it began, so those that only a new run is refused for aren't checked again.
    The same holds for a further seed of a stored run, whose settings are `accepted`.
    """
    given, is_new = objects.named_in(experiment), seeds is None and not accepted
    experiment = with_defaults(given)
    if is_new:
        check_choices(given)
        check_schedules(experiment)
    checks.check_factors(experiment)
    checks.check_auto_lr(experiment, objects.algorithm)
    algorithm = build_algorithm(experiment, objects.algorithm, is_new)
    experiment, fitted = fit(experiment, objects, algorithm, data, stored)
    data, network, own = fitted.data, fitted.network, Objective(fitted.data.train, fitted.partition)
    weighted = (experiment.helper.kind, experiment.helper.method) == ("coreset", "kmeans")
    if weighted and not fitted.traits.per_example:
        raise InputError(
            "helper.method: kmeans weighs examples, so it needs a loss with one value per example"
        )
    personal = set_personal(experiment, algorithm, network)
    first, asynchrony = ClientModels(network.weights(), network.buffers()), experiment.asynchrony
    seeds = seeds or privacy_seeds(experiment, objects, fitted)
    job = Job(
        seed=experiment.seed,
        privacy_seeds=seeds,
        data=data,
        partition=fitted.partition,
        target=target_objective(data, own),
        helper=make_helper(experiment.helper, own, data.classes, fitted.scaling, experiment.seed),
        scaling=fitted.scaling,
        reading=experiment.data,
        model=fitted.recipe,
        frozen=network.frozen(),
        first_buffers=first.buffers,
        layout=network.layout,
        personal=personal,
        traits=fitted.traits,
        engine="loop",
        precision=experiment.execution.precision,
        loss=objects.loss_recipe(experiment),
        metrics=metric_names(experiment.evaluation, fitted.classifies),
        algorithm=algorithm,
        local=experiment.local,
        hooks_by_chunk=experiment.execution.hooks == "by_chunk",
        staleness_exponent=asynchrony.staleness_exponent if asynchrony.is_on else None,
    )
    checks.check_round_size(job.step_sampler, int(job.helper.partition.sizes.max()))
    roles = assign_roles(experiment, job, needs_pairs(network.module))
    if experiment.privacy.protects == "client":
        roles = replace(roles, population=replace(roles.population, seed=seeds.samples))
    roles = with_participation(experiment, job, roles)
    trace = read_trace(experiment, job, roles)
    job = replace(job, pipeline=build_pipeline(experiment, job, roles))
    pipeline, accounting = with_privacy(experiment, job, roles, needs_pairs(network.module))
    job = replace(job, pipeline=pipeline)
    if accounting and is_new:
        check_stopping(experiment)
    asked, ids = experiment.execution.engine, roles.population.ids
    tried = described(trial.trial_client(job, ids), data.names)
    with attributed_errors(f"on client {tried}, in a trial before round 1"):
        job = replace(job, traits=trial.examine(job, network, ids, asked != "loop"))
    if accounting:
        kept = () if pipeline.examples else personal.buffers  # there they would pass on examples
        refuse_changing_buffers([name for name in job.traits.moving_buffers if name not in kept])
    job = replace(job, traits=replace(job.traits, must_be_batched=asked == "batched" and is_new))
    if asked != "loop" and is_new and not (job.traits.obstacle or job.traits.shapes):
        job = replace(job, traits=replace(job.traits, obstacle="all its batches are very large"))
    job = replace(job, engine=_engine(asked, job.traits))
    experiment = experiment.override({"execution.engine": job.engine})
    held_out = held_out_weights(roles, job)
    job = with_metrics(experiment.evaluation, job, network, held_out)
    check_own_examples(experiment.evaluation, job)
    state, goal = state_of(job, first, 0), goal_of(experiment.evaluation, job)
    state = replace(state, algorithm=first_state(experiment.algorithm.name, job, state.x))
    return Setup(
        experiment, job, roles, held_out, network, state, accounting, goal, trace, fitted.stored
    )


def state_of(job: Job, model: ClientModels, round: int) -> State:
    """Returns a state that has this whole model, and nothing else."""
    personal = {"first": job.personal.pack(model, 1)[0]} if job.personal.width else {}
    buffers = {name: model.buffers[name] for name in job.shared_buffers}
    return State(round, model.weights[: job.size], buffers, {}, personal=personal)


def _engine(asked: str, traits: Traits) -> Literal["loop", "batched"]:
    if asked == "batched" and traits.obstacle:
        raise InputError(
            f"execution.engine: batched can't run this model, because {traits.obstacle}. "
            "Use auto or loop"
        )
    return "loop" if asked == "loop" or traits.obstacle else "batched"
