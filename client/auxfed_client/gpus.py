"""Which of the GPUs that a driver lists this build of torch can use."""

import warnings
from typing import NamedTuple

import torch


class Gpus(NamedTuple):
    usable: list[int]
    problem: str = ""
    """Why any others aren't."""


def survey() -> Gpus:
    """Asks the driver, and takes no memory on any GPU.

    `device_count` alone counts the cards of a driver that is too old, and cards that are.
    """
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if not (count := torch.cuda.device_count()):
            return Gpus([])
        try:
            if not torch.cuda.is_available():
                reason = str(said[-1].message) if said else "torch can't start CUDA"
                return Gpus([], reason.partition("\n")[0])
            cards = [torch.cuda.get_device_capability(index) for index in range(count)]
            built = [] if torch.version.hip else torch.cuda.get_arch_list()
        except (RuntimeError, AssertionError) as error:
            return Gpus([], str(error).partition("\n")[0])
    usable = [i for i, card in enumerate(cards) if not built or any(_runs(a, card) for a in built)]
    for index in sorted(set(range(count)) - set(usable)):
        card = "sm_{}{}".format(*cards[index])
        return Gpus(usable, f"GPU {index} is {card}, and torch was built for {' '.join(built)}")
    return Gpus(usable)


def _runs(architecture: str, card: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its major version, and PTX on any later card."""
    kind, _, number = architecture.partition("_")
    version = divmod(int(number.rstrip("af")), 10)
    return version <= card and (kind == "compute" or version[0] == card[0])
