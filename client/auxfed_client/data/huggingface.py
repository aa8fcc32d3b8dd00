"""Hugging Face's datasets, by name, from disk or as objects, and Flower's partitions of them.

These datasets need the extra `datasets`. `data.path` is a name on the hub, a folder from
`save_to_disk`, or a folder of files that `load_dataset` reads. A folder that has only tables is
read by its files' names, unless `subset`, `split` or `test_split` is set. For folders of images by
client, use `image_folder`. Loading by name has been tested only against a stand-in for the hub.

From Python, `train=` takes a `Dataset`, a `DatasetDict`, a list or a mapping with either for each
client, or Flower's `FederatedDataset` or `Partitioner`. A transform or a format is applied, and
`data.label`, `data.client` and `data.args` hold there too.

The label is `data.label`, or else `label`, `labels` or the only `ClassLabel`. The model gets one
input by position, and several by name:

- If the dataset has images or arrays, such as `input_ids`, those columns are the inputs. The others
  are left out with a warning, unless `features` lists them.
- With `data.args.tokenizer`, the input is the tokens of its one column of text, or of the one or
  two in `features`. Without a label, one column is packed into blocks. Under `data.pack: false`
  each row's tokens are its target too, for `loss: model`.
- If it has only single values, it is read as a table, with a table's options.
- With a collate function, the inputs are whatever that makes of the rows.
"""

import glob
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from auxfed_client.data.arrays import one_label
from auxfed_client.data.examples import Data, Stored
from auxfed_client.data.files import Files, is_hidden, is_in_pieces
from auxfed_client.data.gathering import Reading, gather
from auxfed_client.data.items import target_key
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.text import documents
from auxfed_common.errors import InputError, reading, suggestion, user_errors
from auxfed_common.imports import optional
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import HubOptions, TextOptions

if TYPE_CHECKING:
    from auxfed_client.data.table import Table

_TEST_NAMES = ("test", "validation", "valid", "val")
"""What the split that measures a model may be called, with the likeliest first."""
_TABLES = (".csv", ".tsv", ".parquet", ".json", ".jsonl", ".arrow", ".txt")


def is_dataset(given: Any) -> bool:
    return _is(given, "Dataset")


def _is(given: Any, kind: str) -> bool:
    """Checks a type without importing `datasets`, which whoever made such an object has done."""
    return isinstance(given, getattr(sys.modules.get("datasets"), kind, ()))


def read(settings: DataSettings, how: Reading) -> Data:
    """Reads a folder from `save_to_disk`, or whatever `load_dataset` finds under that name."""
    assert settings.path is not None
    options = HubOptions.of(settings.args)
    if options.tokenizer and settings.pack and not how.collate and _is_plain_text(settings):
        text = TextOptions.of({"tokenizer": options.tokenizer, "length": options.length})
        return documents.from_files(settings, text)  # `datasets` would drop the ends of lines
    if files := _named_files(settings):
        return _read_files(files, settings, options, how)
    splits = _load(settings.path, options)
    train, test = _split(splits, options.split, "split"), None
    if settings.test_path:
        others = _load(settings.test_path, options)
        test = _split(others, options.test_split or _test_name(others) or "train", "test_split")
    elif name := options.test_split or _test_name(splits.keys() - {options.split}):
        test = _split(splits, name, "test_split")
    return from_parts([train], [] if test is None else [test], None, None, None, settings, how)


def _is_plain_text(settings: DataSettings) -> bool:
    assert settings.path is not None
    files = settings.path.rglob("[!.]*") if settings.path.is_dir() else [settings.path]
    return {file.suffix for file in files if file.is_file()} == {".txt"}


def _is_saved(path: Path) -> bool:
    return any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))


