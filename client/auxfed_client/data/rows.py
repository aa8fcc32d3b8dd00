"""Rows with images, text or sequences in their columns, as the examples that a model takes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from auxfed_client.data import images
from auxfed_client.data.examples import Data
from auxfed_client.data.gathering import Reading, gather
from auxfed_client.data.text import tokenizers
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.reading import Options

log = logging.getLogger("auxfed")


def is_shaped(cell: Any) -> bool:
    """Returns whether a cell is an image, or an array of numbers."""
    if isinstance(cell, list) or (isinstance(cell, np.ndarray | Tensor) and cell.ndim):
        return not len(cell) or is_shaped(cell[0]) or isinstance(cell[0], Number | np.bool | Tensor)
    return images.is_image(cell)


def as_array(cell: Any) -> Any:
    """Returns a list as one array. Parquet gives a nested one as an array of arrays."""
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return np.array([as_array(part) for part in cell])
    return np.array(cell) if isinstance(cell, list) else cell


def is_stored_index(name: str) -> bool:
    """Returns whether it is pyarrow's name for a frame's index, which can give labels away."""
    return name.startswith("__index_level_")


def input_columns(first: Mapping[str, Any], names: Sequence[str], options: Options) -> list[str]:
    """Returns which of these columns are text to tokenize, or else images and arrays."""
    if options.tokenizer:
        if len(texts := [name for name in names if isinstance(first[name], str)]) > 1:
            raise InputError(
                f"data.args.features: the columns {texts} hold text. List the one to tokenize, or "
                "a pair"
            )
        return texts
    return [name for name in names if is_shaped(first[name])]


def note_left_out(names: Sequence[str], inputs: Sequence[str]) -> None:
    if others := [name for name in names if name not in inputs]:
        log.warning(
            "The model gets the columns %s, and not %s. To choose, list data.args.features.",
            *(", ".join(map(repr, each[:10])) for each in (inputs, others)),
        )


@dataclass(frozen=True)
class _Rows:
    """A dataset of mappings. One input goes to the model by position, and several by name."""

    source: Any
    split: str
    inputs: Sequence[str]
    label: str | None
    classes: Mapping[str, int]
    """The numbers of labels that are text."""
    pixels: Mapping[str, images.Pixels]
    tokenizer: Any
    length: int | None

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        row = self.source[index]
        inputs = {name: self._value(row, name, index) for name in self.inputs}
        if self.tokenizer is not None:
            tokens = self.tokenizer(*inputs.values(), truncation=True, max_length=self.length)
            inputs = {name: np.array(values, np.int64) for name, values in tokens.items()}
            if self.label is None:  # a language model predicts its own input
                if not len(inputs["input_ids"]):
                    raise InputError(
                        f"{self.split} example {index}: its text has no token. Filter "
                        "such rows out, or pack the text with data.pack: true"
                    )
                return inputs | {"labels": inputs["input_ids"]}
        target = None if self.label is None else self._value(row, self.label, index)
        if isinstance(target, str) != bool(self.classes):
            raise InputError(
                f"data.label: {self.split} example {index} has the label {target!r}. Give all the "
                "labels as text, or all as numbers"
            )
        target = self.classes[target] if isinstance(target, str) else target
        if len(inputs) == 1:
            return *inputs.values(), target
        return inputs if self.label is None else inputs | {self.label: target}

    def _value(self, row: Mapping[str, Any], name: str, index: int) -> Any:
        cell, origin = row[name], f"{self.split} example {index}, column {name!r}"
        if cell is None:
            raise InputError(f"{origin}: it is empty. Filter such rows out")
        if images.is_image(cell) and name == self.label:  # a class for each pixel
            return np.asarray(images.opened(cell, origin), np.int64)
        if images.is_image(cell):
            return self.pixels[name](cell, origin)
        with reading(origin):
            cell = as_array(cell)
        if isinstance(cell, np.ndarray | float) and not _is_finite(np.asarray(cell)):
            raise InputError(f"{origin}: it holds something that isn't a finite number")
        return cell


def _is_finite(values: Any) -> bool:
    return values.dtype.kind in "biuf" and bool(np.isfinite(values).all())


def from_rows(
    train: Any,
    test: Any,
    inputs: Sequence[str],
    label: str | None,
    options: Options,
    how: Reading,
    words: Sequence[str] | None = None,
) -> Data:
    """Reads datasets of mappings. `words` are the labels, if they are text and known already."""
    splits = {"train": train} | ({"test": test} if len(test) else {})
    first = train[0]
    if label and words is None and isinstance(first[label], str):
        words = sorted({each[i][label] for each in splits.values() for i in range(len(each))})
    if how.private and not len(test) and any(images.is_image(first[name]) for name in inputs):
        images.check_grey_is_given(options.grey)
    pixels = {  # the last split decides, which under privacy is the test set
        name: images.Pixels.like(cell, options.size, options.grey)
        for rows in (splits.values() if how.private else reversed(splits.values()))
        for name in inputs
        if images.is_image(cell := rows[0][name])
    }
    if options.shape or (options.size and not pixels):
        raise InputError(
            f"data.args.{'shape' if options.shape else 'size'}: the inputs {[*inputs]} keep their "
            "own. Change it in a transform, or in a collate function"
        )
    classes = {word: number for number, word in enumerate(words or ())}
    parts = inputs, label, classes, pixels, _tokenizer(first, inputs, options, how), options.length
    how = how if how.collate else replace(how, label=label)
    examples = [gather(_Rows(rows, name, *parts), name, how) for name, rows in splits.items()]
    held = examples[1] if len(examples) > 1 else None
    return Data(examples[0], held, classes=[*classes] or None)


def _tokenizer(
    first: Mapping[str, Any], inputs: Sequence[str], options: Options, how: Reading
) -> Any:
    texts = [name for name in inputs if isinstance(first[name], str)]
    if not options.tokenizer:
        if texts and not how.collate:
            raise InputError(
                f"data.args.tokenizer: column {texts[0]!r} holds text. Name a tokenizer, or make "
                "the batches with data.collate"
            )
        return None
    if len(texts) not in (1, 2) or len(texts) < len(inputs):
        raise InputError(
            f"data.args.tokenizer: it takes one or two columns of text, and has {[*inputs]}. "
            "List them in data.args.features"
        )
    return tokenizers.from_pretrained(options.tokenizer)
