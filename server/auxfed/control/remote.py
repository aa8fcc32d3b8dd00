"""The caller's end: what `auxfed watch`, `pull` and `stop` do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from auxfed.control.token import credential
from auxfed.control.v1 import control_pb2 as messages
from auxfed.control.v1 import control_pb2_grpc as stubs
from auxfed.monitor.wording import summarise
from auxfed.storage import files
from auxfed_common.errors import InputError, RunError, reading
from auxfed_common.terminal import say

_STATUS_SECONDS = 60
PING_MILLISECONDS = 30_000


@contextmanager
def _connected(address: str, ca: Path | None) -> Iterator[tuple[Any, list[tuple[str, str]]]]:
    """Gives a stub, and the metadata for its calls."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    # A stream is silent between rounds, so only pings can show that the host has vanished.
    waits = "keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"
    options += [(f"grpc.{name}", PING_MILLISECONDS) for name in waits]
    options += [("grpc.http2.max_pings_without_data", 0)]
    if ca:
        with reading(f"--ca: {ca}"):
            trusted = grpc.ssl_channel_credentials(ca.read_bytes())
        channel = grpc.secure_channel(address, trusted, options)
    else:
        channel = grpc.insecure_channel(address, options)
    token = credential()
    try:
        with channel:
            yield stubs.CoordinatorStub(channel), [("authorization", token)] if token else []
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.NOT_FOUND):
            raise InputError(f"{address} refused the call: {error.details()}") from None
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise RunError(f"The run at {address} is busy: {error.details()}") from None
        raise RunError(
            f"No answer from a run at {address}. Check its monitor.control_port, and pass --ca if "
            f"it uses TLS. ({error.details()})"
        ) from None


def _describe(status: messages.RunStatus) -> str:
    planned = f" of {status.planned_rounds}" if status.planned_rounds else ""
    return f"{status.name}: {status.status}, after round {status.round}{planned}"


def watch(address: str, ca: Path | None, first: int | None) -> str:
    """Prints the rounds from `first`, or from the latest, and gives the run's last status."""
    with _connected(address, ca) as (stub, metadata):
        status = stub.Status(messages.StatusRequest(), _STATUS_SECONDS, metadata)
        say(f"{_describe(status)}, with {status.workers} workers")
        request = messages.WatchRoundsRequest(from_round=first or status.round)
        for event in stub.WatchRounds(request, metadata=metadata):
            if event.HasField("ended"):
                status = event.ended
            else:
                planned = f"/{status.planned_rounds}" if status.planned_rounds else ""
                say(f"round {event.round.round}{planned}  {summarise(event.round.metrics)}")
        say(_describe(status))
        return str(status.status)


def pull(address: str, ca: Path | None, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path}: expected the name of a file, in a folder that exists")
    with (
        _connected(address, ca) as (stub, metadata),
        files.replacing(path) as partial,
        partial.open("wb") as file,
    ):
        for piece in stub.GetWeights(messages.GetWeightsRequest(), metadata=metadata):
            file.write(piece.data)
    say(f"Wrote the weights of round {piece.round} to {path}")


def stop(address: str, ca: Path | None) -> None:
    with _connected(address, ca) as (stub, metadata):
        say(_describe(stub.Stop(messages.StopRequest(), metadata=metadata)))
