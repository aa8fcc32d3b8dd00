"""A round's record in a few words."""

from collections.abc import Mapping
from typing import Any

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
    return "  ".join(
        shown + [form.format(values[k]) for k, form in _FORMATS.items() if k in values]
    )


def _shown(name: str, value: float) -> str:
    return f"{value:.2%}" if name.endswith("_accuracy") else f"{value:.4g}"
