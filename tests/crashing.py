"""Runs an experiment once for each of its file operations, and dies by SIGKILL at that one.

Usage: crashing.py FOLDER KEY=VALUE... It forks, so that torch is imported only once.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

from auxfed import Experiment, simulate
from auxfed.storage.folder import RunFolder


def die_at(number):
    calls = itertools.count()

    def rig(owner, name, half_done=None):
        real = getattr(owner, name)

        def rigged(*arguments, **options):
            if next(calls) == number:
                if half_done:
                    half_done(real, *arguments)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        setattr(owner, name, rigged)

    def tear_line(real, folder, record):
        with folder.metrics_file.open("a") as file:
            file.write('{"round": ')

    rig(Path, "write_bytes", lambda real, path, content: real(path, content[: len(content) // 2]))
    rig(Path, "replace")
    rig(Path, "unlink")
    rig(RunFolder, "append", tear_line)


if __name__ == "__main__":
    experiment = Experiment().override(sys.argv[2:])
    simulate(experiment, progress=False)
    for number in itertools.count():
        if not (child := os.fork()):
            die_at(number)
            simulate(experiment, Path(sys.argv[1], str(number)), progress=False)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            break
