"""APFL (Deng, Kamani and Mahdavi, 2020, "Adaptive Personalized Federated Learning")."""

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Costs, Local, Oracle, Steps, Vectors


class APFL(Algorithm):
    """Runs FedAvg, while each client learns a model v_i and the weight α_i that mixes it with y.

    Before each step, with s = ∇h_i(α_i·v_i + (1 − α_i)·y) on the step's batch, and from the old
    values of both:

        v_i ← v_i − η·α_i·s
        α_i ← clamp(α_i − η·⟨v_i − y, s⟩, 0, 1)

    v_i starts at the first x that the client receives, and the client is scored on α_i·v_i + (1 −
    α_i)·y_i. A round takes 2K gradients, and records the mean α_i as `mix`. This follows the paper,
    whereas PFLlib trains v_i on its own loss.

    Args:
        mix: The first α_i.
        adaptive: Whether α_i is learnt. If not, it stays at `mix`.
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
