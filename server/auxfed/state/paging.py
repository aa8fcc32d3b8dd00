"""Tensors that are seldom read, moved from memory to a nameless file."""

import mmap
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from auxfed.backends.shared_memory import raw

_LINE = 64


def page_out(tensors: Iterable[Tensor], folder: Path | None) -> None:
    """Each tensor keeps its values, and takes memory again only where it is written to."""
    starts: dict[Tensor, int] = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor in tensors:
            if tensor.numel() and tensor.is_contiguous():
                starts[tensor] = file.seek(-(-file.tell() // _LINE) * _LINE)
                file.write(raw(tensor.detach()))
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for tensor, start in starts.items():
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        tensor.data = flat.view(tensor.shape)
