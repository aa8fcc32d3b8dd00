"""FedRep (Collins et al., 2021, "Exploiting Shared Representations")."""

from torch import Tensor

from aux_opt import Algorithm, Clients, Costs, Local, Steps, Vectors


class FedRep(Algorithm):
    """Trains the personal weights alone, and then the shared ones alone.

    `model.personal` must name the head. A round takes `head_passes`·K steps on it, and K on the
    rest.

    Args:
        head_passes: How many times over the head takes `local.steps` or `local.epochs`.
    """

    descents = 2

    def __init__(self, head_passes: int = 10) -> None:
        if not 1 <= head_passes <= 1000:
            raise ValueError("algorithm.head_passes must be from 1 to 1,000")
        self.head_passes, self.costs = head_passes, Costs(gradients_per_step=1 + head_passes)

    def start(self, x: Tensor) -> Vectors:
        if not 0 < len(x) < self.context.layout.size:
            raise ValueError("model.personal must name the head's weights, and leave some shared")
        return {}

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        layout = self.context.layout
        local.descend(only=layout.names("personal"), passes=self.head_passes, draw=1)
        return local.descend(only=layout.names("shared"))
