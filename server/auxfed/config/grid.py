"""Settings with several values each, from the command line or from a file."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from auxfed.config.reading import PATH_KEYS, is_mark, parse_value, split_override
from auxfed_common.errors import InputError

MAX_COMBINATIONS = 10_000

Grid = dict[str, list[Any]]


def parse_grid(overrides: Iterable[str]) -> Grid:
    """Reads key=a,b,c. Commas inside brackets or quotes don't split."""
    grid = {}
    for key, text in map(split_override, overrides):
        if is_mark(key, text):
            grid[key] = [text]
        elif key in PATH_KEYS:
            grid[key] = [parse_value(key, part) for part in text.split(",")]
        else:
            grid[key] = parse_value(key, f"[{text}]") or [None]
    return grid


def as_grid(values: Mapping[str, Any]) -> Grid:
    """Reads a file's grid, where a list holds the values to try and anything else is one value."""
    if empty := [key for key, value in values.items() if value == []]:
        raise InputError(f"{empty[0]}: there is no value to try. For an empty list, write [[]]")
    return {key: value if isinstance(value, list) else [value] for key, value in values.items()}


def count_combinations(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def combinations(grid: Grid) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
