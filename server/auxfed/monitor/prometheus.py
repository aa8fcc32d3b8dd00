"""A run's metrics, for Prometheus to scrape.

Every metric has a `run` label. The counters include the rounds before a resume, except for the
retries. A score that is undefined is absent. The endpoint listens on `monitor.host`, and has no
authentication.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from auxfed.monitor.observer import Observer, Watched
from auxfed.state.run_state import Record
from auxfed_common.errors import InputError
from auxfed_common.settings.operation import MonitorSettings
from auxfed_common.settings.training import METRICS

# The latest value of a key of the records.
_GAUGES = {
    "local_loss": ("local_loss", "Mean loss over the last round's local steps."),
    "train_loss": ("train_loss", "Loss of the global model on a fixed sample of f's examples."),
    "test_loss": ("test_loss", "Loss of the global model on the test set."),
    "test_accuracy": ("test_accuracy", "Accuracy of the global model on the test set, 0 to 1."),
    "round_duration_seconds": ("seconds", "Wall time of the last round, without evaluation."),
    "clients": ("updates", "Clients whose updates the last round used."),
    "momentum_norm": ("momentum_norm", "Norm of the f-h momentum, root mean square over clients."),
    "client_drift": (
        "drift",
        "Distance from x to the local weights, root mean square over clients.",
    ),
    "epsilon": ("epsilon", "Privacy spent so far, at privacy.delta."),
    "weights_noise": (
        "weights_noise",
        "Deviation of the noise on the sum of all updates, in clips.",
    ),
    "clipped_fraction": ("clipped_fraction", "Share of the last round's rows that were clipped."),
    "attack_success": ("attack_success", "Share of triggered test examples that fool the model."),
    "staleness": ("staleness", "Mean age in rounds of the last round's updates."),
    "most_staleness": ("most_staleness", "Age in rounds of the last round's oldest update."),
    "online_clients": ("online", "Clients that the trace has online."),
    "participants": ("participants", "Clients that have contributed an update so far."),
    "consensus": ("consensus", "Mean squared distance from a node's model to the nodes' mean."),
    "links": ("links", "Links of the graph that the last round used, in each direction."),
    "local_lr": ("lr", "The step size that local.lr: auto chose for the last round."),
}
# Sums of keys of the records: the help, the label, and the key for each of its values.
_COUNTERS: dict[str, tuple[str, str | None, dict[str, str]]] = {
    "rounds": ("Finished rounds.", None, {"": "rounds"}),
    "client_updates": ("Updates that clients have contributed.", None, {"": "updates"}),
    "unused_updates": ("Updates that were asked for, and not used.", None, {"": "unused"}),
    "failed_replies": ("Errors that a Flower app's clients replied with.", None, {"": "failures"}),
    "skipped_rounds": ("Rounds lost to a rule or a threshold.", None, {"": "skipped"}),
    "secure_clipped_values": (
        "Values beyond secure aggregation's range.",
        None,
        {"": "secure_clipped"},
    ),
    "tokens": ("Tokens that gradients have been taken on.", None, {"": "tokens"}),
    "simulated_seconds": ("Time on the virtual clock.", None, {"": "simulated_seconds"}),
    "transferred_bytes": (
        "Bytes that a deployment would have sent.",
        "direction",
        {name: f"bytes_{name}" for name in ("up", "down", "peer", "backhaul")},
    ),
    "gradient_calls": (
        "Minibatch gradients that a deployment would have taken.",
        "loss",
        {"target": "f_calls", "helper": "h_calls"},
    ),
    "phase_duration_seconds": (
        "Wall time spent in each phase of the rounds.",
        "phase",
        {name: f"{name}_seconds" for name in ("probe", "steps", "coordinator", "evaluation")},
    ),
}
_SCORES = {
    f"{prefix}_{name}": (f"{prefix}_{name}", f"The last evaluation's {name}, on {examples}.")
    for prefix, examples in {
        "test": "the test set",
        "validation": "the validation set",
        "personal": "each client's own test examples",
        "personal_validation": "each client's own validation examples",
    }.items()
    for name in ("loss", "accuracy", *METRICS)
}
_SPLITS = ("test_", "validation_", "personal_", "server/", "evaluate/", "train/")
_NAMED = {
    *(key for key, _ in (_SCORES | _GAUGES).values()),
    *(key for *_, keys in _COUNTERS.values() for key in keys.values()),
    "bytes_saved",
    "round",
}
"""The keys that have a metric of their own. The others share one, with their names as a label."""


class PrometheusObserver(Observer[Watched], Collector):
    """Serves the metrics, from a registry of its own, so that a run leaves none registered."""

    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings
        self._view: tuple[Record, dict[str, float]] = {}, defaultdict(float)
        """The latest values and the sums. It is replaced whole, as scrapes read it."""
        self._run: Watched | None = None
        self._advanced = time.monotonic()
        self._participants: set[int] = set()

    @contextmanager
    def watching(self, run: Watched) -> Iterator[None]:
        settings, registry = self._settings, CollectorRegistry()
        registry.register(self)
        assert settings.metrics_port is not None
        try:
            server, thread = start_http_server(settings.metrics_port, settings.host, registry)
        except OSError as error:
            raise InputError(
                f"monitor.metrics_port: can't listen on {settings.host}:{settings.metrics_port}: "
                f"{error.strerror}"
            ) from None
        try:
            yield
            if run.status != "stopped":
                with suppress(KeyboardInterrupt):  # the run is complete, whatever ends the wait
                    time.sleep(settings.linger_seconds)
        finally:
            server.shutdown()
            server.server_close()
            thread.join()

    def started(self, run: Watched) -> None:
        for record in run.journal.records():
            self.round_done(run, record)
        self._run = run

    def round_done(self, run: Watched, record: Record) -> None:
        values = {name: value for name, value in record.items() if isinstance(value, int | float)}
        on_workers = values.get("probe_seconds", 0) + values.get("steps_seconds", 0)
        self._participants.update(record["clients"])
        values |= {"rounds": 1, "updates": len(record["clients"])}
        values["participants"] = len(self._participants)
        values["coordinator_seconds"] = values["seconds"] - on_workers
        scores = (name for name in record if name.startswith(_SPLITS))
        undefined = dict.fromkeys(scores)  # so that a null hides the value before it
        latest, sums = self._view[0] | undefined | values, self._view[1].copy()
        for name, value in values.items():
            sums[name] += value
        self._view, self._advanced = (latest, sums), time.monotonic()

    def evaluated_late(self, run: Watched, scores: Record) -> None:
        self._view = self._view[0] | scores, self._view[1]

    def collect(self) -> Iterator[Metric]:
        if (run := self._run) is None:  # a resumed run's counters must not dip to zero
            return
        (latest, sums), saved_at = self._view, run.journal.saved_at
        named = (_SCORES | _GAUGES).items()
        gauges = {name: (latest.get(key), text) for name, (key, text) in named} | {
            "planned_rounds": (run.planned_rounds, "Rounds that the run is to have."),
            "running": (run.status == "running", "1 until the run has ended."),
            "diverged": (run.status == "diverged", "1 if the run ended by diverging."),
            # Not a counter, since a compressor may lengthen a message.
            "saved_bytes": (sums.get("bytes_saved"), "Bytes that compression has saved so far."),
            "workers": (run.backend.workers, "Workers that are up."),
            "round_age_seconds": (time.monotonic() - self._advanced, "Time since a round ended."),
            "checkpoint_age_seconds": (
                saved_at and time.time() - saved_at,
                "Time since the last checkpoint.",
            ),
        }
        for name, (value, text) in gauges.items():
            if value is not None:
                gauge = GaugeMetricFamily(f"auxfed_{name}", text, labels=["run"])
                gauge.add_metric([run.name], float(value))
                yield gauge
        others = GaugeMetricFamily(
            "auxfed_record", "The latest value of any other record.", labels=["run", "name"]
        )
        scores = GaugeMetricFamily(
            "auxfed_score", "Each score of the last evaluation.", labels=["run", "name"]
        )
        for name, value in ((name, value) for name, value in latest.items() if value is not None):
            if name not in _NAMED:
                others.add_metric([run.name, name], float(value))
            if name.startswith(_SPLITS):
                scores.add_metric([run.name, name], float(value))
        yield from (others, scores)
        sums = sums | {"retries": run.backend.retries}
        retries = "Chunks run again since this process started.", None, {"": "retries"}
        for name, (text, label, keys) in (_COUNTERS | {"retries": retries}).items():
            labels = ["run", label] if label else ["run"]
            counter = CounterMetricFamily(f"auxfed_{name}", text, labels=labels)
            for value, key in keys.items():
                counter.add_metric([run.name, value], sums.get(key, 0))
            yield counter
