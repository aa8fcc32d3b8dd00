"""The built-in algorithms, by the name that an experiment file gives them.

To add one, write its class in a file here, and add its line to `ALGORITHMS`. Its constructor's
parameters are its settings: `rho: float = 0.05` makes the key `algorithm.rho`, with that type and
default. `local_momentum` receives `local.momentum`, and the sections `privacy` and `topology` reach
it likewise. It refuses a value with a ValueError.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aux_opt import Algorithm

# "name" or "name/form": "file:Class". They are text so that reading an experiment needs no torch.
ALGORITHMS = {
    "apfl": "apfl:APFL",
    "auxmom/moves": "auxmom:MovesAuxMOM",
    "auxmom/per_client": "auxmom:PerClientAuxMOM",
    "auxmom/shared": "auxmom:SharedAuxMOM",
    "auxmom/undo": "private_auxmom:PrivateAuxMOM",
    "auxmvr/per_client": "auxmvr:PerClientAuxMVR",
    "auxmvr/shared": "auxmvr:SharedAuxMVR",
    "data_parallel": "data_parallel:DataParallel",
    "desloc": "desloc:DesLoc",
    "ditto": "ditto:Ditto",
    "fedala": "fedala:FedALA",
    "fedavg": "fedavg:FedAvg",
    "fedbabu": "fedbabu:FedBABU",
    "fedcm": "fedcm:FedCM",
    "feddf": "feddf:FedDF",
    "feddyn": "feddyn:FedDyn",
    "fednova": "fednova:FedNova",
    "fedproto": "fedproto:FedProto",
    "fedprox": "fedprox:FedProx",
    "fedrep": "fedrep:FedRep",
    "fedrolex": "fedrolex:FedRolex",
    "fedsam": "fedsam:FedSAM",
    "gradient_tracking": "gradient_tracking:GradientTracking",
    "heterofl": "heterofl:HeteroFL",
    "ifca": "ifca:IFCA",
    "local": "local:LocalOnly",
    "mime": "mime:Mime",
    "mimelite": "mime:MimeLite",
    "moon": "moon:Moon",
    "mtgc": "mtgc:MTGC",
    "naive": "naive:Naive",
    "per_fedavg": "per_fedavg:PerFedAvg",
    "pfedme": "pfedme:PFedMe",
    "scafcom": "scafcom:Scafcom",
    "scaffold": "scaffold:Scaffold",
    "target_only": "naive:TargetOnly",
}

NAMES = tuple(dict.fromkeys(key.partition("/")[0] for key in ALGORITHMS))


def load(name: str, form: str = "") -> "type[Algorithm]":
    """Imports an algorithm's class. One that has a single form ignores `form`."""
    file, _, kind = (ALGORITHMS.get(f"{name}/{form}") or ALGORITHMS[name]).partition(":")
    return getattr(import_module(f"{__name__}.{file}"), kind)  # type: ignore[no-any-return]
