"""How a client's state reaches the worker that is to read it, from wherever it lies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ObjectLostError
from torch import Tensor

from auxfed.backends.actor import Given
from auxfed.backends.base import Place, RemoteState, StateLost
from auxfed.backends.payloads import unpack
from auxfed.backends.residence import ResidentState
from auxfed.backends.shared_memory import FileState


@dataclass(eq=False)
class ObjectState(RemoteState):
    """A tensor in Ray's object store."""

    handle: Any
    """Of all the tensors that its client stored with it."""
    name: str
    nbytes: int
    node: str

    def fetch(self) -> Tensor:
        try:
            return unpack(ray.get(self.handle))[self.name]  # type: ignore[no-any-return]
        except ObjectLostError as error:
            raise StateLost from error


def as_given(places: Mapping[str, Place], actor: Any, handles: dict[Any, int]) -> Given:
    """Returns a state as a call to this actor takes it, and numbers the `handles` that it needs."""

    def reference(place: Place) -> Any:
        if isinstance(place, ResidentState):
            if place.slot.lost:
                raise StateLost
            if place.slot.worker is actor:
                return place.key
            return handles.setdefault(place.exported(), len(handles))
        if isinstance(place, ObjectState):
            return handles.setdefault(place.handle, len(handles))
        return place.span if isinstance(place, FileState) else place

    return {name: reference(place) for name, place in places.items()}
