"""FedBABU (Oh, Kim and Yun, 2022, "Towards Enhanced Representation for Federated Learning")."""

from torch import Tensor, nn

from aux_opt import HEAD, Algorithm, Client, Clients, Loader, Local, Steps, Vectors


class FedBABU(Algorithm):
    """Trains and shares only the body, under a head that stays as it began and is never sent.

    A client is scored after fine-tuning all of its weights.

    Args:
        fine_tune_passes: How many times over a client takes its K steps before it is scored.
    """

    personal_patterns = (HEAD,)

    def __init__(self, fine_tune_passes: int = 5) -> None:
        if not 0 <= fine_tune_passes <= 1000:
            raise ValueError("algorithm.fine_tune_passes must be from 0 to 1,000")
        self.fine_tune_passes = fine_tune_passes

    def start(self, x: Tensor) -> Vectors:
        if not len(x):
            raise ValueError("the model needs a body, besides its head")
        return {}

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        return local.descend(only=self.context.layout.names("shared"))

    def personalise(self, model: nn.Module, loader: Loader, client: Client, state: Vectors) -> None:
        for _ in range(self.fine_tune_passes):
            for inputs, targets in loader:
                client.step(client.loss(inputs, targets))
