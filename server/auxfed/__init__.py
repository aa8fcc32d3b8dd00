"""auxfed simulates federated learning on Ray.

>>> from auxfed import Experiment, simulate
>>> result = simulate(Experiment(rounds=5))  # doctest: +SKIP

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from auxfed.api import load, load_sweep, resume, simulate, sweep
    from auxfed.config.experiment import Experiment
    from auxfed.monitor.trackers import log_to_mlflow, log_to_wandb
    from auxfed.network.selectors import Candidates
    from auxfed.runs.result import Result
    from auxfed.sweeps.result import SweepResult
    from auxfed_common.errors import DivergedError, InputError, RunError, StopRun, UserCodeError

__all__ = [
    "Candidates",
    "DivergedError",
    "Experiment",
    "InputError",
    "Result",
    "RunError",
    "StopRun",
    "SweepResult",
    "UserCodeError",
    "load",
    "load_sweep",
    "log_to_mlflow",
    "log_to_wandb",
    "resume",
    "simulate",
    "sweep",
]

_HOMES = {
    "Candidates": "auxfed.network.selectors",
    "Experiment": "auxfed.config.experiment",
    "Result": "auxfed.runs.result",
    "SweepResult": "auxfed.sweeps.result",
    **dict.fromkeys(("load", "load_sweep", "resume", "simulate", "sweep"), "auxfed.api"),
    **dict.fromkeys(("log_to_mlflow", "log_to_wandb"), "auxfed.monitor.trackers"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `auxfed --help` doesn't wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'auxfed' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "auxfed_common.errors")), name)


def __dir__() -> list[str]:
    return __all__