def _named_files(settings: DataSettings) -> Files | None:
    """Returns a folder's tables, if their names say more than `load_dataset` would heed."""
    path = settings.path
    assert path is not None
    if not path.is_dir() or _is_saved(path) or {"subset", "split", "test_split"} & {*settings.args}:
        return None
    shown = (f for f in path.rglob("*") if not any(map(is_hidden, f.relative_to(path).parts)))
    if not all(file.is_dir() or file.suffix in _TABLES for file in shown):
        return None  # it has images, or a README that names its splits

    def whole(folder: Path) -> bool:
        return (folder / "state.json").is_file() or is_in_pieces(folder, settings.layout)

    if settings.test_path and (settings.test_path / "dataset_dict.json").is_file():
        return None
    files = Files.of(settings, whole=whole)
    has_own_tests = files.test and not settings.test_path
    return files if len(files.names or ()) > 1 or has_own_tests else None


def _read_files(files: Files, settings: DataSettings, options: HubOptions, how: Reading) -> Data:
    """Reads each file by itself. As in a `DatasetDict`, validation beside a test set is unused."""
    parts = [_load(file, options)["train"] for file in files.train + files.test]
    cut = len(files.train)
    train, tests = parts[:cut], parts[cut : len(parts) - files.validation]
    if files.names is None or len(files.names) < 2:
        return from_parts(train, tests, None, None, None, settings, how)
    ends = np.cumsum([sum(map(len, side)) for side in (train, tests)])
    own, tested, _ = np.split(files.row_owners([*map(len, parts)]), ends)
    clients = Partition.of_owners(own, len(files.names))
    return from_parts(train, tests, clients, tested, files.names, settings, how)


def _load(path: Path, options: HubOptions) -> dict[str, Any]:
    datasets = optional("datasets", "data.source: huggingface", "datasets")
    with reading(
        path if path.is_absolute() else f"{path}, which is no folder, as a name on the hub"
    ):
        if _is_saved(path):
            loaded = datasets.load_from_disk(path)
        elif path.is_file():
            loaded = datasets.load_dataset(
                path.parent.as_posix(), data_files=glob.escape(path.name)
            )
        else:
            loaded = datasets.load_dataset(
                path.as_posix(), options.subset, revision=options.revision
            )
    return {"train": loaded} if is_dataset(loaded) else dict(loaded)


def _split(splits: Mapping[str, Any], name: str, key: str) -> Any:
    if name not in splits:
        raise InputError(f"data.args.{key}: no split is {name!r}. {suggestion(name, splits)}")
    return splits[name]


def _test_name(names: Any) -> str | None:
    return next((name for name in _TEST_NAMES if name in names), None)


def unpacked(train: Any, test: Any) -> tuple[Any, Any]:
    """Returns the datasets in a `DatasetDict`, in each client's, or in Flower's objects."""
    if hasattr(train, "load_partition"):
        with user_errors("while loading Flower's partitions"):
            train, test = _partitions(train, test)
    if _has_splits(train):
        return train["train"], _own_test(train) if test is None else test
    parts = [*train.values()] if isinstance(train, Mapping) else train
    if not (isinstance(parts, list | tuple) and parts and all(map(_has_splits, parts))):
        return train, test
    sides: list[Any] = [[part["train"] for part in parts], [*map(_own_test, parts)]]
    has_tests = test is None and any(part is not None for part in sides[1])
    if isinstance(train, Mapping):
        sides = [dict(zip(train, side, strict=True)) for side in sides]
    return sides[0], sides[1] if has_tests else test


def _has_splits(given: Any) -> bool:
    return _is(given, "DatasetDict") and "train" in given


def _own_test(splits: Any) -> Any:
    return splits.get(_test_name(splits))


def _partitions(given: Any, test: Any) -> tuple[Any, Any]:
    """Takes the clients of a `Partitioner`, or the clients and test set of a `FederatedDataset`."""
    if hasattr(given, "partitioners"):
        partitioners = given.partitioners
        splits = {name: given.load_split(name) for name in given._dataset}  # no public list
        partitioner = _split(partitioners, "train", "split")
        test = _own_test(splits) if test is None else test
    else:
        partitioner = given
    parts = [partitioner.load_partition(number) for number in range(partitioner.num_partitions)]
    if ids := getattr(partitioner, "partition_id_to_natural_id", None):
        return {ids[number]: part for number, part in enumerate(parts)}, test
    return parts, test


