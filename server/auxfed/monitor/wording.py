"""A round's record, and a run's addresses, in a few words."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from auxfed_common.settings.operation import MonitorSettings

_FORMATS = {
    "grad_norm": "‖∇f‖ {:.3g}",
    "attack_success": "attack success {:.2%}",
    "epsilon": "ε {:.4g}",
    "consensus": "consensus {:.3g}",
    "staleness": "staleness {:.1f}",
    "lr": "η {:.3g}",
    "undone": "undone",
    "skipped": "skipped",
}
_MOST_OF_APP = 2
"""How many of a Flower app's metrics are shown from each source."""


def endpoints(monitor: MonitorSettings) -> dict[str, str]:
    addresses = {
        "metrics": monitor.metrics_port and f"http://{monitor.host}:{monitor.metrics_port}/metrics",
        "control": monitor.control_port and f"{monitor.host}:{monitor.control_port}",
    }
    return {name: address for name, address in addresses.items() if address}


def whereabouts(out: Path, status: str, rounds: int) -> list[str]:
    """Returns the lines that say where a run's results are, and how to continue it."""
    lines = [f"Results are in {out}"]
    if status == "stopped" or (status == "failed" and rounds):
        lines.append(f"Continue with: auxfed resume {shlex.quote(str(out))}")
    return lines


def summarise(record: Mapping[str, Any]) -> str:
    """Returns the local loss, the test scores and the like. It shows equal scores once."""
    values = {name: value for name, value in record.items() if value is not None}
    tested = (n for n in values if n.startswith(("test_", "personal_")) and "validation_" not in n)
    scores = {
        name: _shown(name, values[name]) for name in ("local_loss", *tested) if name in values
    }
    shown = [
        f"{name.replace('_', ' ')} {text}"
        for name, text in scores.items()
        if not name.startswith("personal_")
        or scores.get(name.replace("personal", "test", 1)) != text
    ]
    server, evaluate, train = (
        [name for name in values if name.startswith(f"{source}/")][:_MOST_OF_APP]
        for source in ("server", "evaluate", "train")
    )
    shown += [f"{name} {values[name]:.4g}" for name in server + evaluate or train]
    return "  ".join(
        shown + [form.format(values[k]) for k, form in _FORMATS.items() if k in values]
    )


def _shown(name: str, value: float) -> str:
    return f"{value:.2%}" if name.endswith("_accuracy") else f"{value:.4g}"
