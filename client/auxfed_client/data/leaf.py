"""LEAF's JSON, whose users are the clients: numbers, names of images, text or tokens.

Each of LEAF's datasets has its own kind of input:

- In FEMNIST and the synthetic set, an input is its numbers, in the form that `shape` gives.
- In CelebA it is the image that it names, from LEAF's `raw/img_align_celeba` or from `images`.
- In Shakespeare and Sent140 it is each character's place in the sorted alphabet, with 0 as padding
  if the lengths differ, unless there is a `tokenizer`. A collate function gets (text, label) pairs.
- In Reddit it is a piece of a comment, as numbers for the 10,000 commonest training words, with 0
  as padding and 1 for any other word. The target is the next words.

The run prints how many codes an embedding needs.
"""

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
from auxfed_client.data.files import Files
from auxfed_client.data.gathering import Reading
from auxfed_client.data.limits import check_size
from auxfed_client.data.rows import from_rows
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import LeafOptions

_PAD, _UNKNOWN, _WORDS = "<PAD>", "<UNK>", 10_000
_CELEBA = "raw/img_align_celeba"


def read_leaf(files: Files, settings: DataSettings, how: Reading, /) -> Data:
    """Reads the files. Their users are the clients, whatever the files are called."""
    options, path = LeafOptions.of(settings.args), files.train[0]
    path = path if path == settings.path else path.parent
    parts = [examples_in(file) for file in files.train + files.test]
    x, y, users = ([item for part in parts for item in part[side]] for side in range(3))
    lengths = [len(part[0]) for part in parts]
    cut = sum(lengths[: len(files.train)])
    if not cut or (files.test and cut == len(x)):
        raise InputError(f"{files.test[0] if cut else path}: it holds no examples in LEAF's JSON")
    with reading(f"{path}, whose examples must all be of one kind, and numbers of one shape"):
        if _is_tweet(x[0]):
            x = [tweet[4] for tweet in x]
        if isinstance(y[0], dict):
            data = _tokens(path, x, y, cut, how)
        elif not isinstance(x[0], str):
            data = _shaped(path, np.array(x, "float64"), y, cut, options)
        elif all(map(images.is_image_name, x)):
            data = _images(path, x, y, cut, options, how)
        elif options.tokenizer or how.collate:
            rows = [{"text": text, "label": label} for text, label in zip(x, y, strict=True)]
            data = from_rows(rows[:cut], rows[cut:], ["text"], "label", options, how)
        else:
            data = as_characters(path, x, y, cut, options, how.private)
    return with_users(data, users).with_validation(files.validation_rows(lengths))


def with_users(data: Data, users: list[str]) -> Data:
    numbers = {name: number for number, name in enumerate(sorted(set(users[: len(data.train)])))}
    return data.owned_by(np.array([numbers.get(user, -1) for user in users]), [*numbers])


def examples_in(file: Path) -> tuple[list[Any], list[Any], list[str]]:
    """Returns a file's inputs, their targets and their users."""
    x, y, users = [], [], []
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
    return x, y, users


def _is_tweet(x: Any) -> bool:
    """Returns whether it is Sent140's id, date, query, user and text, and perhaps its split."""
    fields = isinstance(x, list) and len(x) in (5, 6) and isinstance(x[4], str)
    return fields and any(map(str.isalpha, "".join(map(str, x))))


def _shaped(path: Path, x: Array, y: Any, cut: int, options: LeafOptions | None = None) -> Data:
    x, y = x.reshape(len(x), *((options and options.shape) or x.shape[1:])), np.array(y)
    test = (x[cut:], y[cut:]) if cut < len(x) else (None, None)
    return from_arrays(path, x[:cut], y[:cut], test[0], test[1])


def as_characters(
    path: Path, texts: list[str], y: list[Any], cut: int, options: LeafOptions, private: bool
) -> Data:
    """Gives each character's place in the sorted alphabet. Any padding is first.

    Under privacy the alphabet is Latin-1, whose last character stands for all the others too.
    """
    texts = [text[: options.length] for text in texts]
    width = (private and options.length) or max(map(len, texts))
    if private and not options.length and min(map(len, texts)) < width:
        raise InputError(
            "data.args.length: under privacy, the longest training text can't decide how far the "
            "others are padded. Set it"
        )
    what = f"data.args.length: {len(texts):,} texts of up to {width:,} characters"
    check_size(12 * len(texts) * width, what, "Set it, to cut them")
    points = np.array(texts, f"<U{width}").view("<u4").reshape(len(texts), width)
    alphabet = np.arange(256) if private else np.unique(points)
    codes = alphabet.searchsorted(points).clip(max=len(alphabet) - 1).astype(np.int32)
    encoding = Encoding(codes={"characters": [*map(chr, alphabet)]})
    return replace(_shaped(path, codes, y, cut, options), encoding=encoding)


def _tokens(path: Path, x: list[Any], y: list[Any], cut: int, how: Reading) -> Data:
    """Numbers the commonest training words, after padding and the unknown word, as LEAF does.

    Under privacy they are the commonest test words.
    """
    y = [each["next"] for each in y]
    if how.private and cut == len(x):
        raise InputError(
            "data.test_path: under privacy the vocabulary comes from the test set, so give one"
        )
    side = slice(cut, None) if how.private else slice(cut)
    counted = (word for a, b in zip(x[side], y[side], strict=True) for word in (a[0], *b))
    counts = Counter(word for word in counted if word not in (_PAD, _UNKNOWN))
    words = [_PAD, _UNKNOWN, *(word for word, _ in counts.most_common(_WORDS - 2))]
    words = how.encoding.codes.get("words", words)
    numbers = {word: number for number, word in enumerate(words)}
    inputs, targets = (
        np.array([[numbers.get(word, 1) for word in piece] for piece in pieces])
        for pieces in (x, y)
    )
    data = _shaped(path, inputs, np.where(targets == 0, how.ignored, targets), cut)
    return replace(data, encoding=Encoding(codes={"words": words}))


def _images(
    path: Path, names: list[str], y: list[Any], cut: int, options: LeafOptions, how: Reading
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
    if how.private and cut == len(names):
        images.check_grey_is_given(options.grey)
    pixels = images.Pixels.like(root / names[-1 if how.private else 0], options.size, options.grey)
    train, test = (
        images.ImageFiles(root, names[part], targets[part], pixels).kept_if_it_fits(how.budget)
        for part in (slice(cut), slice(cut, None))
    )
    return replace(labelled, train=train, test=test or None)
