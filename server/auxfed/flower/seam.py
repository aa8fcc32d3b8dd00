"""All that is changed inside Flower while an app runs. The `Grid` alone can't do these things."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, RecordDict
from flwr.common import Parameters, log
from flwr.server import History, Server, SimpleClientManager
from flwr.server import server as legacy_server
from flwr.server.strategy import fedavg as legacy_fedavg
from flwr.server.workflow import default_workflows
from flwr.serverapp.strategy import Result, fedavg, strategy, strategy_utils

from auxfed.flower import legacy
from auxfed.flower.arrays import read_quickly
from auxfed.flower.replay import Abort, Replay
from auxfed.flower.wire import Packed
from auxfed_common.errors import InputError
from auxfed_common.patching import replaced

_WAITING, _ROUND, _ENDED = (
    "Waiting for nodes",
    "[ROUND",
    ("Strategy execution finished", "[SUMMARY]"),
)
"""How the lines of Flower's log begin, which are its only signs of these events."""


@contextmanager
def adapted(
    clients: int, noticed: Callable[[Any], None], announce: Callable[[bool], None]
) -> Iterator[None]:
    """Is entered before the app is imported, since it may import the functions that are replaced.

    Args:
        clients: How many there are. A strategy that waits for more is refused.
        noticed: Is given each `Result`, `History` and `Server` that is made, for their metrics
            and their weights.
        announce: Is given True as one of Flower's own loops begins a round, and False as it ends.
    """

    def refuse(needed: int) -> None:
        if needed > clients:
            message = f"--clients: the app's strategy waits for {needed} clients, not {clients}"
            raise Abort from InputError(message)

    def wait_for(
        manager: SimpleClientManager, num_clients: int, timeout: int | None = None
    ) -> bool:
        refuse(num_clients if timeout is None else 0)
        return manager.num_available() >= num_clients

    def logged(level: int, message: str, *values: Any) -> None:
        if message.startswith(_WAITING):
            refuse(values[1])
        elif message.startswith((_ROUND, *_ENDED)):
            announce(message.startswith(_ROUND))
        log(level, message, *values)

    with ExitStack() as stack:
        for name in ("fit_clients", "evaluate_clients"):
            stack.enter_context(replaced(legacy_server, name, getattr(legacy, name)))
        for kind in (Result, History, Server):
            stack.enter_context(replaced(kind, "__init__", _noticing(kind.__init__, noticed)))
        stack.enter_context(read_quickly())
        stack.enter_context(replaced(SimpleClientManager, "wait_for", wait_for))
        for module in (strategy, strategy_utils, legacy_server, default_workflows):
            stack.enter_context(replaced(module, "log", logged))
        yield


def _noticing(initialise: Callable[..., None], noticed: Callable[[Any], None]) -> Any:
    def initialised(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(self, *arguments, **keywords)
        noticed(self)

    return initialised


@contextmanager
def storing_means(replay: Replay) -> Iterator[None]:
    """Has the means that both APIs' `FedAvg` take stored, in place of the arrays behind them."""
    of_records = vars(fedavg)["aggregate_arrayrecords"]
    of_results = vars(legacy_fedavg)["aggregate_inplace"]

    def mean_of_records(records: list[RecordDict], weighting_metric_name: str) -> Any:
        named = [
            (index, key, array)
            for index, each in enumerate(records)
            for record in each.values()
            if isinstance(record, ArrayRecord)
            for key, array in record.items()
        ]
        weights = [next(iter(r.metric_records.values()))[weighting_metric_name] for r in records]

        def average() -> Packed:
            return Packed.of(RecordDict({"": of_records(records, weighting_metric_name)}))

        rest = weights, [(index, key, array.stype) for index, key, array in named]
        return replay.mean([array for *_, array in named], rest, average).records()[""]

    def mean_of_results(results: list[tuple[Any, Any]]) -> Any:
        unread = [getattr(result.parameters, "unread", None) for _, result in results]
        if not all(unread):
            return of_results(results)

        def average() -> Packed:
            plain = [
                (proxy, replace(result, parameters=Parameters([a.data for a in arrays or ()], "")))
                for (proxy, result), arrays in zip(results, unread, strict=True)
            ]
            return Packed.of(RecordDict({"": ArrayRecord(of_results(plain))}))

        arrays = [array for each in unread for array in each or ()]
        mean = replay.mean(arrays, [result.num_examples for _, result in results], average)
        return mean.records().array_records[""].to_numpy_ndarrays()

    with (
        replaced(fedavg, "aggregate_arrayrecords", mean_of_records),
        replaced(legacy_fedavg, "aggregate_inplace", mean_of_results),
    ):
        yield
