"""What optimizers with slow and fast weights have in common."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from aux_opt.optim.saved import upgraded

Group = dict[str, Any]
"""One of an optimizer's `param_groups`."""

State = dict[str, Tensor]
"""The tensors that an optimizer keeps for one parameter."""


class TwoLoops(Optimizer):
    """An optimizer with slow and fast weights, which can keep the mean of the fast ones.

    `k`, `outer_alpha` and `average` are in the parameter groups, and so in `state_dict`.
    """

    @staticmethod
    def _checked(k: int, alpha: float, average: bool) -> dict[str, Any]:
        """Returns the settings under their names in a group, or raises if one is out of range."""
        if type(k) is not int or k < 1:
            raise ValueError(f"k must be a positive integer, not {k!r}")
        if not 0 < alpha < float("inf"):
            raise ValueError(f"alpha must be positive, not {alpha!r}")
        return {"k": k, "outer_alpha": alpha, "average": average}

    def slow_weights(self) -> AbstractContextManager[None]:
        """Puts the slow weights, the ones to evaluate, in the parameters for a `with` block."""
        return self._holding("slow")

    def averaged_weights(self) -> AbstractContextManager[None]:
        """Puts the mean of the fast iterates in the parameters for a `with` block.

        The iterates are the weights that steps started from, while the parameter was trainable.

        The mean of bfloat16 or float16 weights is kept in float32, also through `load_state_dict`,
        and is rounded only inside the block. Slow weights and momenta have the parameters' dtype.
        """
        if not any(self._setting(group, "average") for group in self.param_groups):
            raise RuntimeError("Pass average=True to the optimizer to have it keep the average")
        return self._holding("average")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state, without the rounding to its parameter's dtype that torch gives a mean."""
        saved: dict[str, Any] = {}  # as the caller's own hooks leave it

        def restore_averages(_: Optimizer) -> None:
            indices = [index for group in saved["param_groups"] for index in group["params"]]
            parameters = [p for group in self.param_groups for p in group["params"]]
            for index, parameter in zip(indices, parameters, strict=True):
                if (average := saved["state"].get(index, {}).get("average")) is not None:
                    self.state[parameter]["average"] = _widened(average, parameter).clone()

        with (
            self.register_load_state_dict_pre_hook(lambda _, final: saved.update(final)),
            self.register_load_state_dict_post_hook(restore_averages, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickled or loaded state."""
        super().__setstate__(upgraded(state))

    def _setting(self, group: Group, name: str) -> Any:
        """Returns a group's `k`, `outer_alpha` or `average`."""
        return group[name]

    def _members(self) -> list[tuple[Tensor, Group]]:
        """Returns each trainable parameter with its group."""
        return [(p, g) for g in self.param_groups for p in g["params"] if p.requires_grad]

    def _add_to_average(self, weight: float = 1.0) -> None:
        """Adds the parameters' present values to their weighted running mean."""
        for parameter, group in self._members():
            if self._setting(group, "average") and weight:
                state, iterate = self.state[parameter], _widened(parameter.detach(), parameter)
                state["mass"] = state.get("mass", 0.0) + weight
                mean = state["average"].to(iterate) if "average" in state else iterate.clone()
                state["average"] = mean.lerp_(iterate, weight / state["mass"])

    @contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        """Puts `state[name]` in each parameter that has one, and the fast weights back after."""
        others = [(p, state[name]) for p, state in self.state.items() if name in state]
        fast = [(parameter, parameter.detach().clone()) for parameter, _ in others]
        _assign(others)
        try:
            yield
        finally:
            _assign(fast)


def _widened(value: Tensor, parameter: Tensor) -> Tensor:
    """Returns `value` on the parameter's device, in its dtype or float32, whichever is wider.

    In 16 bits, a running mean soon stops moving: its increments round to nothing.
    """
    return value.to(parameter.device, torch.promote_types(parameter.dtype, torch.float32))


@torch.no_grad()
def _assign(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, value in pairs:
        parameter.copy_(value)
