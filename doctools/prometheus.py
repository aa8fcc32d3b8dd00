"""Describes Prometheus's metrics, by collecting them from a made-up run that has them all."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from auxfed.monitor import prometheus
from auxfed_common.settings.operation import MonitorSettings


def describe() -> Iterator[str]:
    """Yields a table of the metrics."""
    keys = [key for key, _ in prometheus._GAUGES.values()]
    record: dict[str, Any] = dict.fromkeys([*keys, "bytes_saved", "test_auroc", "own"], 1)
    record["clients"] = []
    run: Any = SimpleNamespace(
        name="run",
        status="running",
        planned_rounds=1,
        backend=SimpleNamespace(workers=1, retries=0),
        journal=SimpleNamespace(saved_at=1.0, records=lambda: [record]),
    )
    observer = prometheus.PrometheusObserver(MonitorSettings())
    observer.started(run)
    rows = ["| metric | meaning | other labels |", "|---|---|---|"]
    for metric in sorted(observer.collect(), key=lambda metric: metric.name):
        name, labels = metric.samples[0].name, metric.samples[0].labels.keys() - {"run"}
        label = "".join(f"`{each}`" for each in labels)
        if labels and metric.type == "counter":
            label += ": " + ", ".join(s.labels[each] for s in metric.samples for each in labels)
        rows.append(f"| `{name}` | {metric.documentation} | {label} |")
    yield "\n".join(rows)
