"""Lookahead (Zhang et al., 2019, "k steps forward, 1 step back")."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.optim import Optimizer

from aux_opt.optim.base import Group, TwoLoops
from aux_opt.optim.saved import upgraded
from aux_opt.transforms import lookahead

_SPARE_KEYS = {"k": "outer_k", "outer_alpha": "lookahead_alpha", "average": "outer_average"}
"""Where a group holds each of Lookahead's settings if the base uses the setting's name."""


class Lookahead(TwoLoops):
    """After every k steps of `base`, slow ← slow + α·(fast − slow), and then fast ← slow.

    All parameters share one cycle, which those added or unfrozen later join where it stands.

    It shares its `param_groups` with `base`. Its settings are there for you to change, as "k",
    "outer_alpha" and "average". If `base` uses one of those names, as Prodigy does "k", that
    setting is under "outer_k", "lookahead_alpha" or "outer_average" instead.

    If `base` first uses such a name inside `step`, the setting moves then. A clash on one of the
    spare names is a ValueError. The base's `step` and its hooks never see Lookahead's keys, but a
    closure does. Give a scheduler the `Lookahead`, and not the base.

    Args:
        base: The optimizer of the fast weights. Its state carries on through the restarts.
        k: The steps of `base` between two synchronisations.
        alpha: α, the share of the way that the slow weights move. At 1 this is `base` alone.
        average: Whether to keep the mean of the fast iterates, for `averaged_weights`.

    >>> weight = torch.zeros((), requires_grad=True)
    >>> optimizer = Lookahead(torch.optim.SGD([weight], lr=1), k=2, alpha=0.5)
    >>> for _ in range(3):
    ...     weight.grad = torch.tensor(-1.0)
    ...     optimizer.step()
    >>> with optimizer.slow_weights():
    ...     weight.item()
    1.0
    """

    base: Optimizer
    _keys: dict[str, str]
    """The key that the groups, and `defaults`, hold each setting under."""

    def __init__(
        self, base: Optimizer, k: int = 5, alpha: float = 0.5, *, average: bool = False
    ) -> None:
        if isinstance(base, TwoLoops):
            raise ValueError("base has slow weights of its own. Set its alpha instead")
        own = self._checked(k, alpha, average)
        self._keys = _choose_keys(_names_in_use(base), base.defaults)
        keyed = {self._keys[name]: value for name, value in own.items()}
        for group in base.param_groups:
            group.update(keyed)
        super().__init__(base.param_groups, base.defaults | keyed)
        self.base, self.param_groups = base, base.param_groups
        base.register_load_state_dict_post_hook(self._share)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps `base`, synchronises after every k-th step, and returns what `base` does."""
        members = self._members()
        steps = max((state.get("steps", 0) for state in self.state.values()), default=0)
        for parameter, _ in members:
            if "slow" not in (state := self.state[parameter]):
                state.update(slow=parameter.detach().clone(), steps=steps)
        self._add_to_average()
        loss = self._step_base(closure)
        for state in self.state.values():
            if "steps" in state:  # a frozen parameter counts too, to stay in the cycle
                state["steps"] += 1
        with torch.no_grad():
            for fast, group in members:
                state = self.state[fast]
                if state["steps"] % self._setting(group, "k") == 0:
                    slow, alpha = state["slow"], self._setting(group, "outer_alpha")
                    state["slow"] = lookahead(slow, fast - slow, alpha)
                    fast.copy_(state["slow"])
        return loss

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group through `base`, which may have its own way of setting one up."""
        if not hasattr(self, "base"):  # Optimizer.__init__ is adding the base's groups
            super().add_param_group(param_group)
            return
        for key, value in self.defaults.items():
            if key in self.base.defaults and value is not self.base.defaults[key]:
                param_group.setdefault(key, value)  # a default that was changed on this optimizer
        self.base.add_param_group(param_group)
        self._complete_groups()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, with the base's under "base"."""
        self._complete_groups()
        return super().state_dict() | {"base": self.base.state_dict(), "keys": dict(self._keys)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` returned, into this optimizer and into `base`."""
        if "base" not in state_dict:
            raise ValueError("This isn't a Lookahead's state. Load it into the base optimizer")
        keys = upgraded(state_dict, self._keys)["keys"]
        super().load_state_dict(state_dict)
        self.base.load_state_dict(state_dict["base"])
        self._share(self.base)
        self._leave_to_base(_moved(keys) | _moved(self._keys))
        self._complete_groups()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"base": self.base, "_keys": self._keys}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "base" in state:  # unpickled, rather than loaded: the base has lost its hooks
            self._leave_to_base(_moved(self._keys))
            self.base.register_load_state_dict_post_hook(self._share)

    def _setting(self, group: Group, name: str) -> Any:
        """Returns a group's setting, or the default if the group came through `base` without it."""
        key = self._keys[name]
        return group.get(key, self.defaults[key])

    def _complete_groups(self) -> None:
        """Gives the default settings to the groups that came through `base`."""
        for group in self.param_groups:
            group.update({key: self._setting(group, name) for name, key in self._keys.items()})

    def _share(self, base: Optimizer) -> None:
        """Takes up the base's groups again, since loading a state makes new ones."""
        self.param_groups = base.param_groups
        self._leave_to_base(_names_in_use(base))

    def _leave_to_base(self, names: Collection[str]) -> None:
        """Chooses keys that avoid `names`, and moves the default settings to them."""
        keys = _choose_keys(names, self.base.defaults)
        if keys != self._keys:
            own = {keys[name]: self.defaults.pop(key) for name, key in self._keys.items()}
            self.defaults, self._keys = self.base.defaults | self.defaults | own, keys

    def _step_base(self, closure: Callable[[], Any] | None) -> Any:
        """Steps `base` on groups that hold none of our settings, as if it were alone.

        It can then neither read nor overwrite one, even by a name that it first uses in `step`.
        The closure is the caller's code, so it sees them.
        """
        hidden = self._hide_settings()

        def with_settings(*args: Any, **kwargs: Any) -> Any:
            nonlocal hidden
            assert closure is not None
            self._restore_settings(hidden)
            try:
                return closure(*args, **kwargs)
            finally:
                hidden = self._hide_settings()

        try:
            return self.base.step() if closure is None else self.base.step(with_settings)
        finally:
            self._restore_settings(hidden)

    def _hide_settings(self) -> list[dict[str, Any]]:
        """Removes our settings from each group, and returns them by name."""
        self._complete_groups()
        return [{name: g.pop(key) for name, key in self._keys.items()} for g in self.param_groups]

    def _restore_settings(self, hidden: list[dict[str, Any]]) -> None:
        """Puts the settings back, under a spare key if the base has taken a name meanwhile."""
        try:
            self._leave_to_base(_moved(self._keys).union(*self.param_groups))
        finally:
            for group, settings in zip(self.param_groups, hidden, strict=False):  # it may add one
                group.update({self._keys[name]: value for name, value in settings.items()})


def _names_in_use(base: Optimizer) -> set[str]:
    """Returns the names in the base's groups, less the settings that a Lookahead left there.

    Groups that have all three settings were a Lookahead's: the base was wrapped before, or has
    loaded a state that was saved while it was. Then only a spare key shows that a name is taken.
    """
    present: set[str] = set().union(*base.param_groups)
    if all(name in present or spare in present for name, spare in _SPARE_KEYS.items()):
        added = present - base.defaults.keys()
        return {name for name, spare in _SPARE_KEYS.items() if spare in added}
    return present


def _choose_keys(names: Collection[str], defaults: Collection[str]) -> dict[str, str]:
    """Returns a key for each setting that is none of the base's `names` or `defaults`."""
    keys = {}
    for name, spare in _SPARE_KEYS.items():
        keys[name] = spare if name in names or name in defaults else name
        if keys[name] in defaults or (spare in names and spare not in defaults):
            raise ValueError(
                f"The base optimizer or its groups use {spare!r}, which Lookahead reserves for its "
                f"own {name!r} when the base has that name. Rename it, or set {name!r} instead"
            )
    return keys


def _moved(keys: dict[str, str]) -> set[str]:
    """Returns the names of the settings that are under their spare keys."""
    return {name for name, key in keys.items() if key != name}
