"""Tensors as a safetensors file, with notes in its metadata.

The library would copy a large model twice on the way to a file, and can't map one whose path isn't
UTF-8. So files are put together and mapped here.
"""

import json
import mmap
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from aux_opt import Vectors
from auxfed.backends.shared_memory import raw
from auxfed.storage.files import Content
from auxfed_common.errors import reading

_NOTES = "__metadata__"


def content(tensors: Vectors, notes: Mapping[str, str]) -> Content:
    """Returns a file's parts, which read the tensors' memory. Equal arguments give equal files."""
    header: dict[str, Any] = {_NOTES: dict(sorted(notes.items()))}
    parts, end = [], 0
    # The widest types come first, so that each tensor is aligned.
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
        tensor = tensors[name].detach().cpu()
        offsets = end, (end := end + tensor.nbytes)
        header[name] = {
            "dtype": _name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
        if tensor.numel():
            parts.append(raw(tensor.contiguous()))
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *parts]


def of_model(tensors: Vectors, notes: Mapping[str, str]) -> Content:
    return content(tensors, {"format": "pt", **notes})


def read(path: Path) -> tuple[Vectors, dict[str, str]]:
    """Returns a file's tensors and its notes."""
    with reading(path):
        whole = path.read_bytes()
        return load(whole), _header(whole)[0].get(_NOTES, {})


def mapped(path: Path) -> tuple[Vectors, dict[str, str]]:
    """Returns the same, with tensors that read the file for as long as they live."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    header, start = _header(memory)
    notes, tensors = header.pop(_NOTES, {}), {}
    whole = torch.frombuffer(memory, dtype=torch.uint8)[start:]
    for name, entry in header.items():
        own = whole[slice(*entry["data_offsets"])]
        tensors[name] = own.view(_type(entry["dtype"])).view(entry["shape"])
    return tensors, notes


def _header(whole: bytes | mmap.mmap) -> tuple[dict[str, Any], int]:
    end = 8 + int.from_bytes(whole[:8], "little")
    return json.loads(whole[8:end]), end


@cache
def _name(dtype: torch.dtype) -> str:
    return _header(save({"": torch.empty(1, dtype=dtype)}))[0][""]["dtype"]  # type: ignore[no-any-return]


@cache
def _type(name: str) -> torch.dtype:
    text = json.dumps({"": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return load(len(text).to_bytes(8, "little") + text)[""].dtype
