"""Optimizers' states that earlier releases saved or pickled, in today's form."""

from typing import Any

_PLAIN_KEYS = {name: name for name in ("k", "outer_alpha", "average")}


def upgraded(saved: dict[str, Any], keys: dict[str, str] = _PLAIN_KEYS) -> dict[str, Any]:
    """Returns a `state_dict`, or a pickle's state, as this release would have written it.

    Release 0.1 nested AuxMOM's and AuxMVR's momenta. It didn't save where Lookahead's settings
    are, so they are taken to be under `keys`.
    """
    states = saved["state"].copy()
    for parameter, state in saved["state"].items():
        states[parameter] = flat = dict(state)
        common, rows = flat.pop("coordinator", {}), flat.pop("helpers", {})
        nested = {"m": common.get("m"), "x_prev": common.get("x"), "m_i": rows.get("m")}
        flat.update({name: value for name, value in nested.items() if value is not None})
    name = "_keys" if "defaults" in saved else "keys"  # only a pickle has the defaults
    return ({name: dict(keys)} if "base" in saved else {}) | saved | {"state": states}
