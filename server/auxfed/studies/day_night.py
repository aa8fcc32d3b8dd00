"""A trace in which clients are online mostly by night, as phones are while they charge.

The clients have the speeds that the experiment's `system` gives, or else about 2 examples a second.
Each is online for one interval around 3:00 in its own time zone, and three in ten also for an hour
by day.
"""

from pathlib import Path

import numpy as np

from auxfed.config.experiment import Experiment
from auxfed.network.system import System
from auxfed.network.trace import SPEEDS
from auxfed.network.trace_files import HOURS
from auxfed.reports.table import Table
from auxfed.storage import files
from auxfed.studies.partition_view import partitioned
from auxfed_client.data.limits import check_size
from auxfed_client.randomness import Purpose, generator
from auxfed_common.errors import InputError

_MIDDLE, _SPREAD = 3.0, 1.5
"""The middle of a client's night, in its own time, and the deviation of that and of its length."""
_BY_DAY = 0.3
"""The share of clients that are also online for an hour between 9:00 and 19:00."""
_SPEED = 2.0
"""The median examples a second, if none is set. The usual round then takes some minutes."""
_CLIENT_BYTES = 500
"""About what a client's rows take as Python's lists, and then as text."""


def write_trace(experiment: Experiment, out: Path, hours: float, time_zones: float) -> int:
    """Writes a row for each interval online, with `system`'s speeds. Counts the clients."""
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out")
    if out.suffix.lower() != ".csv" or not out.parent.is_dir():
        raise InputError(f"--out: {out} must end in .csv, and be in a folder that exists")
    data, partition = partitioned(experiment)
    count, rng = len(partition), generator(experiment.seed, Purpose.HOURS)
    check_size(_CLIENT_BYTES * count, f"A trace of {count:,} clients", "Use fewer clients")
    zones = rng.uniform(0, time_zones, count)
    middles, lengths = (rng.normal(mean, _SPREAD, count) for mean in (_MIDDLE, hours))
    lengths, noons = lengths.clip(0.25, 23.75), rng.uniform(9, 18, count)
    by_day = np.flatnonzero(rng.random(count) < _BY_DAY)
    owners = np.concatenate([np.arange(count), by_day])
    starts = np.concatenate([middles - lengths / 2, noons[by_day]]) + zones[owners]
    ends = starts + np.concatenate([lengths, np.ones(len(by_day))])
    system = experiment.system
    if not any(getattr(system, name) for name in SPEEDS):
        system = system.model_copy(update={"examples_per_second": _SPEED})
    given = [place for place, name in enumerate(SPEEDS) if getattr(system, name)]
    speeds = System(system, experiment.seed).speeds(np.arange(count))[owners][:, given]
    numbers = np.column_stack([speeds, (starts % 24).round(2), (ends % 24).round(2)])
    names = data.names or range(count)
    rows = [[names[owners[row]], *numbers[row].tolist()] for row in owners.argsort(kind="stable")]
    header = ["client", *(SPEEDS[place] for place in given), *HOURS]
    files.write_bytes(out, Table(header, rows).csv().encode())
    return count
