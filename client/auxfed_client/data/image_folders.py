"""Folders of images, whose names give each image its class, and perhaps its client and split."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from auxfed_client.data.examples import Data
from auxfed_client.data.files import branches, is_hidden, visible
from auxfed_client.data.images import ImageFiles, Pixels, is_image_name
from auxfed_client.data.layout import (
    Entry,
    arrange,
    is_held_out,
    loosely,
    only_split,
    split_of,
    without_split,
)
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import DataSettings

_DEEPEST = 4
_IMAGES = re.compile(r"(?i)(.*[-_ ])?(images?|imgs?)(tr|ts)?|jpegimages")
_MASKS = re.compile(
    r"(?i)(.*[-_ ])?(mask|label|annotation|gt|ground[-_ ]?truth|seg|segmentation.*)s?(tr|ts)?"
)


@dataclass(frozen=True)
class Listed:
    """One split's images, by their paths from `root`, with each one's class and client."""

    root: Path
    names: list[str]
    classes: list[str]
    clients: list[str]
    """Empty text for an image that is no client's."""


def list_images(settings: DataSettings) -> dict[str, Listed]:
    """Returns the images of each split. Without a test set, validation stands for it."""
    path, test_path, layout = settings.path, settings.test_path, settings.layout
    assert path is not None
    tests = _folders(test_path) if test_path else {}
    found = {f: names for f, names in _folders(path, test_path).items() if f not in tests} or tests
    parsed = _parsed(path, [*found], layout) + (
        _parsed(test_path, [*tests], layout) if test_path else []
    )
    entries = [entry for entry, _ in parsed]
    given = entries[len(found) :] if test_path else None
    places = arrange(path, entries[: len(found)], given, layout)
    rows: dict[str, list[tuple[str, str, str]]] = {"train": [], "test": [], "validation": []}
    folders = [*found.items(), *tests.items()]
    for (folder, names), (_, label), place in zip(folders, parsed, places, strict=True):
        if place:
            root = test_path if test_path and place.split == "test" else path
            prefix = folder.relative_to(root).as_posix()
            rows[place.split] += [(f"{prefix}/{name}", label, place.client) for name in names]
    if layout is None:
        _check_classes(path, rows)
        _check_clients(path, rows["train"])
    listed = {
        split: Listed(test_path if test_path and split == "test" else path, *map(list, zip(*each)))  # noqa: B905
        for split, each in rows.items()
        if each
    }
    if "validation" in listed and "test" not in listed:
        listed["test"] = listed.pop("validation")
    return listed


def _folders(root: Path, besides: Path | None = None) -> dict[Path, list[str]]:
    """Returns the folders that hold images, and the images' names."""
    if not root.is_dir():
        raise InputError(f"data.path, data.test_path: {root} must be a folder of images")
    level = [path for path in visible(root) if path.is_dir()]
    # A train/ that holds images itself may be a class, beside car/ and plane/.
    if any(only_split(p.name) == "train" and any(map(Path.is_dir, visible(p))) for p in level):
        level = [path for path in branches(root) if path.is_dir()]
    found: dict[Path, list[str]] = {}
    for _ in range(_DEEPEST):
        inside = {
            folder: visible(folder) for folder in level if folder != besides or besides == root
        }
        found |= {f: [p.name for p in each if is_image_name(p.name)] for f, each in inside.items()}
        others = (p for each in inside.values() for p in each if not is_image_name(p.name))
        level = [path for path in others if path.is_dir() and not is_hidden(path.name)]
    if not any(found.values()):
        raise InputError(f"data.path: {root} must hold either class/image or client/class/image")
    return {folder: found[folder] for folder in sorted(found) if found[folder]}


