"""A round's record in a few words."""

from collections.abc import Mapping
from typing import Any

_FORMATS = {
    "local_loss": "local loss {:.4g}",
    "test_loss": "test loss {:.4g}",
    "test_accuracy": "test accuracy {:.2%}",
    "grad_norm": "‖∇f‖ {:.3g}",
    "attack_success": "attack success {:.2%}",
    "epsilon": "ε {:.4g}",
    "skipped": "skipped",
}


def summarise(record: Mapping[str, Any]) -> str:
    shown = (form.format(record[k]) for k, form in _FORMATS.items() if record.get(k) is not None)
    return "  ".join(shown)
