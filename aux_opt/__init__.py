"""The mathematics of auxfed. It needs only torch.

The public names are those in `__all__`, those in `bounds.__all__`, and the classes of the built-in
algorithms. Those for writing an algorithm, a compressor, a rule or an attack are provisional.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aux_opt import bounds as bounds
    from aux_opt.interface.algorithm import Algorithm as Algorithm
    from aux_opt.interface.checks import HookError as HookError
    from aux_opt.interface.clients import Client as Client
    from aux_opt.interface.clients import Clients as Clients
    from aux_opt.interface.clients import Examples as Examples
    from aux_opt.interface.clients import Loader as Loader
    from aux_opt.interface.clients import Local as Local
    from aux_opt.interface.clients import Oracle as Oracle
    from aux_opt.interface.clients import Steps as Steps
    from aux_opt.interface.context import Context as Context
    from aux_opt.interface.coordinator import Network as Network
    from aux_opt.interface.coordinator import Replies as Replies
    from aux_opt.interface.coordinator import State as State
    from aux_opt.interface.declarations import HEAD as HEAD
    from aux_opt.interface.declarations import Channel as Channel
    from aux_opt.interface.declarations import Correction as Correction
    from aux_opt.interface.declarations import Costs as Costs
    from aux_opt.interface.declarations import Probe as Probe
    from aux_opt.interface.declarations import Vectors as Vectors
    from aux_opt.layout import Layout as Layout
    from aux_opt.optim.auxiliary import AuxMOM as AuxMOM
    from aux_opt.optim.auxiliary import AuxMVR as AuxMVR
    from aux_opt.optim.lookahead import Lookahead as Lookahead
    from aux_opt.pipeline.attacks import Attack as Attack
    from aux_opt.pipeline.compressors import Compressor as Compressor
    from aux_opt.pipeline.rules import Rule as Rule
    from aux_opt.rows import Rows as Rows
    from aux_opt.submodel import Submodel as Submodel
else:
    _NAMES = {
        "interface.algorithm": "Algorithm",
        "interface.checks": "HookError",
        "interface.clients": "Client Clients Examples Loader Local Oracle Steps",
        "interface.context": "Context",
        "interface.coordinator": "Network Replies State",
        "interface.declarations": "HEAD Channel Correction Costs Probe Vectors",
        "layout": "Layout",
        "optim.auxiliary": "AuxMOM AuxMVR",
        "optim.lookahead": "Lookahead",
        "pipeline.attacks": "Attack",
        "pipeline.compressors": "Compressor",
        "pipeline.rules": "Rule",
        "rows": "Rows",
        "submodel": "Submodel",
    }
    _HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
    __all__ = sorted([*_HOMES, "bounds"])

    def __getattr__(name: str) -> Any:
        """Imports on first use, so that the algorithms can be listed without torch."""
        if name == "bounds":
            return import_module("aux_opt.bounds")
        if name not in _HOMES:
            raise AttributeError(f"module 'aux_opt' has no attribute {name!r}")
        return getattr(import_module(f"aux_opt.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
