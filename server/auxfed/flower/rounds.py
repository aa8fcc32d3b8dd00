"""Groups an app's exchanges into rounds, since only Flower's own loops say where one begins."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, Error, MetricRecord, RecordDict

from auxfed.flower.replay import Reply
from auxfed.flower.results import Results, as_number
from auxfed.flower.wire import Task
from auxfed.state.run_state import Record
from auxfed.storage.folder import strict

_SETUP = ("get_parameters", "get_properties")
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")
_LEGACY_STATUSES = ("fitres.status", "evaluateres.status")
_WEIGHTS = ("num-examples", "num_examples")


@dataclass
class _Round:
    began: float = field(default_factory=time.perf_counter)
    waited: float = 0
    """The seconds that its exchanges took."""
    group: str = ""
    is_announced: bool = False
    """Whether one of Flower's own loops began it."""
    kinds: set[str] = field(default_factory=set)
    costs: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(
            ("exchanges", "bytes_down", "bytes_up", "failures"), 0
        )
    )
    metrics: dict[str, dict[int, dict[str, float]]] = field(default_factory=dict)
    """For each type of message, the numbers in each client's last reply."""

    @property
    def has_trained(self) -> bool:
        return any(kind.startswith("train") for kind in self.kinds)

    def ends_before(self, task: Task) -> bool:
        """A new `group_id` begins a round. Without one, a type of message that comes again does."""
        if task.kind in _SETUP:
            return False
        if self.group and task.group:
            return self.group != task.group
        is_late_evaluation = task.kind.startswith("evaluate") and self.has_trained
        return task.kind in self.kinds and not is_late_evaluation


class Rounds:
    """Makes each round's record, and gives it to `finished`, with whether any client trained."""

    def __init__(self, results: Results, finished: Callable[[Record, bool], None]) -> None:
        self._results, self._finished = results, finished
        self._round: _Round | None = None
        self.count, self.failures, self._in_loop = 0, 0, False
        self._answered: dict[bool, bool] = {}
        """Whether any client has answered, in the rounds with training and in those without."""
        self._errors: dict[bool, str | None] = {}
        """The first error in reply to training, and to anything else."""
        self.initial: dict[str, float] = {}
        """The app's evaluation of its first weights."""

    def unanswered(self) -> str | None:
        """Describes the first error, if no client ever trained, or none ever answered at all."""
        training = True in self._answered
        if self._answered.get(training) or training not in self._errors:
            return None
        return (
            f"Every client{' that was asked to train' * training} failed: {self._errors[training]}"
        )

    def announce(self, begins: bool) -> None:
        """Is told that a loop begins a round, or else has ended. Preparations join round 1."""
        self._in_loop = begins
        if begins:
            if self._round and (self._round.is_announced or self._round.has_trained):
                self.end()
            self._round = self._round or _Round()
            self._round.is_announced = True

    def end_if_whole(self) -> None:
        """Ends the last round of a loop that has finished."""
        if self._round and self._round.is_announced and not self._in_loop:
            self.end()

    def begin_exchange(self, tasks: Sequence[Task]) -> None:
        first = tasks[0]
        if self._round and not self._in_loop and self._round.ends_before(first):
            self.end()
        round = self._round = self._round or _Round()
        if first.kind.startswith("train") and not round.has_trained:
            round.metrics = {k: v for k, v in round.metrics.items() if not k.startswith("evaluate")}
        if first.kind not in _SETUP:
            round.group = round.group or first.group
            round.kinds |= {task.kind for task in tasks}
        round.costs["exchanges"] += 1
        self._sent = time.perf_counter()
        round.costs["bytes_down"] += sum(task.content.nbytes for task in tasks)

    def end_exchange(self, answered: Iterable[tuple[Task, Reply]]) -> None:
        assert self._round
        self._round.waited += time.perf_counter() - self._sent
        for task, reply in answered:
            self._add(task, reply)

    def _add(self, task: Task, reply: Reply) -> None:
        assert self._round
        self._round.costs["bytes_up"] += reply.nbytes
        if isinstance(reply.answer, Error) or _refusal(reply.answer):
            self._errors.setdefault(task.kind.startswith("train"), _refusal(reply.answer))
            self._round.costs["failures"] += 1
            self.failures += 1
            self._round.metrics.get(task.kind, {}).pop(task.client, None)
        elif task.kind not in _SETUP:
            by_client = self._round.metrics.setdefault(task.kind, {})
            by_client[task.client] = by_client.get(task.client, {}) | _numbers(reply.answer)

    def end(self) -> None:
        """Ends any round that has begun. The app's own aggregates go before the clients' means."""
        if (round := self._round) is None:
            return
        self._round, self.count = None, self.count + 1
        initial, metrics = self._results.new_metrics()
        self.initial = self.initial or initial
        for kind, by_client in round.metrics.items():
            for name, mean in _means([*by_client.values()]).items():
                metrics.setdefault(f"{kind}/{name}", mean)
        trained = [kind for kind in round.kinds if kind.startswith("train")]
        kinds = ["train"] if "train" in trained else trained or round.kinds
        clients = {client for kind in kinds for client in round.metrics.get(kind, ())}
        self._answered[bool(trained)] = bool(clients) or self._answered.get(bool(trained), False)
        record = {"round": self.count, "clients": sorted(clients), **round.costs}
        record |= {"seconds": time.perf_counter() - round.began, "steps_seconds": round.waited}
        record |= {name: strict(value) for name, value in metrics.items()}
        self._finished(record, bool(trained and clients))


def _refusal(answer: RecordDict | Error) -> str | None:
    """Returns why a client failed. The older API may say so in a reply's status."""
    if isinstance(answer, Error):
        return answer.reason or f"error code {answer.code}"
    statuses = (answer[name] for name in _LEGACY_STATUSES if name in answer)
    return next((repr(status["message"]) for status in statuses if status["code"]), None)


def _numbers(content: RecordDict) -> dict[str, float]:
    return {
        key: number
        for name, record in content.items()
        if isinstance(record, MetricRecord)
        or (isinstance(record, ConfigRecord) and name in _LEGACY_METRICS)
        for key, value in record.items()
        if (number := as_number(value)) is not None
    }


def _means(replies: Sequence[dict[str, float]]) -> dict[str, float]:
    """Weights the replies by their numbers of examples, or equally unless all give one."""
    key = next((key for key in _WEIGHTS if all(key in reply for reply in replies)), None)
    sums, weights = defaultdict[str, float](float), defaultdict[str, float](float)
    for reply in replies:
        weight = reply[key] if key else 1
        for name, value in reply.items():
            if name not in _WEIGHTS and weight:
                sums[name] += weight * value
                weights[name] += weight
    return {name: sums[name] / weights[name] for name in sums if weights[name]}
