"""Ditto (Li et al., 2021, "Fair and Robust Federated Learning Through Personalization")."""

from aux_opt import Algorithm, Clients, Correction, Costs, Local, Steps, Vectors


class Ditto(Algorithm):
    """FedAvg, and beside it each client's own v_i ← v_i − η·(∇h_i(v_i) + μ·(v_i − x))."""

    keeps_own_model = True
    descents = 2
    costs = Costs(gradients_per_step=2)

    def __init__(self, mu: float = 0.1) -> None:
        self.mu = mu

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        local.descend(Correction(proximal=self.mu), own_model=True)
        return local.descend()
