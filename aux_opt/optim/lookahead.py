"""Lookahead (Zhang et al., 2019, "k steps forward, 1 step back")."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from aux_opt.optim.base import TwoLoops
from aux_opt.outer import lookahead


class Lookahead(TwoLoops):
    """After every k steps of `base`, slow ← slow + α·(fast − slow), and the fast weights restart.

    It shares its parameter groups with `base`, whose own state carries on through the restarts.

    >>> weight = torch.zeros((), requires_grad=True)
    >>> optimizer = Lookahead(torch.optim.SGD([weight], lr=1), k=2, alpha=0.5)
    >>> for _ in range(3):
    ...     weight.grad = torch.tensor(-1.0)
    ...     optimizer.step()
    >>> with optimizer.slow_weights():
    ...     weight.item()
    1.0
    """

    def __init__(
        self, base: Optimizer, k: int = 5, alpha: float = 0.5, *, average: bool = False
    ) -> None:
        if isinstance(base, TwoLoops):
            raise ValueError("base has slow weights of its own. Set its alpha instead")
        own = self._checked(k, alpha, average)
        for group in base.param_groups:
            group.update(own)
        super().__init__(base.param_groups, base.defaults | own)
        self._share(base)
        base.register_load_state_dict_post_hook(self._share)  # loading makes new groups

    def _share(self, base: Optimizer) -> None:
        self.base, self.param_groups = base, base.param_groups

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step of `base`, and the synchronisation if it is the k-th."""
        for group in self.param_groups:  # one may have been added through `base`
            group.update(self.defaults | group)
        members = self._members()
        for parameter, _ in members:
            if "slow" not in (state := self.state[parameter]):
                state.update(slow=parameter.detach().clone(), steps=0)
        self._add_to_average()
        loss = self.base.step() if closure is None else self.base.step(closure)
        with torch.no_grad():
            for parameter, group in members:
                state = self.state[parameter]
                state["steps"] += 1
                if state["steps"] % group["k"] == 0:
                    slow = state["slow"]
                    state["slow"] = lookahead(slow, parameter - slow, group["outer_alpha"])
                    parameter.copy_(state["slow"])
        return loss

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"base": self.base.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "base" not in state_dict:
            raise ValueError("This isn't a Lookahead's state. Load it into the base optimizer")
        super().load_state_dict(state_dict)
        self.base.load_state_dict(state_dict["base"])
        self._share(self.base)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"base": self.base}
