import contextlib
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file
from torch import nn

from auxfed import InputError, resume
from auxfed.control import remote
from auxfed.control.v1 import control_pb2 as messages
from auxfed.control.v1 import control_pb2_grpc as stubs
from support import clients, free_port, run, same_bits, tool, weights

DATA = clients([5, 6])


@contextmanager
def live(*settings, pause_at=3, **objects):
    """A run in another thread, held after a round until the event is set."""
    address, reached, go_on = f"127.0.0.1:{free_port()}", threading.Event(), threading.Event()

    def hold(record):
        if record["round"] == pause_at:
            reached.set()
            go_on.wait()

    port = f"monitor.control_port={address.partition(':')[2]}"
    with ThreadPoolExecutor() as threads:
        future = threads.submit(
            run, port, *settings, callbacks=[hold], **{"train": DATA, **objects}
        )
        future.add_done_callback(lambda _: reached.set())
        reached.wait()
        try:
            yield address, go_on, future
        finally:
            go_on.set()
        future.result()


def channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@pytest.mark.parametrize("kept", [True, False])
def test_status_health_and_watching_from_any_round(kept, tmp_path):
    with live("rounds=6", out=tmp_path / "a" if kept else None) as (address, go_on, future):
        stub, health = (
            s(channel(address)) for s in (stubs.CoordinatorStub, health_pb2_grpc.HealthStub)
        )
        answer = health.Check(health_pb2.HealthCheckRequest())
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
        status = stub.Status(messages.StatusRequest())
        assert (status.status, status.round, status.planned_rounds) == ("running", 3, 6)
        stream = stub.WatchRounds(messages.WatchRoundsRequest(from_round=2))
        first = next(stream)
        go_on.set()
        *rounds, last = first, *stream
    assert last.ended.status == "finished"
    seen = [(e.round.round, e.round.metrics["train_loss"]) for e in rounds]
    assert seen == [(r["round"], r["train_loss"]) for r in future.result().history[1:]]


def test_watch_prints_until_the_end(cli, monkeypatch):
    with live("rounds=5") as (address, go_on, _):
        monkeypatch.setattr("auxfed.control.remote.summarise", lambda _: go_on.set() or "")
        status, output = cli("watch", address, "--from", 1)
    assert status == 0 and "round 1/5" in output and "finished, after round 5" in output


@pytest.mark.slow
def test_a_50_mb_model_arrives_and_a_stalled_caller_holds_nothing_up(cli):
    objects = {"model": lambda: nn.Linear(2500, 2500), "train": clients([2], (2500,))}
    with live("rounds=2 algorithm.name=fedavg local.steps=1", pause_at=2, **objects) as held:
        address, go_on, future = held
        assert cli("pull", address, "w.safetensors")[0] == 0
        stub = stubs.CoordinatorStub(channel(address))
        stalled = stub.GetWeights(messages.GetWeightsRequest())
        assert next(stalled).total_bytes > 50e6
        vanished = stub.WatchRounds(messages.WatchRoundsRequest())
        next(vanished), vanished.cancel()
        go_on.set()
        assert same_bits(load_file("w.safetensors"), future.result(timeout=60).model)


def test_stop_answers_after_the_checkpoint(cli, tmp_path):
    with live("rounds=100000", out=tmp_path / "a") as (address, go_on, future):
        go_on.set()
        status, output = cli("stop", address)
        done = len(future.result().history)
    assert status == 0 and f"stopped, after round {done} " in output
    resumed = resume(tmp_path / "a", [f"rounds={done + 1}"], train=DATA, progress=False)
    assert same_bits(resumed.model, run(f"rounds={done + 1}", train=DATA).model)
    assert cli("stop", address)[0] == 1


def test_other_addresses_need_a_token(monkeypatch):
    monkeypatch.delenv("AUXFED_TOKEN", raising=False)
    with pytest.raises(InputError, match="AUXFED_TOKEN"):
        run(f"monitor.host=0.0.0.0 monitor.control_port={free_port()}", train=DATA)


def test_a_token_and_tls(cli, monkeypatch, tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([tool("openssl"), *request.split(), "-keyout", "k", "-out", "c"], check=True)
    monkeypatch.setenv("AUXFED_TOKEN", "right")
    with live("monitor.tls_key=k monitor.tls_certificate=c", out=tmp_path / "a") as (address, *_):
        assert cli("pull", address, "w", "--ca", "c")[0] == 0
        assert cli("pull", address, "plain")[0] == 1
        for token in ("wrong", ""):
            monkeypatch.setenv("AUXFED_TOKEN", token)
            for words in (["stop", address], ["watch", address], ["pull", address, "stolen"]):
                assert cli(*words, "--ca", "c")[0] == 2
    assert same_bits(load_file("w"), weights(tmp_path / "a"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "k", "w"]
    assert "right" not in (tmp_path / "a/experiment.yaml").read_text()


@pytest.mark.parametrize("key", ["control_port", "metrics_port"])
def test_a_port_in_use_is_refused(key):
    with live() as (address, *_), pytest.raises(InputError, match=f"monitor.{key}"):
        run(f"monitor.{key}={address.partition(':')[2]}", train=DATA)


@pytest.mark.slow
def test_64_watchers_each_get_every_round_and_a_65th_is_told_why_not(cli):
    with live("rounds=40 local.steps=1") as (address, go_on, _):
        stub = stubs.CoordinatorStub(channel(address))
        streams = [stub.WatchRounds(messages.WatchRoundsRequest(from_round=1)) for _ in range(64)]
        firsts = [next(stream) for stream in streams]
        status, output = cli("watch", address)
        assert status == 1 and "64 streams are open" in output and "No answer" not in output
        go_on.set()
        for first, stream in zip(firsts, streams, strict=True):
            *rounds, last = first, *stream
            assert [event.round.round for event in rounds] == [*range(1, 41)]
            assert last.ended.status == "finished"


@pytest.mark.slow
def test_watch_ends_when_the_host_vanishes_and_not_when_a_round_is_long(cli, monkeypatch):
    monkeypatch.setattr(remote, "PING_MILLISECONDS", 400)
    vanishes = time.monotonic()

    def relay(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if time.monotonic() < vanishes:
                    sink.sendall(data)

    def serve(listener, address):
        host, port = address.split(":")
        with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            threading.Thread(target=relay, args=(far, near), daemon=True).start()
            relay(near, far)

    with live() as (address, _, _), socket.create_server(("127.0.0.1", 0)) as listener:
        vanishes = time.monotonic() + 3
        threading.Thread(target=serve, args=(listener, address), daemon=True).start()
        status, output = cli("watch", f"127.0.0.1:{listener.getsockname()[1]}")
        assert time.monotonic() > vanishes
    assert status == 1 and "running" in output and "No answer" in output
