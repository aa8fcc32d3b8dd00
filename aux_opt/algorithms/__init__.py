"""The built-in algorithms, by the name that an experiment file gives them."""

from aux_opt.algorithms.auxmom import PerClientAuxMOM, SharedAuxMOM
from aux_opt.algorithms.base import Algorithm
from aux_opt.algorithms.fedavg import FedAvg

# Keyed by (name, form). A constructor's parameters are filled from the settings of the same name.
ALGORITHMS: dict[tuple[str, str | None], type[Algorithm]] = {
    ("auxmom", "per_client"): PerClientAuxMOM,
    ("auxmom", "shared"): SharedAuxMOM,
    ("fedavg", None): FedAvg,
}
