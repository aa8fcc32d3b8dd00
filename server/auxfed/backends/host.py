"""The Ray actor: it holds one host, and runs tasks on it."""

import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from auxfed.backends.allocator import keep_freed_memory, release_freed_memory
from auxfed.backends.parcels import Parcel, pack, unpack
from auxfed_client import usercode
from auxfed_client.errors import InputError, UserCodeError, blame
from auxfed_client.worker import numerics


@dataclass(frozen=True)
class Environment:
    """What an actor sets up before it opens anything that may refer to the user's code."""

    device: str
    threads: int
    deterministic: bool
    code: Path
    files: dict[str, bytes]
    search_path: list[str]


class Actor:
    """Calls return whether they failed, and the error or the outcome.

    They never raise, so any exception from Ray means that the actor was lost.
    """

    def start(self, environment: Environment, make_host: Parcel) -> tuple[bool, Parcel]:
        keep_freed_memory()
        self._stack = ExitStack()
        try:
            with blame("while a worker was starting"):
                self._enter(environment)
                self._host = unpack(make_host)(environment.device)
        except (InputError, UserCodeError) as error:
            return True, pack(error)
        release_freed_memory()
        return False, pack(None)

    def run(self, shared: Parcel, item: Parcel) -> tuple[bool, Parcel]:
        try:
            with blame("on a worker"):
                task, common = unpack(shared)
                return False, pack(task(self._host, common, unpack(item)))
        except (InputError, UserCodeError) as error:
            return True, pack(error)

    def _enter(self, environment: Environment) -> None:
        device, folder = environment.device, environment.code
        self._stack.enter_context(numerics(device, environment.threads, environment.deterministic))
        files = environment.files.items()
        if not all((folder / n).is_file() and (folder / n).read_bytes() == c for n, c in files):
            # This is another machine, or the code has been edited since the run began.
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="auxfed-")))
            usercode.restore(environment.files, folder)
        sys.path += [entry for entry in environment.search_path if entry not in sys.path]
        self._stack.enter_context(usercode.importable(folder))
