"""Who holds what, as a table with a picture of each client's labels."""

from pathlib import Path

import numpy as np
from rich.table import Table
from rich.text import Text

from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.preparation import data as preparing
from auxfed.preparation.algorithm import build_algorithm
from auxfed.preparation.data import Objects
from auxfed.preparation.holdings import Holdings
from auxfed_client.data.examples import Data
from auxfed_client.data.partition import Partition
from auxfed_common import usercode
from auxfed_common.terminal import printable

_BARS, _PLAIN_BARS = "·▁▂▃▄▅▆▇█", ".12345678"


def holdings(experiment: Experiment, most: int) -> Holdings:
    return Holdings.of(*partitioned(experiment), most)


def partitioned(experiment: Experiment) -> tuple[Data, Partition]:
    """Returns the data and who holds it, without building the model."""
    with usercode.importable(experiment.code or Path.cwd()):
        data = preparing.read(experiment, Objects())
        algorithm = build_algorithm(with_defaults(experiment))
        experiment = preparing.with_data_defaults(experiment, Objects(), data, algorithm)
        return preparing.partitioned(experiment, Objects(), data, None)


def table(held: Holdings, width: int) -> Table:
    """Returns a table with a bar for each label, and a column too if they fit in `width`."""
    sizes, hidden = held.sizes, len(held.sizes) - len(held.counts)
    caption = (
        f"{len(sizes):,} clients hold {sizes.sum():,} examples: from {sizes.min():,} to "
        f"{sizes.max():,} each, median {np.median(sizes):g}."
    ) + (f" {hidden:,} clients aren't shown." if hidden else "")
    headings = [printable(str(name)) for name in held.names]
    cell = len(str(held.counts.max()))
    fits = 24 + sum(max(cell, len(heading)) + 2 for heading in headings) <= width
    grid = Table(box=None, caption=caption, caption_justify="left", padding=(0, 0, 0, 1))
    for heading in ("client", "examples", *(headings if fits else [])):
        grid.add_column(Text(heading), justify="right")
    grid.add_column("labels", style="cyan", overflow="fold")
    bars = _BARS if printable(_BARS) == _BARS else _PLAIN_BARS
    for client, counts in enumerate(held.counts):
        heights = np.ceil(counts / max(1, counts.max()) * (len(_BARS) - 1)).astype(int)
        numbers = [client, sizes[client], *(counts if fits else [])]
        grid.add_row(*map(str, numbers), "".join(bars[height] for height in heights))
    return grid
