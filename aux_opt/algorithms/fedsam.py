"""FedSAM (Qu et al., 2022, "Generalized Federated Learning via Sharpness Aware Minimization")."""

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Costs, Local, Oracle, Steps, Vectors


class FedSAM(Algorithm):
    """Takes each gradient a short way uphill from the local weights.

        G = ∇h_i(y + ρ·g/‖g‖), where g = ∇h_i(y)

    Both gradients are on the same batch, so a round takes 2K.

    Args:
        rho: ρ, the length of the uphill step.
    """

    costs = Costs(gradients_per_step=2)

    def __init__(self, rho: float = 0.05) -> None:
        if rho < 0:
            raise ValueError("algorithm.rho can't be negative")
        self.rho = rho

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        def uphill(y: Tensor, g: Tensor, batch: Oracle) -> Tensor:
            length = torch.linalg.vector_norm(g, dim=1, keepdim=True)
            return batch.gradient(y + self.rho * g / length.masked_fill(length == 0, 1))

        return local.descend(gradient=uphill)
