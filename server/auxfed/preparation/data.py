"""Reading an experiment's data, and dealing it out to the clients."""

from dataclasses import dataclass, replace
from typing import Any

from auxfed.config.defaults import data_seed
from auxfed.config.experiment import Experiment
from auxfed_client import partition
from auxfed_client.data import labels, sources
from auxfed_client.data.datasets import from_datasets
from auxfed_client.data.examples import Data
from auxfed_client.errors import InputError
from auxfed_client.partition import Partition
from auxfed_client.settings import is_reference

_DEFAULT_CLIENTS = 10


@dataclass(frozen=True)
class Objects:
    """What a script hands over in place of the experiment's model and data."""

    model: Any = None
    train: Any = None
    test: Any = None

    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]


def read(experiment: Experiment, objects: Objects) -> Data:
    if objects.train is not None:
        return from_datasets(objects.train, objects.test, sources.memory_budget(experiment.data))
    if objects.test is not None:
        raise InputError("test: a test dataset needs train= beside it")
    return sources.read(experiment.data, data_seed(experiment), experiment.partition.clients)


class Datasets:
    """Reads each source once, for many experiments."""

    def __init__(self) -> None:
        self._read: dict[str, Data] = {}

    @staticmethod
    def key(experiment: Experiment) -> str:
        settings = experiment.data
        generated = settings.source == "synthetic" or is_reference(settings.source)
        later = {"normalize", "augment", "test_fraction", "validation_fraction"}
        seeds = (data_seed(experiment), experiment.partition.clients) if generated else ()
        return f"{settings.model_dump_json(exclude=later)}{seeds}"

    def read(self, experiment: Experiment) -> Data:
        if (key := self.key(experiment)) not in self._read:
            self._read[key] = read(experiment, Objects())
        return self._read[key]


def with_data_defaults(experiment: Experiment, objects: Objects, data: Data) -> Experiment:
    """Fills in the settings whose defaults depend on the data."""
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
    normalize = experiment.data.normalize
    return experiment.override({
        "partition.kind": kind,
        "partition.clients": clients or _DEFAULT_CLIENTS,
        "partition.seed": data_seed(experiment),
        "data.normalize": not from_code(experiment, objects) if normalize is None else normalize,
    })  # fmt: skip


def from_code(experiment: Experiment, objects: Objects) -> bool:
    """Whether the examples are the user's own tensors, which are ready for their model."""
    return objects.train is not None or is_reference(experiment.data.source)


def deal(experiment: Experiment, data: Data, own_outputs: int | None) -> tuple[Data, Partition]:
    """Numbers the classes, holds examples out, and gives the others to the clients."""
    if experiment.loss == "cross_entropy":
        data = labels.as_classes(data, own_outputs)
    server = experiment.target.examples if experiment.target.kind == "server" else 0
    data = sources.hold_out(data, experiment.data, server, data_seed(experiment))
    if experiment.partition.kind == "natural":
        assert data.clients is not None
        return data, data.clients
    dealt = partition.split(experiment.partition, len(data.train), lambda: labels.strata(data)[0])
    return replace(data, test_owners=None, validation_owners=None), dealt
