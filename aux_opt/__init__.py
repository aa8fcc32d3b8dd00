"""The mathematics of auxfed. It needs only torch.

The public names are those in `__all__`, and those in `bounds.__all__`. Those for writing an
algorithm, a compressor, a rule or an attack are provisional.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aux_opt import bounds
    from aux_opt.algorithms.base import (
        Algorithm,
        Channel,
        Clients,
        Correction,
        Costs,
        Local,
        Oracle,
        Probe,
        Steps,
        Vectors,
    )
    from aux_opt.algorithms.context import Context
    from aux_opt.layout import Layout
    from aux_opt.optim.auxiliary import AuxMOM, AuxMVR
    from aux_opt.optim.lookahead import Lookahead
    from aux_opt.pipeline.attacks import Attack
    from aux_opt.pipeline.compressors import Compressor
    from aux_opt.pipeline.rules import Rule
    from aux_opt.rows import Rows

__all__ = [
    "Algorithm",
    "Attack",
    "AuxMOM",
    "AuxMVR",
    "Channel",
    "Clients",
    "Compressor",
    "Context",
    "Correction",
    "Costs",
    "Layout",
    "Local",
    "Lookahead",
    "Oracle",
    "Probe",
    "Rows",
    "Rule",
    "Steps",
    "Vectors",
    "bounds",
]

_HOMES = {
    "AuxMOM": "optim.auxiliary",
    "AuxMVR": "optim.auxiliary",
    "Lookahead": "optim.lookahead",
    "Attack": "pipeline.attacks",
    "Compressor": "pipeline.compressors",
    "Rule": "pipeline.rules",
    "Rows": "rows",
    "Context": "algorithms.context",
    "Layout": "layout",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports on first use, so that the algorithms can be listed without torch."""
        if name not in __all__:
            raise AttributeError(f"module 'aux_opt' has no attribute {name!r}")
        if name == "bounds":
            return import_module("aux_opt.bounds")
        return getattr(import_module(f"aux_opt.{_HOMES.get(name, 'algorithms.base')}"), name)


def __dir__() -> list[str]:
    return __all__
