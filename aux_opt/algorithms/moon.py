"""MOON (Li, He and Song, 2021, "Model-Contrastive Federated Learning")."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid

from aux_opt import Algorithm, Clients, Local, Oracle, Steps, Vectors


class Moon(Algorithm):
    """Draws a layer's output z towards the global model's, and away from the client's last one.

        ℓ = the batch's mean of −log σ([cos(z, z_x) − cos(z, z_last)]/τ)
        G = ∇h_i(y) + μ·∇ℓ

    z_x is the output at x, and z_last at the client's last y, which starts as the first x that it
    receives. Each step takes two more forward passes.

    Args:
        mu: μ, the weight of the contrastive loss.
        temperature: τ.
        layer: The module whose output is z. By default z is the input of the last layer called.
    """

    client_state = ("last",)

    def __init__(self, mu: float = 1.0, temperature: float = 0.5, layer: str | None = None) -> None:
        if temperature <= 0:
            raise ValueError("algorithm.temperature must be positive")
        self.mu, self.temperature, self.layer = mu, temperature, layer

    def start(self, x: Tensor) -> Vectors:
        if self.layer is not None and self.layer not in (layers := self.context.layout.layers):
            raise ValueError(f"algorithm.layer must be one of {', '.join(layers[1:])}")
        return {}

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        last = torch.where(clients.last_seen == 0, local.x, clients.state["last"])
        layer, before = self.layer, self.layer is None

        def contrast(y: Tensor, batch: Oracle) -> Tensor:
            outputs = (batch.outputs(weights, layer, before) for weights in (y, local.x, last))
            return self.mu * torch.stack([self._loss(*own) for own in zip(*outputs, strict=True)])

        steps = local.descend(penalty=contrast)
        clients.state["last"] = local.x + steps.delta()
        return steps

    def _loss(self, z: Tensor, towards: Tensor, away: Tensor) -> Tensor:
        """Returns the batch's mean of −log[e^near/(e^near + e^far)]."""
        near, far = (cosine_similarity(z.flatten(1), other.flatten(1)) for other in (towards, away))
        return -logsigmoid((near - far) / self.temperature).mean()
