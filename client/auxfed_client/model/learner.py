"""The model and its loss, as the one function through which every pass goes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from auxfed_client.data.batches import Batch
from auxfed_client.model.criterion import Criterion, call_model
from auxfed_client.model.network import Network
from auxfed_client.model.purity import Purity, Scratch
from auxfed_client.trees import Tree, map_tensors


class Learner:
    """A model with its loss, through which every forward and backward pass goes."""

    def __init__(
        self, network: Network, criterion: Criterion, precision: str, scratch: Scratch
    ) -> None:
        self.network, self.criterion, self.precision = network, criterion, precision
        self.device = network.parameters[0].device
        self.roots = {"model": network.module, "loss": criterion.function}
        self.purity = Purity(self.roots, scratch)
        self.trains = False
        """Whether any pass has reached a trainable weight."""

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "full":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def output(self, inputs: Tree) -> Any:
        """Returns the model's output. It gets a copy of the inputs, which it may overwrite."""
        with self.autocast(), self.criterion.checks():
            return call_model(self.network.module, map_tensors(Tensor.clone, inputs))

    def losses(self, batch: Batch) -> tuple[Any, Tensor]:
        """Returns the model's output, and its loss for each example or for the whole batch."""
        inputs, targets = map_tensors(Tensor.clone, (batch.inputs, batch.targets))
        with self.autocast(), self.criterion.checks():
            return self.criterion(self.network.module, inputs, targets, len(batch))

    @staticmethod
    def total(losses: Tensor, weights: Tensor) -> Tensor:
        """Weighs per-example losses. A loss of the whole batch stays as it is."""
        return (losses * weights).sum() if losses.ndim else losses.to(weights.dtype)

    @staticmethod
    def recorded(losses: Tensor, total: Tensor) -> Tensor:
        """Returns the loss to record.

        A batch's mean over no targets is NaN, with finite gradients. It counts as 0.
        """
        return total.detach() if losses.ndim else total.detach().nan_to_num(0, inf, -inf)

    def backward(self, loss: Tensor) -> None:
        """Adds to the parameters' `grad`, as a training loop does, so that every hook runs."""
        if loss.requires_grad:  # or else this batch took a branch with no trainable weight
            loss.backward()
            self.trains = True

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Enables gradients, and forgets them afterwards."""
        try:
            with torch.enable_grad():
                yield
        finally:
            for parameter in self.network.parameters:
                parameter.grad = None

    def gradient(self) -> Tensor:
        """Returns what `backward` has added up, [P]."""
        network = self.network
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in network.parameters]
        flat = found[0].new_empty(network.size, layout=torch.strided)
        torch._foreach_copy_(network.views(flat), [part.detach().to_dense() for part in found])
        return flat

    def eval(self, in_training_mode: bool = False) -> None:
        """Puts the model in evaluation mode.

        A detector gives its loss only `in_training_mode`, and its layers then stay in evaluation
        mode.
        """
        self.network.module.eval()
        for part in self.network.module.modules() if in_training_mode else ():
            layer = any(kind.__module__.startswith(_LAYERS) for kind in type(part).__mro__)
            part.training = not layer


_LAYERS = (
    *(f"{nn.modules.__name__}.{name}" for name in ("batchnorm", "dropout", "instancenorm")),
    *(f"{nn.modules.__name__}.{name}" for name in ("activation", "rnn")),
    "torchvision.ops.stochastic_depth",
)
