"""The global random generators as a client hook sees them, apart from the engine's draws.

A hook that draws for several clients at once would give each numbers that depend on the others in
its chunk. So its draws are watched, and such a hook is given one client at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from auxfed_client.randomness import GlobalGenerators, python_state, torch_state


class _Stream:
    """One hook's state of the generators, which is set aside while the engine works."""

    def __init__(self, device: torch.device | None) -> None:
        self._device, self.hooks_turn = device, True

    def switch(self) -> None:
        if self.hooks_turn:
            self._generators = GlobalGenerators(self._device)
        else:
            self._generators.restore()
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
