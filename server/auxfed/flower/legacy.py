"""Rounds of the older API, with its `Strategy` and `NumPyClient`, as single exchanges.

Flower sends each message from a thread, and takes the results in an order that varies.
"""

from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MessageType, RecordDict
from flwr.common import Code, FitRes, Parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server.compat.grid_client_proxy import GridClientProxy

_WEIGHTS = "fitres.parameters"

Instructions = Sequence[tuple[Any, Any]]
ResultsAndFailures = tuple[list[Any], list[Any]]


class ReplyParameters(Parameters):
    """A reply's parameters, whose arrays aren't read until its `tensors` are."""

    def __init__(self, record: ArrayRecord) -> None:
        self.tensor_type = next((array.stype for array in record.values()), "")
        self.unread: list[Array] | None = [
            array for key, array in record.items() if key != compat.EMPTY_TENSOR_KEY
        ]

    @property
    def tensors(self) -> list[bytes]:
        if self.unread is not None:
            self.tensors = [array.data for array in self.unread]
        return self._tensors

    @tensors.setter
    def tensors(self, tensors: list[bytes]) -> None:
        self.unread, self._tensors = None, tensors

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameters, (self.tensors, self.tensor_type)

    def __eq__(self, other: object) -> bool:
        return Parameters(self.tensors, self.tensor_type) == other


def fit_clients(
    client_instructions: Instructions, max_workers: int | None, timeout: float | None, group_id: int
) -> ResultsAndFailures:
    """Takes the place of Flower's function of this name."""
    return _ask(client_instructions, "fit", timeout, group_id)


def evaluate_clients(
    client_instructions: Instructions, max_workers: int | None, timeout: float | None, group_id: int
) -> ResultsAndFailures:
    """Takes the place of Flower's function of this name."""
    return _ask(client_instructions, "evaluate", timeout, group_id)


def _fit_result(content: RecordDict) -> FitRes:
    parameters = ReplyParameters(content.array_records[_WEIGHTS])
    content[_WEIGHTS] = ArrayRecord()
    result = compat.recorddict_to_fitres(content, keep_input=True)
    result.parameters = parameters
    return result


_METHODS: dict[str, tuple[str, Callable[[Any, bool], RecordDict], Callable[[RecordDict], Any]]] = {
    "fit": (MessageType.TRAIN, compat.fitins_to_recorddict, _fit_result),
    "evaluate": (
        MessageType.EVALUATE,
        compat.evaluateins_to_recorddict,
        compat.recorddict_to_evaluateres,
    ),
}


def _ask(
    instructions: Instructions, method: str, timeout: float | None, round: int
) -> ResultsAndFailures:
    """A proxy of the app's own making is called in its turn, and the others are sent to at once."""
    kind, write, read = _METHODS[method]
    group, names = str(round) if round else "", {}
    for index, (proxy, instruction) in enumerate(instructions):
        if type(proxy) is GridClientProxy:
            try:
                content = write(instruction, True)
            except TypeError:  # the proxy raises it again, as one client's failure
                continue
            message = Message(content, proxy.node_id, kind, ttl=timeout, group_id=group)
            names[index] = proxy.grid.push_messages([message])
    results, failures = list[Any](), list[Any]()
    for index, (proxy, instruction) in enumerate(instructions):
        try:
            if index in names:
                (reply,) = proxy.grid.pull_messages(names[index])
                if reply.has_error():
                    raise ValueError(f"Message contains an Error (reason: {reply.error.reason}).")
                result = read(reply.content)
            else:
                result = getattr(proxy, method)(instruction, timeout=timeout, group_id=round)
        except Exception as error:
            failures.append(error)
        else:
            (results if result.status.code == Code.OK else failures).append((proxy, result))
    return results, failures
