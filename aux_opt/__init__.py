"""The mathematics of auxfed. It needs only torch.

The public names are those in `__all__`, and those in `bounds.__all__`. Those for writing an
algorithm are provisional.
"""

from aux_opt import bounds
from aux_opt.algorithms.base import Algorithm, Clients, Correction, Costs, Probe, Steps, Vectors
from aux_opt.optim.auxiliary import AuxMOM, AuxMVR
from aux_opt.optim.lookahead import Lookahead

__all__ = [
    "Algorithm",
    "AuxMOM",
    "AuxMVR",
    "Clients",
    "Correction",
    "Costs",
    "Lookahead",
    "Probe",
    "Steps",
    "Vectors",
    "bounds",
]
