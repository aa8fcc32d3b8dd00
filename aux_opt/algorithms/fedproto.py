"""FedProto (Tan et al., 2022, "Federated Prototype Learning across Heterogeneous Clients")."""

from typing import Any

import torch
from torch import Tensor, nn

from aux_opt import Algorithm, Channel, Client, HookError, Loader, Vectors


class FedProto(Algorithm):
    """Shares each class's mean feature, its prototype p_c, and no weights.

    Each client has its own model, which starts as the first one. A feature z is what goes into the
    head. The loss of a batch gains λ times the mean of (z − p_label)², over its examples and their
    features. An example whose class has no prototype yet adds zero.

    For each class in its batches, a client sends the mean of the z that it computed during its
    steps. p_c becomes the unweighted mean over the clients that sent c. If nobody did it stays,
    whereas PFLlib drops it. Clients are sent every prototype that exists, and `result.state` has
    p_c under c.

    A client predicts the nearest prototype, with −mean (z − p_c)² as its logits. A class without a
    prototype gets the least of those, less 1.

    Args:
        lam: λ, the weight of the distance from the prototypes.
        layer: The linear layer to take as the head, in place of the last one.
    """

    personal_patterns = ("*",)

    def __init__(self, lam: float = 1.0, layer: str | None = None) -> None:
        if lam < 0:
            raise ValueError("algorithm.lam can't be negative")
        self.lam, self.layer = lam, layer

    def start(self, x: Tensor) -> Vectors:
        self._head = self.layer or self.context.layout.head
        head = dict(self.context.model.named_modules()).get(self._head)
        if not isinstance(head, nn.Linear):
            raise ValueError("algorithm.layer must name the linear layer that scores the classes")
        classes = head.out_features
        self.channels = {"p": Channel(size=head.in_features, keys=classes, weighted=False)}
        return {}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def train_client(self, model: nn.Module, loader: Loader, client: Client, message: Any) -> Any:
        seen, features, labels = self._watch(model), [], []
        for inputs, targets in loader:
            loss, z = client.loss(inputs, targets), seen.pop()
            if z.ndim != 2 or targets.shape != z.shape[:1] or targets.is_floating_point():
                raise HookError("it needs one class label for each example")
            p = [message.get(c, own) for c, own in zip(targets.tolist(), z.detach(), strict=True)]
            client.step(loss + self.lam * (z - torch.stack(p)).square().mean())
            features.append(z.detach())
            labels.append(targets)
        z, y = torch.cat(features), torch.cat(labels)
        return {"p": {c: z[y == c].mean(0) for c in y.unique().tolist()}}

    def aggregate(self, state: Vectors, received: Any) -> tuple[Vectors, None]:
        return state | received["p"], None

    def predict(self, model: nn.Module, inputs: Any, client: Client, state: Any) -> Tensor:
        seen = self._watch(model)
        scores = torch.zeros_like(client.forward(inputs))
        if state:
            known = -(seen[-1][:, None] - torch.stack([*state.values()])).square().mean(2)
            scores += known.amin(1, keepdim=True) - 1  # for a class with no prototype
            scores[:, [*state]] = known
        return scores

    def _watch(self, model: nn.Module) -> list[Tensor]:
        """Returns a list that gains the head's input in each pass."""
        seen: list[Tensor] = []
        model.get_submodule(self._head).register_forward_pre_hook(lambda _, z: seen.append(z[0]))
        return seen
