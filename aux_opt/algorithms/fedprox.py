"""FedProx (Li et al., 2020, "Federated Optimization in Heterogeneous Networks")."""

from aux_opt import Algorithm, Clients, Correction, Vectors


class FedProx(Algorithm):
    """Adds a proximal term, which draws the local weights towards the global model.

        G = ∇h_i(y) + μ·(y − x)

    Args:
        mu: μ, the strength of the proximal term.
    """

    def __init__(self, mu: float) -> None:
        self.mu = mu

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(proximal=self.mu)
