"""Randomness is derived from (seed, purpose, round, client, ...), never carried along."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import xxhash

_TWISTER = slice(24, 24 + 8 * 624)
"""The bytes of a CPU generator's saved state that hold the Mersenne Twister's words."""


class Purpose(IntEnum):
    """What a stream of draws is for. The numbers are part of every result: never change one."""

    MODEL = 1
    SPLIT = 2
    PARTITION = 3
    COHORT = 4
    PROBED_CLIENTS = 5
    PROBE = 6
    STEPS = 7
    EVALUATION = 8
    DATA = 9
    ALGORITHM = 10
    HELPER = 11
    DEVICES = 12
    DROPOUT = 13
    DIAGNOSIS = 14
    STABILITY = 15
    PREFLIGHT = 16
    HOOKS = 17
    NOISE = 18
    COMPRESSION = 19
    ATTACK = 20
    RULE = 21
    FINE_TUNING = 22
    TIES = 23
    HOURS = 24
    CURVATURE = 25
    STREAM = 26
    OPTIMIZER = 27
    TURNS = 28
    SECURE = 29
    TOPOLOGY = 30
    FLOWER = 31
    SHIFT = 32
    MIXING = 33
    SUBSET = 34


def derive(*keys: int | str) -> int:
    """Returns a 63-bit seed that depends on the keys and their order alone."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, keys)).encode()) >> 1


def generator(*keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


def torch_generator(*keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*keys))


@dataclass(frozen=True)
class PrivacySeeds:
    """What privacy's noise and its secret samples, of clients or of examples, are derived from."""

    noise: int
    samples: int
    narrow: bool = False
    """Whether a CPU's generator is seeded by `manual_seed` alone, which keeps only 32 bits."""

    @classmethod
    def plain(cls, seed: int) -> "PrivacySeeds":
        return cls(seed, seed)

    def noise_generator(self, *keys: int | str) -> torch.Generator:
        """Returns the stream of noise that these keys name, on a CPU."""
        seed = derive(self.noise, Purpose.NOISE, *keys)
        stream = torch.Generator().manual_seed(seed)
        if not self.narrow:
            state = stream.get_state()
            words = state[_TWISTER].view(torch.int64).numpy()
            words[:] = np.random.SeedSequence(seed).generate_state(len(words))
            stream.set_state(state)
        return stream

    def noise_keys(self, *keys: int | str) -> list[int]:
        """Returns the two keys of that stream on a GPU, for `counted_draws`."""
        return [derive(self.noise, Purpose.NOISE, *keys, half) for half in (0, 1)]


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seeds every generator that a user's model, transform or dataset may draw from."""
    for each in torch_generators(device):
        each.manual_seed(seed)  # torch.manual_seed costs 20 times as much
    np.random.seed(seed % 2**32)
    random.seed(seed)


def torch_generators(device: torch.device | None = None) -> list[torch.Generator]:
    """Returns the default generators that code on this device draws from."""
    if device is not None and device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return [torch.default_generator, torch.cuda.default_generators[index]]
    return [torch.default_generator]


def torch_state(device: torch.device | None = None) -> list[bytes]:
    return [each.get_state().numpy().tobytes() for each in torch_generators(device)]


def python_state() -> tuple[Any, ...]:
    """Returns the state of NumPy's global generator and of Python's."""
    numpy_state: Any = np.random.get_state()
    return numpy_state[1].tobytes(), *numpy_state[2:], random.getstate()


def global_state(device: torch.device | None = None) -> tuple[Any, ...]:
    """Returns a value that compares unequal after any draw by code on this device."""
    return torch_state(device), python_state()


class GlobalGenerators:
    """The present state of the generators that code on this device draws from."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._torch = [(each, each.get_state()) for each in torch_generators(device)]
        self._numpy, self._python = np.random.get_state(), random.getstate()

    def restore(self) -> None:
        for each, state in self._torch:
            each.set_state(state)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Leaves the caller's global generators as they were, on every device."""
    generators = GlobalGenerators()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        generators.restore()
        torch.cuda.set_rng_state_all(gpus)
