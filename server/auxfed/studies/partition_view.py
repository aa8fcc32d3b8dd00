"""Who holds what: a table with a picture of each client's labels, or a file of indices."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rich.table import Table
from rich.text import Text

from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.preparation import data as preparing
from auxfed.preparation.algorithm import build_algorithm
from auxfed.preparation.data import Division, Objects
from auxfed.preparation.fitting import own_outputs
from auxfed.preparation.holdings import Holdings
from auxfed.storage import files
from auxfed_client.data import index_files
from auxfed_client.data.choices import Choices
from auxfed_client.data.examples import Data
from auxfed_client.data.partition import Partition
from auxfed_client.data.stored import StoredData
from auxfed_common import usercode
from auxfed_common.errors import InputError, advised
from auxfed_common.terminal import printable

_BARS, _PLAIN_BARS = "·▁▂▃▄▅▆▇█", ".12345678"


def holdings(
    experiment: Experiment, most: int, out: Path | None, stored: StoredData | None = None
) -> Holdings:
    """Counts the first clients' labels, as a `stored` run has them if there is one.

    With `out`, it writes the partition there too.
    """
    if out and (out.exists() or out.suffix.lower() != ".json" or not out.parent.is_dir()):
        raise InputError(f"`out`: {out} must be a new .json file, in a folder that exists")
    with _read(experiment, stored or StoredData()) as (division, data, outputs):
        if out:
            files.write_text(out, index_files.as_json(*division.divided(data, outputs)))
        return Holdings.of(*division.partitioned(data, outputs), most)


def partitioned(experiment: Experiment) -> tuple[Data, Partition]:
    """Returns the data and who holds it, without trying the model."""
    with _read(experiment, StoredData()) as (division, data, outputs):
        return division.partitioned(data, outputs)


@contextmanager
def _read(
    experiment: Experiment, stored: StoredData
) -> Iterator[tuple[Division, Data, int | None]]:
    with usercode.importable(experiment.code or Path.cwd()):
        experiment, objects = with_defaults(experiment), Objects()
        data = preparing.assigned(experiment, preparing.read(experiment, objects, stored), stored)
        algorithm = build_algorithm(experiment)
        experiment = preparing.with_data_defaults(experiment, objects, data, algorithm)
        division = Division(experiment, objects, stored, Choices(stored.choices))
        with advised(data.advice):
            yield division, data, own_outputs(experiment, objects, data)


def table(held: Holdings, width: int) -> Table:
    """Returns a table with a bar for each label, and a column too if they fit in `width`."""
    sizes, hidden = held.sizes, len(held.sizes) - len(held.counts)
    caption = (
        f"{len(sizes):,} clients hold {sizes.sum():,} examples: from {sizes.min():,} to "
        f"{sizes.max():,} each, median {np.median(sizes):g}."
    ) + (f" {hidden:,} clients aren't shown." if hidden else "")
    headings = [printable(str(name)) for name in held.labels]
    names = [printable(name) for name in (held.names or ())[: len(held.counts)]]
    cell = len(str(held.counts.max()))
    taken = 24 + max(map(len, names), default=0)
    fits = taken + sum(max(cell, len(heading)) + 2 for heading in headings) <= width
    grid = Table(box=None, caption=caption, caption_justify="left", padding=(0, 0, 0, 1))
    grid.add_column("client", justify="right")
    if names:
        grid.add_column("name", overflow="fold")
    for heading in ("examples", *(headings if fits else [])):
        grid.add_column(Text(heading), justify="right")
    grid.add_column("labels", style="cyan", overflow="fold")
    bars = _BARS if printable(_BARS) == _BARS else _PLAIN_BARS
    for client, counts in enumerate(held.counts):
        heights = np.ceil(counts / max(1, counts.max()) * (len(_BARS) - 1)).astype(int)
        cells = [client, *names[client : client + 1], sizes[client], *(counts if fits else [])]
        grid.add_row(*(Text(str(cell)) for cell in cells), "".join(bars[h] for h in heights))
    return grid
