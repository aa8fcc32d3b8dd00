"""Starting a private Ray on this machine, or joining a cluster."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import ray
from ray._private import node, parameter, ray_constants, utils
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from auxfed.signals import deferred, handled
from auxfed_common import machine
from auxfed_common.errors import InputError, RunError
from auxfed_common.imports import import_for_good
from auxfed_common.patching import environment, replaced

_SOCKET_ROOM = 30
"""A Unix socket's path has about 104 bytes, and Ray needs all but these."""


def object_store_bytes() -> float:
    return float(ray.cluster_resources()["object_store_memory"])


_early: list[ExitStack] = []
"""Holds a private Ray with one core, if that was started before a run knew what it needs."""


@contextmanager
def started_early(module: str) -> Iterator[None]:
    """Starts a private Ray while the module is imported. A run takes it over, or else replaces it.

    It has one core, whose worker imports torch meanwhile too.
    """
    import_module("numpy")  # both threads need it
    with handled(), ExitStack() as stack:
        with deferred(), ThreadPoolExecutor(1) as thread:
            imported = thread.submit(import_for_good, module)
            stack.enter_context(_private_ray(1, 0, ()))
            imported.result()
        _early.append(stack)
        stack.callback(_early.clear)
        yield


def is_callers() -> bool:
    """Returns whether a Ray is running that isn't ours to size."""
    return ray.is_initialized() and not _early


@contextmanager
def private_ray(cores: int, gpus: int, ids: Sequence[int] = ()) -> Iterator[None]:
    """Starts a Ray that listens on loopback, contacts no other host, and leaves nothing behind.

    `ids` are torch's numbers for the GPUs, where they aren't the first.
    """
    with ExitStack() as stack:
        if _early:
            stack.enter_context(_early[0])
        if not _early or (cores, gpus) != (1, 0):
            stack.close()
            stack.enter_context(_private_ray(cores, gpus, ids))
        yield


@contextmanager
def _private_ray(cores: int, gpus: int, ids: Sequence[int]) -> Iterator[None]:
    base = tempfile.gettempdir()
    if os.name == "posix" and len(os.fsencode(base)) + len("/ray12345678/r") > _SOCKET_ROOM:
        base = "/tmp"
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the switch that binds every port to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_preload_python_modules": "auxfed.backends.preload",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one into the home folder
    }
    if [*ids] != [*range(len(ids))]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else range(max(ids) + 1)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(str(names[index]) for index in ids)
    with ExitStack() as stack:
        # Ray opens its folder to all users, with its sockets, logs and spilled objects. So it goes
        # inside one that only this user can enter.
        folder = stack.enter_context(tempfile.TemporaryDirectory("", "ray", base, True))
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(environment(variables))
        AuthenticationTokenLoader.instance().reset_cache()
        stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Ray sizes its object store from the whole machine, of which a batch job has only a part.
        store = ray_constants.DEFAULT_OBJECT_STORE_MEMORY_PROPORTION * machine.memory()
        most = min(int(store), ray_constants.DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES)
        stack.enter_context(replaced(ray_constants, "DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", most))
        # Even with the dashboard and usage statistics off, Ray starts its API server, which asks
        # the clouds' metadata addresses where it is. Nothing here needs it, or the autoscaler.
        stack.enter_context(replaced(node.Node, "start_api_server", _do_nothing))
        stack.enter_context(replaced(node.Node, "start_monitor", _do_nothing))
        # Where the dashboard's packages are installed, Ray's agent would import them all.
        stack.enter_context(replaced(utils, "get_dashboard_dependency_error", ImportError))
        # The agent's port is the only one that is fixed, and another Ray here may need it.
        any_port = partial(parameter.RayParams, dashboard_agent_listen_port=0)
        stack.enter_context(replaced(parameter, "RayParams", any_port))
        options = {"num_cpus": cores, "num_gpus": gpus, "include_dashboard": False}
        stack.enter_context(_session(address="local", _temp_dir=str(Path(folder, "r")), **options))
        yield


def without_servers(params: parameter.RayParams, head: bool) -> None:
    """Keeps `ray start --head` from starting its API server and Ray Client's server.

    It is the `RAY_START_HOOK` of slurm/job.sh, since no option does this. The first server asks
    the clouds' metadata addresses where it is, and the second needs a fixed port.
    """
    params.ray_client_server_port = None
    node.Node.start_api_server = _do_nothing  # type: ignore[method-assign]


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
            replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            replaced(utils, "set_sigterm_handler", _do_nothing),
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


def _do_nothing(*arguments: object, **options: object) -> None:
    pass
