"""Reading an experiment's data, and dividing it among the clients."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from aux_opt import Algorithm
from aux_opt.interface.algorithm import overrides
from auxfed.config.defaults import data_seed, with_stream
from auxfed.config.experiment import Experiment
from auxfed.preparation.pretrained import is_model_folder
from auxfed_client.data import holdout, labels
from auxfed_client.data.choices import Choices
from auxfed_client.data.collated import Collate, Collated
from auxfed_client.data.examples import IGNORED, Data
from auxfed_client.data.gathering import Reading
from auxfed_client.data.partition import Partition
from auxfed_client.data.stored import StoredData
from auxfed_client.model.criterion import BINARY_LOSSES, CLASS_LOSSES, LossRecipe
from auxfed_client.model.language import LLAMA, PRETRAINED
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import SOURCES, PartitionSettings
from auxfed_common.usercode import Reference

log = logging.getLogger("auxfed")

_DEFAULT_CLIENTS = 10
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


def read(
    experiment: Experiment,
    objects: Objects,
    stored: StoredData | None = None,
    stack_targets: bool = False,
) -> Data:
    """Reads the source or the script's datasets, as a `stored` run did if there is one."""
    settings, stored = experiment.data, stored or StoredData()
    reading = Reading(
        budget=stored.readers.budget(settings),
        label=settings.label if isinstance(settings.label, str) else None,
        collate=objects.collate_function(experiment),
        ignored=_ignored(objects.loss_recipe(experiment).load()),
        stack_targets=stack_targets,
        natural=experiment.partition.kind == "natural",
        private=is_private(experiment, stored),
        encoding=stored.encoding,
        lazy=_lazy(experiment),
    )
    if objects.train is not None:
        return stored.readers.from_datasets(objects.train, objects.test, settings, reading)
    if objects.test is not None:
        raise InputError("test: a test dataset needs train= beside it")
    clients = experiment.partition.clients
    return stored.readers.read(settings, data_seed(experiment), clients, reading)


def _lazy(experiment: Experiment) -> bool | None:
    """Returns `data.lazy`, or false where the run needs all the examples or labels at its start."""
    needs = {
        "privacy, whose noise follows from all the examples": experiment.privacy.protects,
        "a partition by label": experiment.partition.kind in ("dirichlet", "shards"),
        "a scenario that goes by the classes": any(p.needs_classes for p in experiment.phases),
        "MixUp or CutMix": experiment.data.mixes,
        f"helper.kind: {experiment.helper.kind}": experiment.helper.kind != "own",
    }
    for need in (need for need, is_on in needs.items() if is_on):
        if experiment.data.lazy:
            raise InputError(f"data.lazy: it can't go with {need}")
        return False
    return experiment.data.lazy


def is_private(experiment: Experiment, stored: StoredData) -> bool:
    """Returns whether no training example may decide how others are read, or the model's shape."""
    return bool(experiment.privacy.protects) and stored.readers.guarded


def _ignored(loss: Any) -> int:
    """Returns the label that a loss skips. Some have None, or a list, for `ignore_index`."""
    index = getattr(loss, "ignore_index", None)
    return int(index) if isinstance(index, Integral) else IGNORED


def assigned(experiment: Experiment, data: Data, stored: StoredData) -> Data:
    """Gives the examples the clients in `partition.path`, if there is one."""
    path = experiment.partition.path
    return stored.readers.assign(data, path) if path else data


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
        later = {"normalize", "augment", "test_fraction", "validation_fraction", "classes"}
        later |= {"subset", "phases"}
        if settings.source == "text" or "tokenizer" in settings.args:  # its reader holds text out
            later -= {"test_fraction", "validation_fraction"}
        seeds = (data_seed(experiment), experiment.partition.clients) if generated else ()
        own = from_code(experiment, self.objects)
        pads_for = experiment.loss if own or settings.source in _IN_ROWS else ""
        private = bool(experiment.privacy.protects) and not is_built_in(experiment, self.objects)
        how = private, own and experiment.partition.kind == "natural", pads_for, _lazy(experiment)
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
    settings = experiment.partition
    normalize = experiment.data.normalize
    evaluation = experiment.evaluation
    if normalize is None:
        normalize = not from_code(experiment, objects) and data.train.form.plain_inputs
        normalize &= not data.packed
        normalize &= is_built_in(experiment, objects) or not experiment.privacy.protects
    personal = experiment.model.personal or algorithm.personal_patterns or algorithm.keeps_own_model
    personal = personal or overrides(algorithm, "personalise", "predict")
    own_tests = settings.test_fraction or (data.tests_given and kind in ("natural", "file"))
    by_client = personal or own_tests or evaluation.fine_tune_steps or evaluation.by_client
    if (
        experiment.data.source == "synthetic"
        and objects.train is None
        and data.clients
        and len(data.clients) != clients
    ):
        # Or a resumed run would generate as many as its partition has.
        experiment = experiment.override({"data.args.clients": len(data.clients)})
    if data.packed:
        experiment = _with_text_defaults(experiment, objects)
    return experiment.override({
        "evaluation.by_client": bool(by_client),
        "partition.kind": kind,
        "partition.clients": clients,
        "partition.seed": data_seed(experiment),
        "data.normalize": normalize,
    })  # fmt: skip


