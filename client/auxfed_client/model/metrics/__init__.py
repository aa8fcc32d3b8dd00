"""Metrics that are exact over a whole split, however it is cut into batches and tasks."""

from collections.abc import Callable, Iterable

from auxfed_client.model.metrics import classes, means
from auxfed_client.model.metrics.base import Metric
from auxfed_client.model.metrics.own import load_own
from auxfed_common.settings.base import is_reference

_BUILT_IN: dict[str, Callable[[], Metric]] = {
    "accuracy": means.Accuracy,
    "auroc": classes.Auroc,
    "average_precision": classes.AveragePrecision,
    "balanced_accuracy": classes.BalancedAccuracy,
    "f1": classes.F1,
    "iou": classes.IoU,
    "mae": means.MeanAbsoluteError,
    "perplexity": means.Perplexity,
    "r2": means.R2,
    "token_accuracy": means.TokenAccuracy,
}


def record_name(name: str) -> str:
    """Returns what follows `test_` in the records, for an entry of `evaluation.metrics`."""
    return name.rpartition(":")[2]


def load_metrics(names: Iterable[str]) -> dict[str, Metric]:
    """Returns the loss and these metrics, by their names in the records."""
    each = {record_name(n): load_own(n) if is_reference(n) else _BUILT_IN[n]() for n in names}
    return {"loss": means.Loss(), **each}
