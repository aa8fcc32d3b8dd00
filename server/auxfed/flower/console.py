"""What a Flower app's run prints around the app's own log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from auxfed.flower.federation import Federation
from auxfed.monitor.observer import Observer
from auxfed.monitor.wording import endpoints, summarise, whereabouts
from auxfed.state.run_state import Record
from auxfed_common.terminal import say


class AppConsole(Observer[Federation]):
    def __init__(self) -> None:
        self._latest: Record = {}

    @contextmanager
    def watching(self, run: Federation) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            if run.status != "running":
                self._conclude(run, time.monotonic() - began)

    def started(self, run: Federation) -> None:
        experiment, rounds = run.experiment, run.journal.rounds
        config = ", ".join(f"{key} = {value!r}" for key, value in experiment.run_config.items())
        lines = {
            "app": f"{experiment.name}, in {experiment.app}",
            "clients": f"{experiment.clients:,}, with seed {experiment.seed}",
            "config": config,
            "execution": f"{run.backend.device} on {run.backend.where}",
            "replay": f"{rounds:,} rounds, from stored replies"
            if run.journal.replay.pending
            else "",
        }
        for heading, text in (lines | endpoints(experiment.monitor)).items():
            if text:
                say(f"{heading:<10} {text}")
        say("")

    def round_done(self, run: Federation, record: Record) -> None:
        self._latest |= record

    def _conclude(self, run: Federation, seconds: float) -> None:
        ending = f"{run.status.capitalize()} after round {run.journal.rounds}, in {seconds:.1f} s."
        say(f"{ending}  {summarise(self._latest)}".rstrip())
        for line in whereabouts(run.out, run.status, run.journal.rounds):
            say(line)