def _parsed(root: Path, folders: list[Path], layout: str | None) -> list[tuple[Entry, str]]:
    """Returns each folder's class, and the other names on the way to it."""
    paths = [folder.relative_to(root).parts for folder in folders]
    last = {path[-1] for path in paths}
    bare = {without_split(name, split_of(name)) for name in last if not is_held_out(name)}
    held = {without_split(name, split_of(name)) for name in last if is_held_out(name)}
    if held & bare and layout in (None, "splits"):  # as in cat/test/ or cat_test/
        paths = [_split_first(path) for path in paths]
    if layout == "classes":
        paths = [_down_to_class(path) for path in paths]
    depths: dict[tuple[str, ...], set[int]] = {}
    for path in paths:
        splits = tuple(filter(None, map(only_split, path[:-1])))
        depths.setdefault(splits, set()).add(len(path))
    for path in paths if layout != "classes" and ("train",) in depths else ():
        if only_split(path[-1]) and not any(map(split_of, path[:-1])):
            raise InputError(
                f"data.path: the images in {root.joinpath(*path)} are in no class's folder. Sort "
                "them by class or, if they have no labels, move that folder out"
            )
    if any(len(each) > 1 for each in depths.values()) or not all(path[-1] for path in paths):
        raise InputError(
            f"data.path: {root} must hold either class/image or client/class/image, throughout, "
            "with or without folders for train and test"
        )
    return [((*path[:-1], ""), path[-1]) for path in paths]


def _split_first(path: Entry) -> Entry:
    split = split_of(path[-1])
    rest = [*filter(None, (*path[:-1], without_split(path[-1], split)))]
    return split or "train", *(rest or [""])


def _down_to_class(path: Entry) -> Entry:
    label = next((name for name in path if not only_split(name)), path[-1])
    return *(name for name in path if name != label and only_split(name)), label


def _check_classes(root: Path, rows: dict[str, list[tuple[str, str, str]]]) -> None:
    """Refuses images beside their masks, and held-out classes that aren't training's."""
    classes = {split: {label for _, label, _ in each} for split, each in rows.items() if each}
    trained = classes.pop("train")
    if any(map(_IMAGES.fullmatch, trained)) and (masks := [*filter(_MASKS.fullmatch, trained)]):
        raise InputError(
            f"{root}: {min(masks)!r} seems to hold the images' masks, and image_folder takes each "
            "folder for a class. Pair them in a Dataset of your own. If it is a class, set "
            "data.layout: clients"
        )
    spellings = {loosely(name) for name in trained}
    for split, own in classes.items():
        for name in sorted(own - trained):
            if not own & trained or loosely(name) in spellings:
                raise InputError(
                    f"{root}: the {split} images have the class {name!r}, and the training images "
                    f"{sorted(trained)[:5]}. Name the classes alike, or move out images that have "
                    "no labels. If the classes are meant to differ, set data.layout: splits"
                )


def _check_clients(root: Path, rows: list[tuple[str, str, str]]) -> None:
    """Refuses client/class/image where class/patient/image is as likely."""
    pairs = {(label, client) for _, label, client in rows}
    classes, clients = (set(each) for each in zip(*pairs, strict=True))
    if len(clients) > 1 and len(classes) in (1, len(pairs)):
        label, client = min(pairs)
        raise InputError(
            f"{root}: in {client}/{label}, {client!r} may be a client or a class. Set data.layout "
            "to clients or to classes"
        )


def read_images(
    listed: Mapping[str, Listed],
    budget: float,
    /,
    size: int | Sequence[int] | None = None,
    grey: bool = False,
) -> Data:
    """Reads the splits. `size` is a side, or a height and a width, to scale and crop images to."""
    classes = sorted({label for each in listed.values() for label in each.classes})
    numbers = {name: number for number, name in enumerate(classes)}
    train = listed["train"]
    pixels = Pixels.like(train.root / train.names[0], size, bool(grey))
    splits = {
        split: ImageFiles(
            each.root, each.names, torch.tensor([numbers[c] for c in each.classes]), pixels
        ).kept_if_it_fits(budget)
        for split, each in listed.items()
    }
    data = Data(splits["train"], splits.get("test"), splits.get("validation"), classes=classes)
    if not train.clients[0]:
        return data
    clients = {name: number for number, name in enumerate(sorted({*train.clients}))}
    owners = {s: np.array([clients.get(c, -1) for c in each.clients]) for s, each in listed.items()}
    data = data.owned_by(
        np.concatenate([owners[s] for s in ("train", "test") if s in owners]), [*clients]
    )
    if "validation" in owners and owners["validation"].min() >= 0:
        return replace(data, validation_owners=owners["validation"])
    return data
