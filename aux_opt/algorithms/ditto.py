"""Ditto (Li et al., 2021, "Fair and Robust Federated Learning Through Personalization")."""

from aux_opt import Algorithm, Clients, Correction, Costs, Local, Steps, Vectors


class Ditto(Algorithm):
    """Runs FedAvg, while each client trains a second model v_i that is drawn towards x.

        v_i ← v_i − η·(∇h_i(v_i) + μ·(v_i − x))

    Both models see the same batches, so a round takes 2K gradients. v_i has its own buffers, starts
    at the first x that the client receives, and is what the client is scored on.

    Args:
        mu: μ, the strength of the proximal term.
    """

    keeps_own_model = True
    descents = 2
    costs = Costs(gradients_per_step=2)

    def __init__(self, mu: float = 0.1) -> None:
        self.mu = mu

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        local.descend(Correction(proximal=self.mu), own_model=True)
        return local.descend()
