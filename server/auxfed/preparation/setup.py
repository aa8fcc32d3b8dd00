"""Puts an experiment's parts together, and refuses whatever can't run."""

import inspect
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save
from torch import Tensor, nn

from aux_opt import Algorithm
from aux_opt.algorithms import ALGORITHMS
from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.coordinator.population import Population
from auxfed.coordinator.state import State
from auxfed.preparation import data as preparing
from auxfed.preparation import roles
from auxfed.preparation.data import Objects
from auxfed.preparation.fitting import fit
from auxfed.preparation.model import LEFT_OUT, frozen_mark, needs_pairs
from auxfed_client.data.examples import Data
from auxfed_client.data.helpers import make_helper
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Partition
from auxfed_client.model.criterion import load_metric
from auxfed_client.model.frozen import NARROW, as_stored, replace_frozen
from auxfed_client.model.network import Network
from auxfed_client.model.traits import Traits
from auxfed_client.workers import trial
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError, user_errors
from auxfed_common.settings import is_reference
from auxfed_common.usercode import Reference

log = logging.getLogger("auxfed")


@dataclass(frozen=True)
class Setup:
    experiment: Experiment
    """With every default filled in, except those that depend on the device."""
    job: Job
    population: Population
    """The clients that take steps."""
    target_clients: Population
    """Those whose losses f averages, in the target's partition."""
    scoring: dict[str, NDArray[np.float64]]
    """For each held-out split, its examples' weights."""
    network: Network
    first_state: State

    @property
    def cohort_size(self) -> int:
        size = self.experiment.cohort.size
        return len(self.population) if size == "all" else size

    def with_partition(self, partition: Partition, seed: int) -> "Setup":
        """The same experiment, with the clients holding these rows, and with other batches."""
        experiment, job = self.experiment.model_copy(update={"seed": seed}), self.job
        own, classes = Objective(job.data.train, partition), job.data.classes
        helper = make_helper(experiment.helper, own, classes, job.scaling, seed)
        target = roles.target_objective(job.data, own)
        job = replace(job, seed=seed, partition=partition, target=target, helper=helper)
        population = replace(self.population, partition=partition, seed=seed)
        target_clients = replace(self.target_clients, partition=target.partition, seed=seed)
        return replace(
            self,
            experiment=experiment,
            job=job,
            population=population,
            target_clients=target_clients,
        )

    def model_at(self, state: State) -> nn.Module:
        """Returns the model for the user to keep. Its frozen weights become plain tensors."""
        network, job = self.network, self.job
        network.load(state.x)
        network.load_buffers(state.buffers)
        cast = job.model.widened if job.precision == "full" else None
        plain = {n: t.to(cast) if cast and t.dtype in NARROW else t for n, t in job.frozen.items()}
        replace_frozen(network.module, plain)
        return network.module.eval()

    def model_file(self, state: State) -> bytes:
        """The bytes of model.safetensors. It changes nothing, so any thread may call it."""
        network, everything = self.network, self.experiment.model.save == "all"
        trained = dict(zip(map(id, network.parameters), network.views(state.x), strict=True))
        tensors = {}
        for name, value in network.module.state_dict(keep_vars=True).items():
            moved = name in state.buffers and not state.buffers[name].equal(
                self.job.first_buffers[name]
            )
            if isinstance(value, Tensor) and (everything or moved or id(value) in trained):
                tensor = trained.get(id(value), state.buffers.get(name, as_stored(value))).detach()
                # Tied weights get a copy each.
                tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        return save(
            tensors, {"format": "pt"} | ({} if everything else {LEFT_OUT: self._frozen_mark})
        )

    @cached_property
    def _frozen_mark(self) -> str:
        return frozen_mark(self.job.frozen.values())


def prepare(
    experiment: Experiment, objects: Objects, data: Data | None = None, resuming: bool = False
) -> Setup:
    """`data` spares reading the experiment's source again."""
    experiment = with_defaults(experiment)
    algorithm = _algorithm(experiment)
    data = data or preparing.read(experiment, objects)
    experiment = preparing.with_data_defaults(experiment, objects, data)
    fitted = fit(experiment, objects, data)
    data, network, own = fitted.data, fitted.network, Objective(fitted.data.train, fitted.partition)
    weighted = (experiment.helper.kind, experiment.helper.method) == ("coreset", "kmeans")
    if weighted and not fitted.traits.per_example:
        raise InputError(
            "helper.method: kmeans weighs examples, so it needs a loss with one value per example"
        )
    x, buffers = network.weights(), network.buffers()
    job = Job(
        seed=experiment.seed,
        data=data,
        partition=fitted.partition,
        target=roles.target_objective(data, own),
        helper=make_helper(experiment.helper, own, data.classes, fitted.scaling, experiment.seed),
        scaling=fitted.scaling,
        reading=experiment.data,
        model=fitted.recipe,
        frozen=network.frozen(),
        first_buffers=buffers,
        size=network.size,
        traits=fitted.traits,
        engine="loop",
        precision=experiment.execution.precision,
        loss=objects.loss_recipe(experiment),
        metrics=("accuracy",) * fitted.classifies + _own_metrics(experiment.evaluation.metrics),
        algorithm=algorithm,
        local=experiment.local,
    )
    population, target_clients = roles.populations(experiment, job, needs_pairs(network.module))
    asked = experiment.execution.engine
    with user_errors(
        f"on client {trial.trial_client(job, population.ids)}, in a trial before round 1"
    ):
        job = replace(job, traits=trial.examine(job, network, population.ids, asked != "loop"))
    if asked == "auto" and not (job.traits.obstacle or job.traits.shapes):
        job = replace(job, traits=replace(job.traits, obstacle="all its batches are very large"))
    job = replace(job, engine=_engine(asked, job.traits, resuming))
    experiment = experiment.override({"execution.engine": job.engine})
    with user_errors("by the algorithm, before round 1"):
        first_state = State(0, x, buffers, algorithm.start(x))
    scoring = roles.scoring(experiment, job)
    return Setup(experiment, job, population, target_clients, scoring, network, first_state)


def _algorithm(experiment: Experiment) -> Algorithm:
    settings = experiment.algorithm
    if is_reference(settings.name):
        own = Reference("algorithm.name", settings.name, settings.args)()
        if not isinstance(own, Algorithm):
            raise InputError(f"algorithm.name: {settings.name} must subclass aux_opt.Algorithm")
        return own
    values = dict(experiment.local) | dict(settings)
    kind = ALGORITHMS.get((settings.name, settings.form)) or ALGORITHMS[settings.name, None]
    return kind(**{name: values[name] for name in inspect.signature(kind).parameters})


def _own_metrics(names: list[str]) -> tuple[str, ...]:
    own = tuple(name for name in names if is_reference(name))
    taken = {"loss"}
    for name in own:
        load_metric(name)
        if (short := name.rpartition(":")[2]) in taken:
            raise InputError(f"evaluation.metrics: test_{short} is taken. Rename {name}")
        taken.add(short)
    return own


def _engine(asked: str, traits: Traits, resuming: bool) -> Literal["loop", "batched"]:
    """A stored run doesn't say whether `batched` was asked for or chosen, so it counts as auto."""
    if asked == "batched" and traits.obstacle:
        if not resuming:
            raise InputError(
                f"execution.engine: batched can't run this model, because {traits.obstacle}. "
                "Use auto or loop"
            )
        log.warning(
            "This run was batched, and goes on with the loop engine, because %s. That changes how "
            "its sums round.",
            traits.obstacle,
        )
    return "loop" if asked == "loop" or traits.obstacle else "batched"
