"""LEAF's JSON, whose users are the clients: numbers, names of images, text or tokens."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from auxfed_client.data import images
from auxfed_client.data.arrays import Array, from_arrays
from auxfed_client.data.examples import Data, Encoding
from auxfed_client.data.files import split_folders
from auxfed_client.data.gathering import Reading
from auxfed_client.data.limits import check_size
from auxfed_client.data.rows import from_rows
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import LeafOptions

_PAD, _UNKNOWN, _WORDS = "<PAD>", "<UNK>", 10_000
_CELEBA = "raw/img_align_celeba"


def read_leaf(settings: DataSettings, how: Reading) -> Data:
    """Reads a file, a folder of them, or a folder with train/ and test/."""
    assert settings.path is not None
    options = LeafOptions.of(settings.args)
    path, test_path = split_folders(settings.path, settings.test_path, "test")
    x, y, users = _examples(path)
    cut = len(x)
    if test_path:
        x, y, users = (a + b for a, b in zip((x, y, users), _examples(test_path), strict=True))
    with reading(f"{path}, whose examples must all be of one kind, and numbers of one shape"):
        if _is_tweet(x[0]):
            x = [tweet[4] for tweet in x]
        if isinstance(y[0], dict):
            data = _tokens(path, x, y, cut, how.ignored)
        elif not isinstance(x[0], str):
            data = _shaped(path, np.array(x, "float64"), y, cut, options)
        elif all(map(images.is_image_name, x)) and not settings.uncorrected:
            data = _images(path, x, y, cut, options, how.budget)
        elif options.tokenizer or how.collate:
            rows = [{"text": text, "label": label} for text, label in zip(x, y, strict=True)]
            data = from_rows(rows[:cut], rows[cut:], ["text"], "label", options, how)
        else:
            codes, alphabet = _characters([text[: options.length] for text in x])
            encoding = Encoding(codes={"characters": alphabet})
            data = replace(_shaped(path, codes, y, cut, options), encoding=encoding)
    numbers = {name: number for number, name in enumerate(sorted(set(users[:cut])))}
    return data.owned_by(np.array([numbers.get(user, -1) for user in users]), [*numbers])


def _examples(path: Path) -> tuple[list[Any], list[Any], list[str]]:
    x, y, users = [], [], []
    for file in sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]:
        with reading(f"{file}, as LEAF's JSON"):
            for user, own in json.loads(file.read_bytes())["user_data"].items():
                inputs, targets = own["x"], own["y"]
                if targets and isinstance(targets[0], dict):  # Reddit's comments are in pieces
                    inputs = [piece for comment in inputs for piece in comment]
                    targets = [{"next": p} for each in targets for p in each["target_tokens"]]
                if len(inputs) != len(targets):
                    raise InputError(f"{file}: user {user!r} has unequal numbers of x and y")
                x += inputs
                y += targets
                users += [user] * len(targets)
    if not x:
        raise InputError(f"{path}: it holds no examples in LEAF's JSON")
    return x, y, users


def _is_tweet(x: Any) -> bool:
    """Returns whether it is Sent140's id, date, query, user and text, and perhaps its split."""
    fields = isinstance(x, list) and len(x) in (5, 6) and isinstance(x[4], str)
    return fields and any(map(str.isalpha, "".join(map(str, x))))


def _shaped(path: Path, x: Array, y: Any, cut: int, options: LeafOptions | None = None) -> Data:
    x, y = x.reshape(len(x), *((options and options.shape) or x.shape[1:])), np.array(y)
    test = (x[cut:], y[cut:]) if cut < len(x) else (None, None)
    return from_arrays(path, x[:cut], y[:cut], test[0], test[1])


def _characters(texts: list[str]) -> tuple[Array, list[str]]:
    """Returns each character's place in the sorted alphabet, and that. Any padding is first."""
    width = max(map(len, texts))
    what = f"data.args.length: {len(texts):,} texts of up to {width:,} characters"
    check_size(12 * len(texts) * width, what, "Set it, to cut them")
    points = np.array(texts, f"<U{width}").view("<u4").reshape(len(texts), width)
    alphabet = np.unique(points)
    return alphabet.searchsorted(points).astype(np.int32), [*map(chr, alphabet)]


def _tokens(path: Path, x: list[Any], y: list[Any], cut: int, ignored: int) -> Data:
    """Numbers the commonest training words, after padding and the unknown word, as LEAF does."""
    y = [each["next"] for each in y]
    training = (word for a, b in zip(x[:cut], y, strict=False) for word in (a[0], *b))
    counts = Counter(word for word in training if word not in (_PAD, _UNKNOWN))
    words = [_PAD, _UNKNOWN, *(word for word, _ in counts.most_common(_WORDS - 2))]
    numbers = {word: number for number, word in enumerate(words)}
    inputs, targets = (
        np.array([[numbers.get(word, 1) for word in piece] for piece in pieces])
        for pieces in (x, y)
    )
    data = _shaped(path, inputs, np.where(targets == 0, ignored, targets), cut)
    return replace(data, encoding=Encoding(codes={"words": words}))


def _images(
    path: Path, names: list[str], y: list[Any], cut: int, options: LeafOptions, budget: float
) -> Data:
    """Finds the images beside the JSON, or where CelebA's download puts them."""
    home = path if path.is_dir() else path.parent
    places = [f / (options.images or part) for f in (home, home.parent) for part in ("", _CELEBA)]
    root = next((place for place in places if (place / names[0]).is_file()), None)
    if root is None:
        raise InputError(
            f"{path}: its examples name images, and {names[0]!r} isn't in {places[-1]}. Set "
            "data.args.images to their folder"
        )
    labelled = _shaped(path, np.zeros(len(y)), y, cut)
    targets = torch.cat([split.all_targets() for split in labelled.splits().values()])
    pixels = images.Pixels.like(root / names[0], options.size, options.grey)
    train, test = (
        images.ImageFiles(root, names[part], targets[part], pixels).kept_if_it_fits(budget)
        for part in (slice(cut), slice(cut, None))
    )
    return replace(labelled, train=train, test=test or None)
