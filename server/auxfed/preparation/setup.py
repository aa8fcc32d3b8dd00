"""Puts an experiment's parts together, and refuses whatever can't run."""

import inspect
from dataclasses import dataclass, replace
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
from auxfed.preparation import model as modelling
from auxfed.preparation import roles
from auxfed.preparation.data import Objects
from auxfed_client.data import labels
from auxfed_client.data.augment import build_augment
from auxfed_client.data.examples import Data
from auxfed_client.data.helpers import make_helper
from auxfed_client.data.scaling import Scaling
from auxfed_client.engines import trial
from auxfed_client.errors import InputError, blame
from auxfed_client.feed import Feed
from auxfed_client.job import Job, ModelRecipe
from auxfed_client.losses import load_measure
from auxfed_client.models import BuiltIn
from auxfed_client.network import Network
from auxfed_client.objective import Objective
from auxfed_client.partition import Partition
from auxfed_client.randomness import seed_globals
from auxfed_client.sampling import Plan
from auxfed_client.settings import is_reference
from auxfed_client.usercode import Reference


@dataclass(frozen=True)
class Setup:
    experiment: Experiment
    """With every default filled in, except those that depend on the device."""
    job: Job
    population: Population
    """The clients that take steps."""
    holders: Population
    """Those whose losses f averages, in the target's partition."""
    scoring: dict[str, NDArray[np.float64]]
    """For each held-out split, its examples' weights."""
    network: Network
    first_state: State

    @property
    def cohort_size(self) -> int:
        size = self.experiment.cohort.size
        return len(self.population) if size == "all" else size

    def redealt(self, partition: Partition, seed: int) -> "Setup":
        """The same experiment, with the clients holding these rows, and with other batches."""
        experiment, job = self.experiment.model_copy(update={"seed": seed}), self.job
        own, classes = Objective(job.data.train, partition), job.data.classes
        helper = make_helper(experiment.helper, own, classes, job.scaling, seed)
        target = roles.target_objective(job.data, own)
        job = replace(job, seed=seed, partition=partition, target=target, helper=helper)
        population = replace(self.population, partition=partition, seed=seed)
        holders = replace(self.holders, partition=target.partition, seed=seed)
        return replace(self, experiment=experiment, job=job, population=population, holders=holders)

    def model_at(self, state: State) -> nn.Module:
        self.network.load(state.x)
        self.network.load_buffers(state.buffers)
        return self.network.module.eval()

    def model_file(self, state: State) -> bytes:
        """The bytes of model.safetensors. It changes nothing, so any thread may call it."""
        network = self.network
        trained = dict(zip(map(id, network.parameters), network.views(state.x), strict=True))
        tensors = {
            name: trained.get(id(value), state.buffers.get(name, value)).detach()
            for name, value in network.module.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        }
        # Tied weights get a copy each.
        own = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
        return save(own, {"format": "pt"})


def prepare(experiment: Experiment, objects: Objects, data: Data | None = None) -> Setup:
    """`data` spares reading the experiment's source again."""
    experiment = with_defaults(experiment)
    algorithm = _algorithm(experiment)
    data = data or preparing.read(experiment, objects)
    experiment = preparing.with_data_defaults(experiment, objects, data)
    dtype, seed = getattr(torch, experiment.dtype), experiment.seed
    example, scaling = data.train.take(torch.zeros(2, dtype=torch.int64))[0], Scaling(dtype)

    # The user's model decides how the data is read, and the data decides a built-in model's size.
    if factory := modelling.own_factory(experiment.model, objects.model):
        recipe = ModelRecipe(factory, seed, dtype)
        module = recipe.build(scaling(example))
        indices = modelling.has_embedding(module) or preparing.from_code(experiment, objects)
        scaling = replace(scaling, keep_integers=indices)
        outputs = modelling.output_width(module, scaling(example))
        data, partition = preparing.deal(experiment, data, outputs)
    else:
        data, partition = preparing.deal(experiment, data, None)
    if experiment.data.normalize:
        scaling = scaling.fitted(data.train, seed)
    client, batch = _trial_batch(experiment, data, partition, scaling)
    if not factory:
        shape, outputs = tuple(batch[0].shape[1:]), labels.count_outputs(data, experiment.loss)
        built_in = BuiltIn(experiment.model.name, shape, outputs, experiment.model.args)
        recipe = ModelRecipe(built_in, seed, dtype)
        module = recipe.build()
    if experiment.model.weights:
        modelling.load_weights(module, experiment.model.weights)

    network, name = Network(module), None if factory else experiment.model.name
    traits, classifies = modelling.examine(network, experiment.loss, batch, client, name)
    own = Objective(data.train, partition)
    job = Job(
        seed=seed,
        data=data,
        partition=partition,
        target=roles.target_objective(data, own),
        helper=make_helper(experiment.helper, own, data.classes, scaling, seed),
        scaling=scaling,
        reading=experiment.data,
        model=recipe,
        frozen=network.frozen(),
        size=network.size,
        traits=traits,
        engine="loop",
        loss=experiment.loss,
        metrics=("accuracy",) * classifies + _own_metrics(experiment.evaluation.metrics),
        algorithm=algorithm,
        local=experiment.local,
    )
    job = replace(job, engine=_engine(experiment.execution.engine, job))
    experiment = experiment.override({"execution.engine": job.engine})
    population, holders = roles.populations(experiment, job, trial.needs_pairs(network))
    x = network.weights()
    with blame("by the algorithm, before round 1"):
        first_state = State(0, x, network.buffers(), algorithm.start(x))
    scoring = roles.scoring(experiment, job)
    return Setup(experiment, job, population, holders, scoring, network, first_state)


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


def _trial_batch(
    experiment: Experiment, data: Data, partition: Partition, scaling: Scaling
) -> tuple[int, tuple[Tensor, Tensor]]:
    """The largest client, and a few of its examples as training would see them."""
    client, size = int(partition.sizes.argmax()), trial.CLIENTS * trial.WIDTH
    rows = partition.rows(client)
    rows = rows[np.linspace(0, len(rows) - 1, size).astype(int)]
    seed_globals(0)
    feed = Feed(data.train, scaling, build_augment(experiment.data.augment), torch.device("cpu"))
    batch = next(feed.batches(Plan.of([(rows, [size])], [0])))
    return client, (batch.inputs, batch.targets)


def _own_metrics(names: list[str]) -> tuple[str, ...]:
    own = tuple(name for name in names if is_reference(name))
    taken = {"loss"}
    for name in own:
        load_measure("evaluation.metrics", name)
        if (short := name.rpartition(":")[2]) in taken:
            raise InputError(f"evaluation.metrics: test_{short} is taken. Rename {name}")
        taken.add(short)
    return own


def _engine(asked: str, job: Job) -> Literal["loop", "batched"]:
    if asked == "batched" and job.traits.obstacle:
        raise InputError(
            f"execution.engine: batched can't run this model, because {job.traits.obstacle}. "
            "Use auto or loop"
        )
    widest = job.step_sampler.width(int(job.helper.partition.sizes.max()))
    # A huge batch has to go through the model in pieces, which is the loop engine's way.
    suits = not job.traits.obstacle and widest <= max(512, job.traits.examples_at_once())
    return "batched" if asked == "batched" or (asked == "auto" and suits) else "loop"
