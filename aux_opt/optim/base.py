"""What optimizers with slow and fast weights have in common."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class TwoLoops(Optimizer):
    """`k`, `outer_alpha` and `average` are in the parameter groups, and so in `state_dict`."""

    @staticmethod
    def _checked(k: int, alpha: float, average: bool) -> dict[str, Any]:
        if type(k) is not int or k < 1:
            raise ValueError(f"k must be a positive integer, not {k!r}")
        if not 0 < alpha < float("inf"):
            raise ValueError(f"alpha must be positive, not {alpha!r}")
        return {"k": k, "outer_alpha": alpha, "average": average}

    def slow_weights(self) -> AbstractContextManager[None]:
        """Inside, the parameters hold the slow weights, which are the ones to evaluate."""
        return self._holding(lambda state: state.get("slow"))

    def averaged_weights(self) -> AbstractContextManager[None]:
        """Inside, the parameters hold the mean of the fast weights at which steps were taken."""
        if not any(group["average"] for group in self.param_groups):
            raise RuntimeError("Pass average=True to the optimizer to have it keep the average")
        return self._holding(lambda state: state.get("average"))

    def _members(self) -> list[tuple[Tensor, dict[str, Any]]]:
        return [(p, g) for g in self.param_groups for p in g["params"] if p.requires_grad]

    def _note_iterate(self, weight: float = 1.0) -> None:
        for parameter, group in self._members():
            if group["average"] and weight:
                state = self.state[parameter]
                state["mass"] = state.get("mass", 0.0) + weight
                if "average" not in state:
                    state["average"] = parameter.detach().clone()
                state["average"].lerp_(parameter.detach(), weight / state["mass"])

    @contextmanager
    def _holding(self, pick: Callable[[dict[str, Any]], Tensor | None]) -> Iterator[None]:
        others = [(p, v) for p, state in self.state.items() if (v := pick(state)) is not None]
        fast = [(parameter, parameter.detach().clone()) for parameter, _ in others]
        _assign(others)
        try:
            yield
        finally:
            _assign(fast)


@torch.no_grad()
def _assign(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, value in pairs:
        parameter.copy_(value)
