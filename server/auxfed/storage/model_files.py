"""A model's tensors as a safetensors file, with notes in its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load, save

from aux_opt import Vectors
from auxfed_common.errors import reading

_NOTES = "__metadata__"


def as_bytes(tensors: Vectors, notes: Mapping[str, str]) -> bytes:
    """Returns a file's content, which is the same for the same tensors and notes."""
    content = save(tensors, {"format": "pt", **notes})
    header, end = _header(content)
    header[_NOTES] = dict(sorted(header[_NOTES].items()))  # safetensors shuffles them
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    return b"".join([content[:8], text.ljust(end - 8), memoryview(content)[end:]])


def parse(content: bytes) -> tuple[Vectors, dict[str, str]]:
    return load(content), _header(content)[0].get(_NOTES, {})


def read(path: Path) -> tuple[Vectors, dict[str, str]]:
    """Returns a file's tensors and its notes."""
    with reading(path):
        return parse(path.read_bytes())  # safetensors can't open a path that isn't UTF-8


def _header(content: bytes) -> tuple[dict[str, Any], int]:
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), end
