"""Reading an experiment's data, and dividing it among the clients."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aux_opt import Algorithm
from auxfed.config.defaults import data_seed
from auxfed.config.experiment import Experiment
from auxfed_client.data import holdout, index_files, labels, partition, sources
from auxfed_client.data.collated import Collate, Collated
from auxfed_client.data.datasets import from_datasets
from auxfed_client.data.examples import IGNORED, Data
from auxfed_client.data.gathering import Reading
from auxfed_client.data.partition import Partition
from auxfed_client.model.criterion import BINARY_LOSSES, CLASS_LOSSES, LossRecipe
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference

log = logging.getLogger("auxfed")

_DEFAULT_CLIENTS = 10
_HELD_OUT = re.compile(r"(?i)(test|val|valid|validation)([-_. ].*)?")
_IN_ROWS = ("huggingface", "csv", "parquet", "leaf")
"""The sources that may pad their targets, or feed a collate function, as they are read."""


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
        return LossRecipe(experiment.loss, self.loss, experiment.evaluation.outputs)

    def collate_function(self, experiment: Experiment) -> Collate | None:
        name = experiment.data.collate
        if self.collate is not None and not callable(self.collate):
            raise InputError(f"collate: expected a function, not {self.collate!r}")
        return self.collate or (Reference("data.collate", name).load() if name else None)


def read(experiment: Experiment, objects: Objects, stack_targets: bool = False) -> Data:
    settings = experiment.data
    ignored = getattr(objects.loss_recipe(experiment).load(), "ignore_index", IGNORED)
    collate = objects.collate_function(experiment)
    budget, natural = sources.memory_budget(settings), experiment.partition.kind == "natural"
    reading = Reading(budget, settings.label, collate, ignored, stack_targets, natural)
    if objects.train is not None:
        return from_datasets(objects.train, objects.test, settings, reading)
    if objects.test is not None:
        raise InputError("test: a test dataset needs train= beside it")
    return sources.read(settings, data_seed(experiment), experiment.partition.clients, reading)


def assigned(experiment: Experiment, data: Data) -> Data:
    """Gives the examples the clients in `partition.path`, if there is one."""
    path = experiment.partition.path
    return index_files.assign(data, path) if path else data


def collated(experiment: Experiment, objects: Objects, data: Data) -> Data:
    """Has a built-in source's pairs go through the collate function, as the user's items do."""
    collate = objects.collate_function(experiment)
    if collate is None or data.train.form.collated:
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
        later = {"normalize", "augment", "test_fraction", "validation_fraction", "rules"}
        seeds = (data_seed(experiment), experiment.partition.clients) if generated else ()
        own = from_code(experiment, self.objects)
        pads_for = experiment.loss if own or settings.source in _IN_ROWS else ""
        how = settings.uncorrected, own and experiment.partition.kind == "natural", pads_for
        return f"{settings.model_dump_json(exclude=later)}{seeds}{how}"

    def read(self, experiment: Experiment) -> Data:
        if (key := self.key(experiment)) not in self._read:
            self._read[key] = read(experiment, self.objects)
        return self._read[key]


def with_data_defaults(
    experiment: Experiment, objects: Objects, data: Data, algorithm: Algorithm
) -> Experiment:
    """Fills in the settings whose defaults depend on the data, or on the algorithm's class."""
    kind, clients = _kind_and_clients(experiment, objects, data)
    settings, normalize, evaluation = (
        experiment.partition,
        experiment.data.normalize,
        experiment.evaluation,
    )
    if normalize is None:
        normalize = not from_code(experiment, objects) and data.train.form.plain_inputs
    personal = experiment.model.personal or algorithm.personal_patterns or algorithm.keeps_own_model
    own_tests = settings.test_fraction or (data.tests_given and kind in ("natural", "file"))
    by_client = personal or own_tests or evaluation.fine_tune_steps or evaluation.by_client
    if kind == "natural" and (held := [*filter(_HELD_OUT.fullmatch, data.names or ())]):
        log.warning(
            "A client named %r is trained on. A test set goes in data.test_path, or test=.", held[0]
        )
    if (
        experiment.data.source == "synthetic"
        and objects.train is None
        and data.clients
        and len(data.clients) != clients
    ):
        # Or a resumed run would generate as many as its partition has.
        experiment = experiment.override({"data.args.clients": len(data.clients)})
    return experiment.override({
        "evaluation.by_client": bool(by_client),
        "partition.kind": kind,
        "partition.clients": clients,
        "partition.seed": data_seed(experiment),
        "data.normalize": normalize,
    })  # fmt: skip


