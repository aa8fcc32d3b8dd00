"""Reading `topology.path`: a table with a row for each edge.

Each row names the two ends of an edge, and may give the speed and the latency of its link:

    source,target,mbps,latency_seconds
    berlin,paris,100,0.02
    paris,tokyo,20,0.25

The table is CSV or Parquet. It names clients as a trace does, and its last two columns are
optional. An edge goes both ways, and may be listed twice. An unknown client is refused, and so is a
graph that is in pieces. A graph may have two million edges.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from auxfed.network.topology.graphs import MOST_EDGES, Graph
from auxfed.network.trace_files import REMARK, clients_in, numbers_in
from auxfed_client.data.names import Names, described
from auxfed_client.data.partition import Indices
from auxfed_client.data.table import Table
from auxfed_client.data.table_files import read_file
from auxfed_common.errors import InputError

_ENDS, _SPEEDS = ("source", "target"), {"mbps": 1e-9, "latency_seconds": 0}
"""The columns, and the least value of each speed."""


def read_edges(path: Path, names: Names, clients: int, able: Indices) -> Graph:
    """Returns the file's graph on the clients that are `able` to train, if it is connected."""
    if not path.is_file():
        raise InputError(f"topology.path: {path}: there is no such file")
    table = read_file(path)
    table = replace(
        table, cells=table.cells.rename(columns=lambda n: re.sub("[ -](?=sec)", "_", n))
    )
    _check_columns(path, table)
    called = names or [*map(str, range(clients))]
    edges = np.sort(np.stack([_clients(table, end, called) for end in _ENDS], 1), 1)
    table.check_points(
        [name for name in _SPEEDS if name in table.cells], "Write it as 1,25 or 1250"
    )
    speeds = np.stack([numbers_in(table, name, least, 1e15) for name, least in _SPEEDS.items()], 1)
    distinct, first, which = np.unique(edges, return_index=True, return_inverse=True, axis=0)
    for name, values in zip(_SPEEDS, speeds.T, strict=True):
        if (differs := ~np.isclose(values, values[first[which]], 0, 0, equal_nan=True)).any():
            table.refuse(name, differs, "differs from an earlier row of the same edge")
    kept = (distinct[:, 0] != distinct[:, 1]) & np.isin(distinct, able).all(1)
    _check_connected(path, distinct[kept], able, names)
    return Graph.of(distinct[kept], speeds=speeds[first[kept]])


def _check_columns(path: Path, table: Table) -> None:
    columns = table.cells.columns
    if len(table.cells) > 2 * MOST_EDGES:  # each may be listed in both directions
        raise InputError(
            f"{path}: it has {len(table.cells):,} rows, for {MOST_EDGES:,} edges at most"
        )
    if not {*_ENDS} <= {*columns}:
        raise InputError(
            f"topology.path: {path} needs a first row that names the columns source and target, "
            f"and it has {', '.join(map(repr, columns[:5]))}"
        )
    for name in (*table.repeated, *columns[columns.duplicated()]):
        if name in (*_ENDS, *_SPEEDS):
            raise InputError(f"{path}: it has two columns named {name!r}")
    for name in columns.difference([*_ENDS, *_SPEEDS]):
        if not REMARK.fullmatch(name):
            raise InputError(
                f"{path}: it has a column {name!r}. An edge may have only {' and '.join(_SPEEDS)}, "
                "or a note"
            )


def _clients(table: Table, column: str, names: Sequence[str]) -> Indices:
    found = clients_in(table, column, names)
    if (unknown := np.isnan(found)).any():
        known = ", ".join(map(repr, names[:3])) + ", …" * (len(names) > 3)
        table.refuse(column, unknown, f"is no client. The {len(names):,} clients are {known}")
    return found.astype(np.int64)


def _check_connected(path: Path, edges: Indices, able: Indices, names: Names) -> None:
    links = coo_array((np.ones(len(edges)), able.searchsorted(edges).T), shape=(len(able),) * 2)
    pieces, piece = connected_components(links, directed=False)
    if pieces > 1:
        one, other = described(able[0], names), described(able[piece != piece[0]][0], names)
        raise InputError(
            f"{path}: the graph is in {pieces:,} pieces, which could never agree on a model. No "
            f"path leads from client {one} to client {other} through clients that can train"
        )
