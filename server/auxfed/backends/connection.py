"""Starting a private Ray on this machine, or joining a cluster."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, utils
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from auxfed.signals import deferred
from auxfed_common.errors import InputError, RunError

_SOCKET_ROOM = 30
"""A Unix socket's path has about 104 bytes, and Ray needs all but these."""


def object_store_bytes() -> float:
    return float(ray.cluster_resources()["object_store_memory"])


@contextmanager
def private_ray(cores: int, gpus: int, ids: Sequence[int] = ()) -> Iterator[None]:
    """Starts a Ray that listens on loopback, contacts no other host, and leaves nothing behind.

    `ids` are torch's numbers for the GPUs, where they aren't the first.
    """
    base = tempfile.gettempdir()
    if os.name == "posix" and len(os.fsencode(base)) + len("/ray12345678") > _SOCKET_ROOM:
        base = "/tmp"
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the switch that binds every port to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one into the home folder
    }
    if [*ids] != [*range(len(ids))]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else range(max(ids) + 1)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(str(names[index]) for index in ids)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory("", "ray", base, True))
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(patch.dict(os.environ, environment))
        AuthenticationTokenLoader.instance().reset_cache()
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage statistics off, Ray starts its API server, which asks
        # the clouds' metadata addresses where it is. Nothing here needs it, or the autoscaler.
        stack.enter_context(patch.object(node.Node, "start_api_server"))
        stack.enter_context(patch.object(node.Node, "start_monitor"))
        options = {"num_cpus": cores, "num_gpus": gpus, "include_dashboard": False}
        stack.enter_context(_session(address="local", _temp_dir=folder, **options))
        yield


def check_direct(address: str | None) -> None:
    """Refuses Ray Client, through which the coordinator couldn't reach the object store."""
    named = address if address not in (None, "auto") else address and os.environ.get("RAY_ADDRESS")
    if "://" in (named or "") or ray.util.client.ray.is_connected():
        raise InputError(
            "execution.address: the coordinator must run on one of the cluster's nodes, and "
            f"{named or 'Ray Client'} reaches it from outside. Send the command with `ray job "
            "submit`, and set execution.address=auto"
        )


@contextmanager
def joined(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(_session(address=address))
        except Exception as error:
            raise RunError(f"execution.address: can't join {address}: {error}") from error
        yield


@contextmanager
def _session(**options: Any) -> Iterator[None]:
    try:
        # Under `uv run`, Ray would upload the working folder and restart its workers through uv.
        with (
            patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            patch.object(utils, "set_sigterm_handler"),
            _sigterm_kept(),
        ):
            ray.init(logging_level=logging.ERROR, **options)
        yield
    finally:
        with deferred(), _sigterm_kept():
            ray.shutdown()


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """Puts SIGTERM's handler back. Ray's core takes it, and a run must be able to save on it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