def from_parts(
    train: Sequence[Any],
    tests: Sequence[Any],
    clients: Partition | None,
    test_owners: Indices | None,
    names: list[str] | None,
    settings: DataSettings,
    how: Reading,
) -> Data:
    """Reads datasets that follow each other, and are the `clients`' if there are such."""
    from auxfed_client.data import rows, tables

    if not all(map(is_dataset, tests)):
        raise InputError("test: train is Hugging Face's kind of dataset, so test must be too")
    if not sum(map(len, train)):
        raise InputError("train: the dataset is empty")
    if len({*map(_is_transformed, (*train, *tests))}) > 1:
        raise InputError(
            "train, test: only some of the datasets have a transform, so the model would get "
            "unlike inputs. Give each one, with with_transform"
        )
    options = HubOptions.of({} if is_reference(settings.source) else settings.args)
    train, tests = ([part for part in parts if len(part)] for parts in (train, tests))
    with user_errors("while reading the train dataset"):
        first = train[0][0]
    if options.tokenizer:  # a first cell that is empty doesn't show that its column has text
        first = {n: "" if c is None and _is_text([n], train[0]) else c for n, c in first.items()}
    several = settings.label if isinstance(settings.label, list) else []
    named = several[0] if several else one_label(settings)
    label, client = (_column(name, train[0], first) for name in (named, settings.client))
    label = label or target_key(first, None) or _only_class_column(train[0], first)
    if options.tokenizer and not named and label in options.ignore:
        label = None
    given, settings = settings, settings.model_copy(update={"label": label, "client": client})
    known = None if several else _class_names(label, train, tests)
    inputs = _inputs(first, train[0], settings, options, how)
    if several and inputs is not None:
        one_label(given)
    table = _table(train, tests, settings, everything=inputs is None)
    if clients:
        unowned = np.full(sum(map(len, tests)), -1)
        owners = np.append(clients.owners(), unowned if test_owners is None else test_owners)
        table = table.owned_by(owners, names or [*map(str, range(len(clients)))])
    joined: list[Any] = [ConcatDataset(parts) if parts else [] for parts in (train, tests)]
    if inputs is None:
        chosen = settings.model_copy(update={"label": several or label})
        data = tables.from_table(table, chosen, options, how)
    elif how.collate:
        held = gather(joined[1], "test", how) if tests else None
        return tables.with_clients(Data(gather(joined[0], "train", how), held), table, settings)
    elif options.tokenizer and settings.pack and label is None and _is_text(inputs, train[0]):
        splits = {split: parts for split, parts in {"train": train, "test": tests}.items() if parts}
        blank = [Stored(*[torch.empty(len(parts), 0)] * 2) for parts in joined]
        owned = tables.with_clients(Data(blank[0], blank[1]), table, settings)
        text = inputs[0], settings, options.tokenizer, options.length
        data = documents.from_rows(owned, splits, *text)
        return replace(data, has_columns=True, client_cells=owned.client_cells)
    else:
        words = None
        if label and isinstance(first[label], str) and not _is_transformed(train[0]):
            table.check_present(column := table.column("data.label", label), "Filter such rows out")
            words = sorted(set(map(str, table.cells[column])))
        data = rows.from_rows(joined[0], joined[1], inputs, label, options, how, words)
        data = tables.with_clients(data, table, settings)
    if known and data.classes is None:
        return replace(data, classes=known, classes_are_given=True)
    return data


def _is_text(inputs: list[str], dataset: Any) -> bool:
    """Returns whether the inputs are one column of text, as it is stored."""
    if len(inputs) != 1 or _is_transformed(dataset):
        return False
    return getattr(dataset.features.get(inputs[0]), "dtype", None) in ("string", "large_string")


def _is_transformed(dataset: Any) -> bool:
    return bool(dataset.format["type"] == "custom")


