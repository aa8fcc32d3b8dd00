"""FedProx (Li et al., 2020, "Federated Optimization in Heterogeneous Networks")."""

from aux_opt import Algorithm, Clients, Correction, Vectors


class FedProx(Algorithm):
    """G = ∇h_i(y) + μ·(y − x)."""

    def __init__(self, mu: float) -> None:
        self.mu = mu

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(proximal=self.mu)
