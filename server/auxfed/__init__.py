"""auxfed simulates federated learning on Ray.

>>> from auxfed import Experiment, simulate
>>> result = simulate(Experiment(rounds=5))  # doctest: +SKIP

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from auxfed.api import resume, simulate
    from auxfed.config.experiment import Experiment
    from auxfed.runs.result import Result
    from auxfed_common.errors import DivergedError, InputError, RunError, UserCodeError

__all__ = [
    "DivergedError",
    "Experiment",
    "InputError",
    "Result",
    "RunError",
    "UserCodeError",
    "resume",
    "simulate",
]

_HOMES = {
    "Experiment": "auxfed.config.experiment",
    "Result": "auxfed.runs.result",
    "resume": "auxfed.api",
    "simulate": "auxfed.api",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `auxfed --help` doesn't wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'auxfed' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "auxfed_common.errors")), name)


def __dir__() -> list[str]:
    return __all__