def _column(name: str | None, dataset: Any, first: Mapping[str, Any]) -> str | None:
    """Returns a column's own spelling, since a table's names match in any case."""
    known = (*first, *dataset.column_names)
    if name is None or name in known:
        return name
    return next((each for each in known if each.lower() == name.lower()), name)


def _inputs(
    first: Mapping[str, Any],
    dataset: Any,
    settings: DataSettings,
    options: HubOptions,
    how: Reading,
) -> list[str] | None:
    """Returns the columns of images, text or arrays, or None for a plain table."""
    from auxfed_client.data import rows

    if how.collate:
        return [*first]
    named = {}
    for key, names in {"features": options.features, "ignore": options.ignore}.items():
        named[key] = [str(_column(name, dataset, first)) for name in names]
        for name in (name for name in named[key] if name not in first):
            raise InputError(f"data.args.{key}: no column is {name!r}. {suggestion(name, first)}")
    others = {
        one_label(settings),
        settings.client,
        *named["ignore"],
        *filter(rows.is_stored_index, first),
    }
    offered = named["features"] or [name for name in first if name not in others]
    is_plain = not (options.tokenizer or any(rows.is_shaped(first[name]) for name in offered))
    if is_plain and not _is_transformed(dataset):
        return None
    if options.missing != "error":
        raise InputError("data.args.missing: it is for tables. Filter this dataset's rows instead")
    target_key(first, one_label(settings))
    inputs = (
        offered if options.features or is_plain else rows.input_columns(first, offered, options)
    )
    rows.note_left_out(offered, inputs)
    return inputs


def _only_class_column(dataset: Any, first: Mapping[str, Any]) -> str | None:
    found = [name for name, kind in dataset.features.items() if _is(kind, "ClassLabel")]
    return found[0] if len(found) == 1 and found[0] in first else None


def _class_names(label: str | None, train: Sequence[Any], tests: Sequence[Any]) -> list[str] | None:
    """Returns a `ClassLabel`'s names. It refuses examples without one, and other numberings."""
    kinds = [part.features.get(label) for part in (*train, *tests)]
    if not _is(kinds[0], "ClassLabel"):
        return None
    for number, (part, kind) in enumerate(zip((*train, *tests), kinds, strict=True)):
        if _is(kind, "ClassLabel") and kind.names != kinds[0].names:
            raise InputError(
                f"data.label: one dataset numbers the classes {kinds[0].names[:5]}, and another "
                f"{kind.names[:5]}. Give them one ClassLabel, as align_labels_with_mapping does"
            )
        if kind is not None and -1 in part.with_format("arrow", [label])[:][label].to_numpy():
            advice = "Choose another data.args.test_split" if number >= len(train) else ""
            raise InputError(
                f"data.label: some {'test' if advice else 'training'} examples have no {label!r} "
                f"(it is −1). {advice or 'Filter them out'}"
            )
    return None if _is_transformed(train[0]) or len(kinds[0].names) < 2 else [*kinds[0].names]


def _table(
    train: Sequence[Any], tests: Sequence[Any], settings: DataSettings, everything: bool
) -> "Table":
    """Returns the label and the client, or `everything` that a format shows, as a table."""
    import pandas as pd

    from auxfed_client.data.table import Table

    frames = {}
    needed = [settings.label] if _is(train[0].features.get(settings.label), "Value") else []
    for split, parts in {"train": train, "test": tests}.items():
        for number, part in enumerate(parts):
            shown = part[0] if everything else needed
            names = [name for name in part.column_names if name in shown or name == settings.client]
            cells = pd.DataFrame(index=range(len(part)))
            if names:
                cells = part.with_format("arrow", names)[:].to_pandas(integer_object_nulls=True)
            for name in names:  # each dataset may number a feature's categories in its own way
                if name != settings.label and _is(kind := part.features[name], "ClassLabel"):
                    cells[name] = cells[name].map(dict(enumerate(kind.names)))
            frames[f"{split} dataset {number}" if len(parts) > 1 else split] = cells
    return Table.of(frames, len(train))
