"""Reading an experiment's data, and dividing it among the clients."""

from dataclasses import dataclass, replace
from typing import Any

from aux_opt import Algorithm
from auxfed.config.defaults import data_seed
from auxfed.config.experiment import Experiment
from auxfed_client.data import labels, partition, sources
from auxfed_client.data.collated import Collate, Collated
from auxfed_client.data.datasets import Reading, from_datasets
from auxfed_client.data.examples import IGNORED, Data
from auxfed_client.data.partition import Partition
from auxfed_client.model.criterion import BINARY_LOSSES, CLASS_LOSSES, LossRecipe
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference

_DEFAULT_CLIENTS = 10


@dataclass(frozen=True)
class Objects:
    """What a script hands over in place of the experiment's model, data, loss and algorithm."""

    model: Any = None
    train: Any = None
    test: Any = None
    loss: Any = None
    collate: Any = None
    algorithm: Any = None

    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def named_in(self, experiment: Experiment) -> Experiment:
        """Returns the experiment under the name of the algorithm's class, if one is given."""
        if self.algorithm is None:
            return experiment
        if not isinstance(self.algorithm, Algorithm):
            raise InputError(
                f"algorithm: expected an instance of aux_opt.Algorithm, not {self.algorithm!r}"
            )
        kind = type(self.algorithm)
        name = f"{kind.__module__}:{kind.__name__}"
        return experiment.override({"algorithm.name": name, "algorithm.args": {}})

    def loss_recipe(self, experiment: Experiment) -> LossRecipe:
        return LossRecipe(experiment.loss, self.loss)

    def collate_function(self, experiment: Experiment) -> Collate | None:
        name = experiment.data.collate
        if self.collate is not None and not callable(self.collate):
            raise InputError(f"collate: expected a function, not {self.collate!r}")
        return self.collate or (Reference("data.collate", name).load() if name else None)


def read(experiment: Experiment, objects: Objects, stack_targets: bool = False) -> Data:
    settings = experiment.data
    ignored = getattr(objects.loss_recipe(experiment).load(), "ignore_index", IGNORED)
    collate = objects.collate_function(experiment)
    reading = Reading(
        sources.memory_budget(settings), settings.label, collate, ignored, stack_targets
    )
    if objects.train is not None:
        return from_datasets(objects.train, objects.test, reading)
    if objects.test is not None:
        raise InputError("test: a test dataset needs train= beside it")
    return sources.read(settings, data_seed(experiment), experiment.partition.clients, reading)


def collated(experiment: Experiment, objects: Objects, data: Data) -> Data:
    """Has a built-in source's pairs go through the collate function, as the user's items do."""
    collate = objects.collate_function(experiment)
    if collate is None or from_code(experiment, objects):
        return data
    splits: dict[str, Any] = {n: Collated.around(s, collate) for n, s in data.splits().items()}
    return replace(data, **splits)


class Datasets:
    """A cache that reads each source once, for many experiments."""

    def __init__(self, objects: Objects | None = None) -> None:
        self.objects = objects or Objects()
        self._read: dict[str, Data] = {}

    def key(self, experiment: Experiment) -> str:
        settings = experiment.data
        generated = settings.source == "synthetic" or is_reference(settings.source)
        later = {"normalize", "augment", "test_fraction", "validation_fraction"}
        seeds = (data_seed(experiment), experiment.partition.clients) if generated else ()
        pads_for = experiment.loss if from_code(experiment, self.objects) else ""
        return f"{settings.model_dump_json(exclude=later)}{seeds}{pads_for}"

    def read(self, experiment: Experiment) -> Data:
        if (key := self.key(experiment)) not in self._read:
            self._read[key] = read(experiment, self.objects)
        return self._read[key]


def with_data_defaults(
    experiment: Experiment, objects: Objects, data: Data, algorithm: Algorithm
) -> Experiment:
    """Fills in the settings whose defaults depend on the data, or on the algorithm's class."""
    settings, own = experiment.partition, data.clients
    kind = settings.kind or ("natural" if own else "iid")
    clients = settings.clients
    if own and objects.train is not None:
        kind, clients = "natural", None  # a list of datasets is a list of clients
    if kind == "natural":
        if own is None:
            raise InputError("partition.kind: natural needs data with client ids (see data.client)")
        if clients not in (None, len(own)):
            raise InputError(
                f"partition.clients: the data has {len(own):,} clients, not {clients:,}"
            )
        clients = len(own)
    normalize, evaluation = experiment.data.normalize, experiment.evaluation
    personal = experiment.model.personal or algorithm.personal_patterns or algorithm.keeps_own_model
    own_tests = settings.test_fraction or (data.tests_given and kind == "natural")
    by_client = personal or own_tests or evaluation.fine_tune_steps or evaluation.by_client
    return experiment.override({
        "evaluation.by_client": bool(by_client),
        "partition.kind": kind,
        "partition.clients": clients or _DEFAULT_CLIENTS,
        "partition.seed": data_seed(experiment),
        "data.normalize": not from_code(experiment, objects) if normalize is None else normalize,
    })  # fmt: skip


def from_code(experiment: Experiment, objects: Objects) -> bool:
    """Returns whether the examples are the user's own tensors, which are ready for their model."""
    return objects.train is not None or is_reference(experiment.data.source)


def partitioned(
    experiment: Experiment, objects: Objects, data: Data, own_outputs: int | None
) -> tuple[Data, Partition]:
    """Numbers the classes, holds examples out, and gives the others to the clients."""
    loss = objects.loss_recipe(experiment)
    function = loss.load()
    if loss.built_in == "cross_entropy":
        data = labels.as_classes(data, own_outputs)
    elif loss.built_in == "binary_cross_entropy" or type(function) in BINARY_LOSSES:
        data = labels.as_binary(data)
    elif type(function) in CLASS_LOSSES or (loss.built_in == "model" and own_outputs):
        data = labels.as_they_are(data, own_outputs, getattr(function, "ignore_index", IGNORED))
    server = experiment.target.examples if experiment.target.kind == "server" else 0
    settings, seed, source = experiment.partition, data_seed(experiment), experiment.data
    natural, validation = settings.kind == "natural", 0.0
    if settings.test_fraction:
        if natural and data.test_owners is not None:
            raise InputError("partition.test_fraction: the clients already have test sets")
        source = source.model_copy(update={"test_fraction": 0})
    if experiment.evaluation.by_client:
        validation = source.validation_fraction
        source = source.model_copy(update={"validation_fraction": 0})
    data = sources.hold_out(data, source, server, seed)
    if natural:
        assert data.clients is not None
        divided = data.clients
    else:
        divided = partition.split(settings, len(data.train), lambda: labels.strata(data)[0])
        data = replace(data, test_owners=None, validation_owners=None, clients=None, names=None)
    fractions = settings.test_fraction, validation
    return sources.hold_out_of_each(data, divided, *fractions, settings.min_examples, seed)
