"""The built-in algorithms, by the name that an experiment file gives them.

**Notation.** x is the global model, and y_i, or just y, is client i's copy of it during its local
steps. Lookahead calls these the slow and the fast weights. f is the target loss, and h_i is the
loss that client i steps on. Weight decay is part of f and of every h_i. p_i is a client's weight
within the cohort and q_i its weight within the population. Both are proportional to its number of
examples, or equal under `cohort.weighting: uniform`. ξ is a batch.

**A round** has three parts:

1. If the algorithm has a *probe*, each client computes g_i = ∇h_i(x) on one batch, and the
   coordinator forms g_f = Σ p_i·g_i, which estimates ∇f(x). Under another `target.kind`, g_f comes
   from that target.
2. Each client starts at y = x and takes K steps y ← y − η·G, where G is ∇h_i(y) unless the
   algorithm corrects it. Under momentum or Adam, G is the gradient that the local optimizer is
   given, after `local.clip`.
3. The coordinator forms Δ = Σ p_i·(y_i − x), and `outer.optimizer` moves x along it.

Privacy, compression and robust rules replace each sum over the cohort with an estimate, while the
clients' own states follow their unaltered values. State starts at zero unless the algorithm says
otherwise, and an absent client keeps its own. Unless its description gives other costs, a round
takes each client one exchange, one model-sized vector in each direction, and K gradients.

**Personal and frozen weights.** x, g_f, Δ and the states cover only the shared weights. Personal
weights take the same steps along their part of the gradient, uncorrected, and a gradient at x uses
them as they were when the round began. Frozen parameters take no part. The *head* is the last layer
with weights that the model calls.

**Buffers.** A float buffer, such as BatchNorm's statistics, becomes the p-weighted mean of the
clients' values, with no server optimizer. An integer or boolean buffer takes the cohort's maximum.
A buffer that training has never changed, such as a mask, is neither sent nor billed. One that first
changes late is billed from that round's updates on, and takes simulated time from the next round. A
probe changes no buffer, and two gradients on one batch share their dropout masks.

**Checks.** The tests hold every method to a separate implementation in NumPy or plain PyTorch, to
1e-9 in float64. FedProto, FedALA, pFedMe, Per-FedAvg and FedBABU were also compared with the code
of PFLlib (<https://github.com/TsingZ0/PFLlib>), and their descriptions say where they differ from
it.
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
"""Each algorithm's class. To add one, write the class in a file here and add its line above.

The constructor's parameters are its settings: `rho: float = 0.05` makes the key `algorithm.rho`,
with that type and default, and the class's docstring explains it under `Args`. `local_momentum`
receives `local.momentum`, and the sections `privacy` and `topology` reach it likewise. It refuses a
value with a ValueError.
"""

NAMES = tuple(dict.fromkeys(key.partition("/")[0] for key in ALGORITHMS))


def load(name: str, form: str = "") -> "type[Algorithm]":
    """Imports an algorithm's class. One that has a single form ignores `form`."""
    file, _, kind = (ALGORITHMS.get(f"{name}/{form}") or ALGORITHMS[name]).partition(":")
    return getattr(import_module(f"{__name__}.{file}"), kind)  # type: ignore[no-any-return]
