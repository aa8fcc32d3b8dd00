"""Per-FedAvg in its first-order form (Fallah, Mokhtari and Ozdaglar, 2020)."""

from itertools import islice

from torch import Tensor, nn

from aux_opt import Algorithm, Client, Clients, Costs, Loader, Local, Oracle, Steps, Vectors


class PerFedAvg(Algorithm):
    """Trains a global model that a client can adapt in one step.

        G = ∇h_i(y − α·∇h_i(y; ξ); ξ′)

    ξ′ is from a second draw of the round's batches, whereas PFLlib cuts both batches from one. A
    round takes 2K gradients. A client is scored after one step of size α from x.

    Args:
        inner_lr: α, the size of the adapting step.
    """

    costs = Costs(gradients_per_step=2)

    def __init__(self, inner_lr: float = 0.01) -> None:
        if inner_lr <= 0:
            raise ValueError("algorithm.inner_lr must be positive")
        self.inner_lr = inner_lr

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        others = local.batches(draw=1)

        def after_adapting(y: Tensor, g: Tensor, batch: Oracle) -> Tensor:
            return next(others).gradient(y - self.inner_lr * g)

        return local.descend(gradient=after_adapting)

    def personalise(self, model: nn.Module, loader: Loader, client: Client, state: Vectors) -> None:
        for inputs, targets in islice(loader, 1):
            client.step(client.loss(inputs, targets), lr=self.inner_lr)