def _kind_and_clients(experiment: Experiment, objects: Objects, data: Data) -> tuple[str, int]:
    settings, source, own = experiment.partition, experiment.data, data.clients
    kind, clients = settings.kind, settings.clients
    if own and settings.path:
        return "file", len(own)
    if (
        own
        and objects.train is not None
        and (not source.client or isinstance(objects.train, Sequence))
    ):
        return "natural", len(own)  # a list of datasets is a list of clients
    # A folder of Parquet files is as often one table in pieces.
    in_pieces = (
        own and source.source == "parquet" and not source.client and clients not in (None, len(own))
    )
    if (kind := kind or ("natural" if own and not in_pieces else "iid")) != "natural":
        return kind, clients or _DEFAULT_CLIENTS
    if own is None:
        raise InputError("partition.kind: natural needs data with client ids (see data.client)")
    if clients not in (None, len(own)):
        raise InputError(f"partition.clients: the data has {len(own):,} clients, not {clients:,}")
    return kind, len(own)


def from_code(experiment: Experiment, objects: Objects) -> bool:
    """Returns whether the examples are the user's own tensors, which are ready for their model."""
    return objects.train is not None or is_reference(experiment.data.source)


def partitioned(
    experiment: Experiment, objects: Objects, data: Data, own_outputs: int | None
) -> tuple[Data, Partition]:
    """Numbers the classes, gives the examples to the clients, and holds some of each one's out."""
    data, clients = divided(experiment, objects, data, own_outputs)
    settings, by_client = experiment.partition, experiment.evaluation.by_client
    fractions = settings.test_fraction, experiment.data.validation_fraction if by_client else 0
    data, clients = holdout.hold_out_of_each(
        data, clients, *fractions, settings.min_examples, data_seed(experiment)
    )
    return holdout.filled(data), clients


def divided(
    experiment: Experiment, objects: Objects, data: Data, own_outputs: int | None
) -> tuple[Data, Partition]:
    """Holds out the examples that are no client's, and gives the others to the clients."""
    data = _labelled(objects.loss_recipe(experiment), data, own_outputs)
    server = experiment.target.examples if experiment.target.kind == "server" else 0
    settings, source = experiment.partition, experiment.data
    if settings.test_fraction:
        if settings.kind == "natural" and data.test_owners is not None:
            raise InputError("partition.test_fraction: the clients already have test sets")
        source = source.model_copy(update={"test_fraction": 0})
    if experiment.evaluation.by_client:
        source = source.model_copy(update={"validation_fraction": 0})
    data = holdout.hold_out(data, source, server, data_seed(experiment))
    if (
        settings.path
        and data.clients
        and (unused := len(data.train) - int(data.clients.starts[-1]))
    ):
        log.warning(
            "%s training rows aren't in %s, and are left out.", f"{unused:,}", settings.path
        )
        data = data.keeping(np.flatnonzero(data.clients.owners(len(data.train)) >= 0))
    if settings.kind in ("natural", "file"):
        assert data.clients is not None
        return data, data.clients
    if data.by_position and settings.kind in ("shards", "dirichlet"):
        log.warning(
            "The targets have a class for each position, so %s goes by their mean.", settings.kind
        )
    old = source.uncorrected
    clients = partition.split(settings, len(data.train), lambda: labels.strata(data, old)[0], old)
    return replace(
        data, test_owners=None, validation_owners=None, clients=None, names=None
    ), clients


def _labelled(loss: LossRecipe, data: Data, own_outputs: int | None) -> Data:
    """Gives the targets the form that the loss takes."""
    function = loss.load()
    if loss.built_in == "cross_entropy":
        return labels.with_positions(labels.as_classes(data, own_outputs))
    if loss.built_in == "binary_cross_entropy" or type(function) in BINARY_LOSSES:
        return labels.as_binary(data)
    if type(function) in CLASS_LOSSES or (loss.built_in == "model" and own_outputs):
        ignored = getattr(function, "ignore_index", IGNORED)
        return labels.with_positions(labels.as_they_are(data, own_outputs, ignored))
    return data
