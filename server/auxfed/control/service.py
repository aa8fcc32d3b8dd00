"""The coordinator's end. Each call reads the records in its own thread, at its own pace."""

import hmac
import ipaddress
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from auxfed.control.token import credential
from auxfed.control.v1 import control_pb2 as messages
from auxfed.control.v1 import control_pb2_grpc as stubs
from auxfed.monitor.observer import Observer, Watched
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.operation import MonitorSettings

_PIECE_BYTES = 2**20
_STREAMS = 64
"""Each takes a thread, and some threads must stay free for Status and Stop."""
_MESSAGES_PER_SECOND = 500
"""For all watchers together, while the run goes on. Each message takes time from the rounds."""
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5
"""After the run, streams are cut once none of them has moved for this long."""
_LONGEST_GRACE_SECONDS = 60


class _Service(stubs.CoordinatorServicer):
    def __init__(self, run: Watched, expected: str | None) -> None:
        self._run, self._expected = run, expected
        self._streams = threading.Semaphore(_STREAMS)
        self.ready, self.ended = threading.Event(), threading.Event()
        self._turn = threading.Lock()
        self.sent = 0
        """How many rounds have gone to watchers."""

    def Status(self, request: object, context: grpc.ServicerContext) -> messages.RunStatus:
        self._admit(context)
        return self._status()

    def Stop(self, request: object, context: grpc.ServicerContext) -> messages.RunStatus:
        self._admit(context)
        self._run.stop_requested.set()
        while context.is_active() and not self.ended.wait(_POLL_SECONDS):
            continue
        return self._status()

    def WatchRounds(
        self, request: messages.WatchRoundsRequest, context: grpc.ServicerContext
    ) -> Iterator[messages.WatchRoundsResponse]:
        with self._stream(context):
            over = False
            for record in self._run.journal.follow():
                if record is None:
                    if over or not context.is_active():
                        break
                    over = self.ended.wait(_POLL_SECONDS)  # then one more look, for the last round
                elif record["round"] >= request.from_round:
                    numbers = {k: v for k, v in record.items() if isinstance(v, int | float)}
                    round = messages.Round(
                        round=int(numbers.pop("round")), clients=record["clients"], metrics=numbers
                    )
                    self._await_turn()
                    yield messages.WatchRoundsResponse(round=round)
            yield messages.WatchRoundsResponse(ended=self._status())

    def GetWeights(
        self, request: object, context: grpc.ServicerContext
    ) -> Iterator[messages.WeightsPiece]:
        with self._stream(context):
            round, content = self._run.latest_weights()
            if not (file := b"".join(content)):
                context.abort(grpc.StatusCode.NOT_FOUND, "it shows no weights so far")
            for start in range(0, len(file), _PIECE_BYTES):
                data = file[start : start + _PIECE_BYTES]
                yield messages.WeightsPiece(round=round, total_bytes=len(file), data=data)

    def _await_turn(self) -> None:
        with self._turn:
            self.sent += 1
            if self._run.status == "running":
                time.sleep(1 / _MESSAGES_PER_SECOND)

    def _status(self) -> messages.RunStatus:
        run = self._run
        return messages.RunStatus(
            name=run.name,
            status=run.status,
            round=run.journal.rounds,
            planned_rounds=run.planned_rounds,
            workers=run.backend.workers,
            retries=run.backend.retries,
        )

    def _admit(self, context: grpc.ServicerContext) -> None:
        given = str(dict(context.invocation_metadata()).get("authorization", ""))
        if self._expected and not hmac.compare_digest(given.encode(), self._expected.encode()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "set AUXFED_TOKEN to the run's token")
        while not self.ready.wait(_POLL_SECONDS):
            if self.ended.is_set() or not context.is_active():
                context.abort(grpc.StatusCode.UNAVAILABLE, "the run didn't start")

    @contextmanager
    def _stream(self, context: grpc.ServicerContext) -> Iterator[None]:
        self._admit(context)
        if not self._streams.acquire(blocking=False):
            context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"{_STREAMS} streams are open, which is its limit",
            )
        try:
            yield
        finally:
            self._streams.release()


class ControlObserver(Observer[Watched]):
    """Serves the gRPC service for as long as the run lasts."""

    def __init__(self, settings: MonitorSettings) -> None:
        host = settings.host
        self._address = f"{f'[{host}]' if ':' in host else host}:{settings.control_port}"
        self._expected, self._tls = credential(), None
        if not self._expected and not _is_loopback(host):
            raise InputError(
                f"monitor.host: other machines could reach {host}, so monitor.control_port needs "
                "a secret in the environment variable AUXFED_TOKEN"
            )
        if settings.tls_key and settings.tls_certificate:
            with reading("monitor.tls_key, monitor.tls_certificate"):
                pair = settings.tls_key.read_bytes(), settings.tls_certificate.read_bytes()
            self._tls = grpc.ssl_server_credentials([pair])

    @contextmanager
    def watching(self, run: Watched) -> Iterator[None]:
        self._service, checks = _Service(run, self._expected), health.HealthServicer()
        # Without the first option two runs could share a port. Pings find vanished watchers.
        options = [("grpc.so_reuseport", 0), ("grpc.keepalive_time_ms", 60_000)]
        options += [("grpc.http2.min_ping_interval_without_data_ms", 100)]  # watchers ping too
        with ThreadPoolExecutor(_STREAMS + 16) as threads:
            server = grpc.server(threads, options=options)
            stubs.add_CoordinatorServicer_to_server(self._service, server)
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            name = messages.DESCRIPTOR.services_by_name["Coordinator"].full_name
            checks.set(name, health_pb2.HealthCheckResponse.SERVING)
            self._listen(server)
            try:
                yield
            finally:
                self._service.ended.set()
                checks.enter_graceful_shutdown()
                self._stop(server)

    def started(self, run: Watched) -> None:
        self._service.ready.set()

    def _stop(self, server: grpc.Server) -> None:
        """Takes no more calls, and waits for the watchers that are still catching up."""
        stopped, sent = server.stop(_LONGEST_GRACE_SECONDS), None
        try:
            while sent != (sent := self._service.sent):
                if stopped.wait(_GRACE_SECONDS):
                    return
        finally:
            server.stop(0).wait()

    def _listen(self, server: grpc.Server) -> None:
        try:
            if self._tls:
                server.add_secure_port(self._address, self._tls)
            else:
                server.add_insecure_port(self._address)
        except RuntimeError:
            cause = "It is in use"
            if self._tls:
                cause += ", or monitor.tls_key and monitor.tls_certificate aren't a PEM pair"
            raise InputError(
                f"monitor.control_port: can't listen on {self._address}. {cause}"
            ) from None
        server.start()


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError) as error:
        raise InputError(f"monitor.host: {host!r} isn't an address: {error}") from None
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in addresses)
