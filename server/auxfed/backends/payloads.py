"""Values packed so that their tensors cross Ray's object store without being copied.

Ray shares raw buffers between the processes of a node, but copies torch tensors. A payload is also
opened only when the receiver chooses, by which time it can import the user's modules.
"""

import io
import pickle
import uuid
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from ray import cloudpickle

Payload = tuple[bytes, list[pickle.PickleBuffer]]


def _tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(raw, dtype=dtype).view(shape)


class _Packer(cloudpickle.CloudPickler):
    """Packs tensors as raw buffers, and only once if they read the same memory."""

    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)  # type: ignore[no-untyped-call]
        self._packed: dict[Hashable, torch.Tensor] = {}

    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is torch.Tensor and value.layout == torch.strided
        if plain and value.is_cpu and value.numel() and not value.requires_grad:
            place = value.data_ptr(), value.dtype, value.shape, value.stride()
            if (first := self._packed.setdefault(place, value)) is not value:
                return torch.detach, (first,)
            raw: Any = value.contiguous().view(-1).view(torch.uint8).numpy()
            return _tensor, (pickle.PickleBuffer(raw), value.dtype, tuple(value.shape))
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def pack(value: Any) -> Payload:
    buffers: list[pickle.PickleBuffer] = []
    with io.BytesIO() as file:
        _Packer(file, buffers).dump(value)  # type: ignore[no-untyped-call]
        return file.getvalue(), buffers


def unpack(payload: Payload, *apart: Any) -> Any:
    """Returns the packed value. Its tensors are shared, and must not be written to.

    The buffers that travelled `apart` take the places of the payload's Nones.
    """
    others = iter(apart)
    buffers = [next(others) if buffer is None else buffer for buffer in payload[1]]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return pickle.loads(payload[0], buffers=buffers)


_opened: dict[str, Any] = {}


class OpenedOnce:
    """A value that is packed once. Each process that is sent it unpacks it the first time."""

    def __init__(self, value: Any) -> None:
        self._arguments = uuid.uuid4().hex, pack(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_once, self._arguments


def _open_once(token: str, payload: Payload) -> Any:
    if token not in _opened:
        _opened[token] = unpack(payload)
    return _opened[token]
