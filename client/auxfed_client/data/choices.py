"""The choices that divide a run's examples. Each is made once, and a resumed run reuses it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from auxfed_client.data.arrays import Array
from auxfed_client.data.examples import Data, digest, digest_each
from auxfed_client.data.files import is_hidden
from auxfed_client.data.partition import Indices, Partition
from auxfed_common.errors import InputError


class Choices:
    """Arrays by name. Whole numbers are kept in the narrowest type that holds them."""

    def __init__(self, made: Mapping[str, Array] | None = None) -> None:
        self.made = dict(made or {})

    def values(self, name: str, choose: Callable[[], Array]) -> Array:
        if name not in self.made:
            self.made[name] = choose()
        return self.made[name]

    def indices(self, name: str, choose: Callable[[], Indices]) -> Indices:
        return self.values(name, lambda: _narrow(choose())).astype(np.int64)

    def partition(self, name: str, choose: Callable[[], Partition]) -> Partition:
        """Stores each client's size, and their examples end to end unless those are in order."""
        sizes, order = f"{name}.sizes", f"{name}.order"
        if sizes in self.made:
            listed = self.made[order].astype(np.int64) if order in self.made else None
            return Partition.of_sizes(self.made[sizes].astype(np.int64), listed)
        partition = choose()
        self.made[sizes] = _narrow(partition.sizes)
        if partition.order is not None:
            self.made[order] = _narrow(partition.order)
        return partition

    def check_sizes(self, data: Data) -> None:
        """Refuses data with other numbers of examples than the choices were made for."""
        sizes = np.array([len(split or ()) for split in (data.train, data.test, data.validation)])
        if not np.array_equal(before := self.indices("examples", lambda: sizes), sizes):
            raise InputError(
                "The data has changed since this run began, so it can't be resumed: it had "
                f"{before.tolist()} training, test and validation examples, and now has "
                f"{sizes.tolist()}"
            )

    def check_clients(self, data: Data, path: Path | None) -> None:
        """Refuses an edit to what gave the clients, which the stored ones would pass over.

        That is the partition's file or folder at `path`, or else the data's own ids.
        """
        assert data.clients is not None
        if path:
            files = filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path])
            shown = (file for file in files if file == path or not is_hidden(file.name))
            found = digest_each(file.read_bytes() for file in shown)
        else:
            found = data.client_cells or digest(data.clients.starts, data.clients.order)
        now = np.frombuffer(found.encode(), "u1")
        if not np.array_equal(self.values("clients.origin", lambda: now), now):
            raise InputError(
                "The data has changed since this run began, so it can't be resumed: "
                f"{path or 'the source'} gives the examples other clients"
            )

    def own_clients(self, data: Data) -> Data:
        """Returns the data with the clients, names and held-out sets' owners that it first had."""
        own, is_new = data.clients, "clients.sizes" not in self.made
        assert own is not None
        clients = self.partition("clients", lambda: own)
        text = self.values("names", lambda: np.frombuffer(json.dumps(data.names).encode(), "u1"))
        test, validation = (
            self._owners(name, getattr(data, name), is_new)
            for name in ("test_owners", "validation_owners")
        )
        names = data.names if is_new else json.loads(text.tobytes())
        return replace(
            data, clients=clients, names=names, test_owners=test, validation_owners=validation
        )

    def _owners(self, name: str, owners: Indices | None, is_new: bool) -> Indices | None:
        """Stores owners as runs of equal ones, so that a million clients' take little room."""
        values, lengths = f"{name}.values", f"{name}.lengths"
        if not is_new:
            kept = values in self.made
            return (
                np.repeat(self.made[values].astype(np.int64), self.made[lengths]) if kept else None
            )
        if owners is not None:
            starts = np.append(0, np.flatnonzero(owners[1:] != owners[:-1]) + 1)
            self.made[values] = _narrow(owners[starts])
            self.made[lengths] = _narrow(np.diff(starts, append=len(owners)))
        return owners


def _narrow(numbers: Indices) -> Array:
    return numbers.astype(np.min_scalar_type(-int(numbers.max(initial=0)) - 1))
