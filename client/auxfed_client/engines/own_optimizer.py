"""A user's torch.optim optimizer, which steps one client's flat weights."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer, SparseAdam

from auxfed_client.model.network import Network
from auxfed_client.randomness import derive, preserved_globals, seed_globals
from auxfed_client.trees import map_tensors
from auxfed_common.errors import InputError, user_errors

OWN = "own"
"""The name of its state, beside those of the transforms."""
_FIRST_LR = "auxfed_lr"


class OwnOptimizer:
    """What `make` returns for the network's module: an optimizer, or several for its parts.

    The module holds the client's weights only during a step, so many clients can share it. The
    optimizer is made at the first step, with the `stored` state if there is one.
    """

    def __init__(
        self, make: Callable[[nn.Module], Any], network: Network, stored: Tensor | None, seed: int
    ) -> None:
        self._make, self._network, self._stored, self._seed = make, network, stored, seed
        self._optimizers: list[Optimizer] = []
        self._steps = 0

    def step(self, y: Tensor, gradient: Tensor, lr: float, still: Tensor | None = None) -> None:
        """Moves y. The first group of parameters has this η, and the others keep their ratios."""
        network, self._steps = self._network, self._steps + 1
        moved = [True] * len(network.parameters)
        if still is not None:
            moved = [not part.all() for part in network.views(still)]
        with self._holding(y), preserved_globals(), user_errors("by local.optimizer"):
            seed_globals(derive(self._seed, self._steps), y.device)
            self._optimizers = self._optimizers or self._made()
            each = zip(network.parameters, network.views(gradient), moved, strict=True)
            for parameter, own, moves in each:
                parameter.grad = own if moves else None
            first = self._optimizers[0].param_groups[0][_FIRST_LR]
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr * (group[_FIRST_LR] / first)
                    for p in group["params"] if isinstance(optimizer, SparseAdam) else ():
                        p.grad = None if p.grad is None else p.grad.to_sparse(1)
                optimizer.step()

    def state(self) -> Tensor | None:
        """Returns the bytes of its state, as another can be given them."""
        if not self._optimizers:
            return self._stored
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        torch.save(map_tensors(Tensor.cpu, states), file := io.BytesIO())
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()

    def _made(self) -> list[Optimizer]:
        optimizers = made(self._make, self._network)
        if self._stored is not None:
            try:
                states = torch.load(io.BytesIO(self._stored.cpu().numpy().data), weights_only=True)
            except UnpicklingError:
                raise InputError(
                    "local.optimizer: to be kept, its state_dict may hold only tensors, and "
                    "Python's numbers, text and containers"
                ) from None
            for optimizer, state in zip(optimizers, states, strict=True):
                optimizer.load_state_dict(state)
        return optimizers

    @contextmanager
    def _holding(self, y: Tensor) -> Iterator[None]:
        self._network.load(y)
        try:
            yield
        finally:
            self._network.module.zero_grad()
        self._network.save(y)


def made(make: Callable[[nn.Module], Any], network: Network) -> list[Optimizer]:
    """Calls the user's function, and refuses what can't take the local steps."""
    returned = make(network.module)
    optimizers = [*returned] if isinstance(returned, list | tuple) else [returned]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise InputError(
            "local.optimizer: the function must return a torch.optim optimizer, or a list of them, "
            f"not {type(returned).__name__}"
        )
    if any(isinstance(each, LBFGS) for each in optimizers):
        raise InputError(
            "local.optimizer: LBFGS takes many gradients in a step. Use it in an algorithm's "
            "train_client"
        )
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        if "initial_lr" in group:
            raise InputError("local.optimizer: its scheduler would never step. Set local.schedule")
        if group.get("lr") is None or not groups[0]["lr"] > 0:
            raise InputError("local.optimizer: each group needs an lr, and the first one above 0")
        group[_FIRST_LR] = float(group["lr"])
    return optimizers
