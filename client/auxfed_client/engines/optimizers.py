"""The local optimizers, as torch.optim defines them, with a row for each client."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_common.settings.training import LocalSettings


def state_widths(settings: LocalSettings, weights: int) -> dict[str, int]:
    """Returns how many numbers of each kind the optimizer holds for a client. All start at zero."""
    if settings.optimizer != "sgd":
        return {"local.mean": weights, "local.square": weights, "local.steps": 1}
    return {"local.velocity": weights} if settings.momentum else {}


@dataclass(frozen=True)
class LocalOptimizer:
    """SGD, Adam or AdamW for a group of clients, with a row of state for each."""

    settings: LocalSettings
    lr: float
    state: Vectors

    @property
    def is_plain(self) -> bool:
        """Whether a step is just y ← y − η·G."""
        return not self.state and self.settings.clip is None

    def step(self, y: Tensor, direction: Tensor) -> None:
        """Moves the first len(y) clients in place. `direction` is used up."""
        settings = self.settings
        state = {name: rows[: len(y)] for name, rows in self.state.items()}
        if settings.clip is not None:
            norm = torch.linalg.vector_norm(direction, dim=1, keepdim=True)
            direction *= settings.clip / norm.clamp(min=settings.clip)
        if settings.optimizer == "adamw":
            y *= 1 - self.lr * settings.weight_decay
        if settings.optimizer != "sgd":
            direction = self._adam(state, direction)
        elif settings.momentum:
            velocity = state["local.velocity"]
            direction = torch.add(direction, velocity, alpha=settings.momentum, out=velocity)
        y.sub_(direction, alpha=self.lr)

    def _adam(self, state: Vectors, gradient: Tensor) -> Tensor:
        beta1, beta2 = self.settings.betas
        steps = state["local.steps"].add_(1)
        mean = state["local.mean"].lerp_(gradient, 1 - beta1)
        square = state["local.square"].lerp_(gradient.square_(), 1 - beta2)
        spread = (square / (1 - beta2**steps)).sqrt_().add_(self.settings.eps)
        return (mean / (1 - beta1**steps)).div_(spread)
