"""The global random generators as a client hook sees them, apart from the engine's draws.

A hook that draws for several clients at once would give each numbers that depend on the others in
its chunk. So its draws are watched, and such a hook is given one client at a time.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

from auxfed_client.randomness import python_state, torch_generators, torch_state


class _Stream:
    """One hook's state of the generators, which is set aside while the engine works."""

    def __init__(self, device: torch.device | None) -> None:
        self._generators, self.hooks_turn = torch_generators(device), True

    def switch(self) -> None:
        if self.hooks_turn:
            self._torch = [each.get_state() for each in self._generators]
            self._numpy, self._python = np.random.get_state(), random.getstate()
        else:
            for each, state in zip(self._generators, self._torch, strict=True):
                each.set_state(state)
            np.random.set_state(self._numpy)
            random.setstate(self._python)
        self.hooks_turn = not self.hooks_turn


_stream: ContextVar[_Stream | None] = ContextVar("stream", default=None)


class DrawWatch:
    """Notes whether the hooks that run under it draw from a global generator."""

    def __init__(self, device: torch.device | None) -> None:
        self._device, self.drew = device, False

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = torch_state(self._device), python_state()
        token = _stream.set(_Stream(self._device))
        try:
            yield
        finally:
            _stream.reset(token)
        self.drew |= before != (torch_state(self._device), python_state())


@contextmanager
def engines_turn() -> Iterator[None]:
    """Marks work that a hook has asked for, whose seeding and draws aren't the hook's."""
    yield from _turn(hooks=False)


@contextmanager
def hooks_turn() -> Iterator[None]:
    """Marks a call from the engine back into the hook, whose draws go on where they stopped."""
    yield from _turn(hooks=True)


def _turn(hooks: bool) -> Iterator[None]:
    stream = _stream.get()
    if stream is None or stream.hooks_turn == hooks:
        yield
        return
    stream.switch()
    try:
        yield
    finally:
        stream.switch()
