"""Real programs for tests to start."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

from support import alive, require, wait_for


class Processes:
    """Starts programs, and on leaving ends them and all that they started."""

    def __init__(self, logs):
        self._mark, self._logs, self._started = secrets.token_hex(8), logs, []
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SPT_NOENV": "1",  # or Ray's process titles would overwrite the mark
        }

    def start(self, arguments, env=(), **options):
        marks = {"AUXFED_TEST": f"{self._mark}:{len(self._started)}:"}
        with self.log(len(self._started)).open("w") as log:
            process = subprocess.Popen(
                [str(argument) for argument in arguments],
                env=os.environ | self._environment | dict(env) | marks,
                **{"stdout": log, "stderr": log, "start_new_session": True, **options},
            )
        self._started.append(process)
        return process

    def output(self, arguments, env=(), **options):
        """Runs a short command, and returns what it said."""
        mark = {"AUXFED_TEST": self._mark}
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = os.environ | self._environment | dict(env) | mark
        return subprocess.run(arguments, env=environment, **options).stdout.strip()

    def log(self, which):
        number = which if isinstance(which, int) else self._started.index(which)
        return self._logs / f"process-{number}.log"

    def await_output(self, process, text):
        def said():
            ended = process.poll() is not None
            found = text in self.log(process).read_text()
            assert found or not ended, f"it ended without saying {text!r}"
            return found

        wait_for(said)

    def family(self, process=None):
        """What is left of one program, or of all. Orphans are known by their environment."""
        mark = self._mark + (f":{self._started.index(process)}:" if process else "")
        everything = psutil.process_iter(["environ", "cmdline"])
        return alive(
            p for p in everything if mark in (p.info["environ"] or {}).get("AUXFED_TEST", "")
        )

    def kill(self, process=None):
        while family := self.family(process):
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            time.sleep(0.1)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        for process in self._started:
            process.wait()
            if said := self.log(process).read_text():
                print(*process.args, said[-3000:])


def local_cluster(home):
    """An environment for `ray start`, whose worker nodes can't be kept to one interface."""
    require(
        [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"],
        "a network with only loopback, as .ci/run makes",
    )
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds where it is
    return {
        "HOME": str(home),
        "PYTHONUNBUFFERED": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",  # Ray's own, which nothing here reads
    }
