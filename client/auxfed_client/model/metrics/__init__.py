"""Metrics that are exact over a whole split, however it is cut into batches and tasks.

Each metric is recorded for each held-out split, as in `test_auroc`, `validation_auroc` and
`personal_auroc`. It is `null` where it is undefined, and one that doesn't fit the model is refused
before the run. The loss is always recorded. So is accuracy, wherever the model classifies and the
score would be right. List it in `evaluation.metrics` for sequences under `loss: model`, and for one
output for each target under a loss of your own that calls no binary cross-entropy.

**Classes.** Class 1 is the second in sorted order, and a mean over classes leaves out those that
are undefined. Each position of a sequence or an image, and each node of a graph, counts once unless
the loss ignores its label.

- Outputs of [B, K, …] with class numbers of [B, …] or [B, 1, …], as integers or floats, are scored
  as one of K classes at each position.
- So are such outputs with one-hot targets or probabilities of the same shape, if the model or the
  loss puts them through a softmax.
- Any other outputs, with as many targets of 0 and 1, have a separate label in each column of [B,
  L], or in each channel of an image or a volume. Three axes have one label.

`auroc`, `average_precision` and `r2` keep a number for each target and class until the split is
done. No metric but the loss and the accuracy goes with a `client` target that has no test examples
of its own.
"""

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
