"""The built-in algorithms, by the name that an experiment file gives them."""

from aux_opt.algorithms.auxmom import PerClientAuxMOM, SharedAuxMOM
from aux_opt.algorithms.auxmvr import PerClientAuxMVR, SharedAuxMVR
from aux_opt.algorithms.base import Algorithm
from aux_opt.algorithms.fedavg import FedAvg
from aux_opt.algorithms.feddyn import FedDyn
from aux_opt.algorithms.fednova import FedNova
from aux_opt.algorithms.fedprox import FedProx
from aux_opt.algorithms.mime import Mime, MimeLite
from aux_opt.algorithms.naive import Naive, TargetOnly
from aux_opt.algorithms.scaffold import Scaffold

# Keyed by (name, form). A constructor's parameters are filled from the `algorithm` and `local`
# settings of the same name.
ALGORITHMS: dict[tuple[str, str | None], type[Algorithm]] = {
    ("auxmom", "per_client"): PerClientAuxMOM,
    ("auxmom", "shared"): SharedAuxMOM,
    ("auxmvr", "per_client"): PerClientAuxMVR,
    ("auxmvr", "shared"): SharedAuxMVR,
    ("fedavg", None): FedAvg,
    ("feddyn", None): FedDyn,
    ("fednova", None): FedNova,
    ("fedprox", None): FedProx,
    ("mime", None): Mime,
    ("mimelite", None): MimeLite,
    ("naive", None): Naive,
    ("scaffold", None): Scaffold,
    ("target_only", None): TargetOnly,
}
