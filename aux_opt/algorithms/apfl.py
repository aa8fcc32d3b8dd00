"""APFL (Deng, Kamani and Mahdavi, 2020, "Adaptive Personalized Federated Learning")."""

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Costs, Local, Oracle, Steps, Vectors


class APFL(Algorithm):
    """FedAvg, and beside it steps on v_i and α_i for the loss of α_i·v_i + (1 − α_i)·y.

    That mixture is the model that a client uses.
    """

    keeps_own_model = True
    costs = Costs(gradients_per_step=2)

    def __init__(self, mix: float = 0.5, adaptive: bool = True) -> None:
        if not 0 <= mix <= 1:
            raise ValueError("algorithm.mix must be in [0, 1]")
        self.mix, self.adaptive = mix, adaptive

    def start(self, x: Tensor) -> Vectors:
        self.client_state = {"v": x.new_zeros(self.context.layout.size), "alpha": self.mix}
        return {}

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        v, alpha = clients.state["v"], clients.state["alpha"][:, None]

        def beside(y: Tensor, g: Tensor, batch: Oracle) -> Tensor:
            v_i, a = v[: len(y)], alpha[: len(y)]
            if batch.number == 0:
                v_i.copy_(v_i.where(clients.last_seen > 0, y))  # v_i starts as the first x
            slope = batch.gradient(torch.lerp(y, v_i, a))
            by_alpha = ((v_i - y) * slope).sum(1, keepdim=True)
            v_i -= clients.lr * a * slope
            if self.adaptive:
                a.sub_(clients.lr * by_alpha).clamp_(0, 1)
            return g

        steps = local.descend(gradient=beside)
        local.keep(torch.lerp(steps.weights(), v, alpha))
        self.context.record("mix", alpha)
        return steps