def _with_text_defaults(experiment: Experiment, objects: Objects) -> Experiment:
    if "name" not in experiment.model.model_fields_set and objects.model is None:
        name = PRETRAINED if is_model_folder(experiment.model.weights) else LLAMA
        experiment = experiment.override({"model.name": name})
    return with_stream(experiment)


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
        own
        and source.source in ("parquet", "huggingface")
        and not source.client
        and clients not in (None, len(own))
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


def is_built_in(experiment: Experiment, objects: Objects) -> bool:
    """Returns whether the data is a public dataset, or is generated."""
    return objects.train is None and experiment.data.source in SOURCES


@dataclass(frozen=True)
class Division:
    """The steps from a source's examples to the clients', and the choices that they make."""

    experiment: Experiment
    objects: Objects
    stored: StoredData
    choices: Choices
    public_fraction: float = 0.0
    """Of the training examples, for the algorithm's use on the coordinator."""

    def partitioned(self, data: Data, own_outputs: int | None) -> tuple[Data, Partition]:
        """Numbers the classes, gives the clients their examples, and holds some of each's out."""
        experiment, settings = self.experiment, self.experiment.partition
        data, clients = self.divided(data, own_outputs)
        validation = experiment.data.validation_fraction if experiment.evaluation.by_client else 0
        if data.packed:  # its reader has held them out
            validation = 0
        data, clients = holdout.hold_out_of_each(
            data,
            clients,
            test=settings.test_fraction,
            validation=validation,
            least=settings.min_examples,
            seed=data_seed(experiment),
            choices=self.choices,
        )
        means, normalize = None, experiment.data.normalize
        if is_private(experiment, self.stored):
            means = normalize["mean"] if isinstance(normalize, dict) else 0.0
        return holdout.filled(holdout.with_own_tests(data), self.choices, means), clients

    def divided(self, data: Data, own_outputs: int | None) -> tuple[Data, Partition]:
        """Holds out the examples that are no client's, and gives the others to the clients."""
        experiment, settings = self.experiment, self.experiment.partition
        self.choices.check_sizes(data)
        if has_clients := settings.kind in ("natural", "file"):
            self.choices.check_clients(data, settings.path)
            data = self.choices.own_clients(data)
        if experiment.data.classes:
            data = labels.as_listed(data, experiment.data.classes)
        loss = self.objects.loss_recipe(experiment)
        data = _labelled(loss, data, own_outputs)
        if isinstance(experiment.data.label, list) and loss.built_in == "cross_entropy":
            labels.check_shares(data)
        data = self._held_out(data)
        data = _without_unlisted(data, settings) if has_clients else replace(data, clients=None)
        if count := experiment.data.subset:
            data = holdout.subset(data, count, data_seed(experiment), self.choices)
        if has_clients:
            assert data.clients is not None
            return data, data.clients
        if data.by_position and settings.kind in ("shards", "dirichlet"):
            log.warning(
                "The targets have a class for each position, so %s goes by their mean.",
                settings.kind,
            )
        split = partial(self.stored.readers.split, settings, data)
        pooled = replace(data, test_owners=None, validation_owners=None, clients=None, names=None)
        return pooled, self.choices.partition("clients", split)

    def _held_out(self, data: Data) -> Data:
        experiment = self.experiment
        settings = self.experiment.partition
        source = self.experiment.data
        if settings.test_fraction:
            listed = data.client_test is not None or (data.tests_given and data.rows is not None)
            if (data.test_owners is not None and settings.kind == "natural") or listed:
                hint = ". Text has them by data.test_fraction" if data.packed else ""
                raise InputError(
                    f"partition.test_fraction: the clients already have test sets{hint}"
                )
            source = source.model_copy(update={"test_fraction": 0})
        if data.packed:
            source = source.model_copy(update={"validation_fraction": 0})
        if source.validation_fraction and data.validation is not None:
            raise InputError("data.validation_fraction: the data already has a validation set")
        if experiment.evaluation.by_client:
            source = source.model_copy(update={"validation_fraction": 0})
        server = math.ceil(self.public_fraction * len(data.train))
        if server and experiment.privacy.protects and settings.kind == "natural":
            raise InputError(
                "privacy: the algorithm's public_fraction would hand the coordinator examples that "
                "belong to the clients. It needs pooled data, which is divided afterwards"
            )
        server = experiment.target.examples if experiment.target.kind == "server" else server
        return holdout.hold_out(data, source, server, data_seed(experiment), self.choices)


def _without_unlisted(data: Data, settings: PartitionSettings) -> Data:
    """Leaves out the training rows that a partition's file gives to nobody."""
    if not (settings.path and data.clients):
        return data
    held = np.flatnonzero(data.clients.owners(len(data.train)) >= 0)
    if not (unused := len(data.train) - len(held)):
        return data
    log.warning("%s training rows aren't in %s, and are left out.", f"{unused:,}", settings.path)
    return data.keeping(held)


def _labelled(loss: LossRecipe, data: Data, own_outputs: int | None) -> Data:
    """Gives the targets the form that the loss takes."""
    function = loss.load()
    if loss.built_in == "cross_entropy":
        return labels.with_positions(labels.as_classes(data, own_outputs))
    if loss.built_in == "binary_cross_entropy" or type(function) in BINARY_LOSSES:
        return labels.as_binary(data)
    if type(function) in CLASS_LOSSES or (loss.built_in == "model" and own_outputs):
        return labels.with_positions(labels.as_they_are(data, own_outputs, _ignored(function)))
    return data
