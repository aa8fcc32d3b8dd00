"""A stand-in for state that passes may write to, and that none may read."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from auxfed_client.model.attributes import Slot
from auxfed_common.errors import InputError

_ADDS = {"append", "extend", "add", "update", "add_", "mul_", "lerp_"}
_REPLACES = {"clear", "copy_", "zero_", "fill_", "normal_", "uniform_", "bernoulli_", "resize_"}


class StateError(InputError):
    """The error for a model or loss that remembers passes, outside its parameters and buffers."""

    @classmethod
    def naming(cls, names: Collection[str]) -> "StateError":
        return cls(
            f"{', '.join(sorted(names)[:3])}: one pass changes it and a later one reads it, so the "
            "result would depend on the workers and on crashes. Keep such state in a buffer of the "
            "model, with register_buffer, and draw from torch's global generator. A loss that has "
            "state belongs in the model, under loss: model"
        )


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    """Returns a method whose result is unreadable too, so that a log can keep a running total."""

    def method(self: "_Unreadable", other: Any) -> "_Unreadable":
        if self._muted or not self._slot.outside:
            return self
        other = other._real if isinstance(other, _Unreadable) else other
        real = operation(other, self._real) if reflected else operation(self._real, other)
        return _Unreadable(self._slot, real, self._muted)

    return method


class _Unreadable:
    """A stand-in for what an earlier pass left. It can be added to, replaced or printed."""

    def __init__(self, slot: Slot, real: Any, muted: bool) -> None:
        self.__dict__.update(_slot=slot, _real=real, _muted=muted)

    def __getattr__(self, name: str) -> Any:
        if name == "data":
            return self
        if name in _REPLACES:
            self._slot.set(self._real)
            return getattr(self._real, name)
        if name not in _ADDS:
            self._refuse()
        return getattr(self._real, name) if not self._muted else lambda *_, **__: self

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self._muted:
            self._real[index] = value

    def __delitem__(self, index: Any) -> None:
        self.clear() if index == slice(None) else self._refuse()

    def __repr__(self) -> str:
        return repr(self._real)

    def __format__(self, spec: str) -> str:
        return format(self._real, spec)

    def _refuse(self, *args: Any) -> NoReturn:
        raise StateError.naming([self._slot.name])

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __next__ = _refuse
    __bool__ = __len__ = __iter__ = __getitem__ = __index__ = __float__ = __hash__ = _refuse


@contextmanager
def unreadable(slots: Mapping[str, Slot], muted: bool) -> Iterator[None]:
    """Makes these slots unreadable for one pass.

    What it assigns to them is dropped, except outside the model, where the user may be keeping a
    log. With `muted`, that is dropped too, and so is what it appends.
    """
    before = [(slot, slot.get()) for slot in slots.values()]
    for slot, value in before:
        slot.set(_Unreadable(slot, value, muted))
    try:
        yield
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        if _Unreadable.__name__ in str(error):  # it was handed to torch, say
            raise StateError.naming(slots) from None
        raise
    finally:
        for slot, value in before:
            now = slot.get() if slot.outside and not muted else value
            slot.set(now._real if isinstance(now, _Unreadable) else now)
