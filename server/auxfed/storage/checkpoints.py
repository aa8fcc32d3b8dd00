"""Checkpoints: safetensors files, each written whole and checked when it is read.

`round-N.safetensors` holds the coordinator's state, and lists the `clients-N-K.safetensors`
segments that hold the clients' states, oldest first. A segment is never changed, and a checkpoint
writes new ones only for the states that have changed, so its cost doesn't follow the population.
The last two checkpoints are kept.

Where clients seldom come back, every state has to be written once, however rare the checkpoints. So
segments are then written ahead, by a thread, and count only once a checkpoint lists them.

A state that is on a worker, or is large and near one, is a segment that this worker writes.
"""

import json
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from aux_opt import Vectors
from auxfed import migrate
from auxfed.backends.base import Backend
from auxfed.config.stored import FORMAT_VERSION, is_outdated
from auxfed.state.run_state import RunState
from auxfed.state.store import ClientStore
from auxfed.storage import files, model_files
from auxfed_client.data.examples import digest
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_SEGMENT_BYTES = 16 * 2**20
_MOST_SEGMENTS_AHEAD = 4
_MOST_MAPPED = 128
"""Each segment that stays mapped holds a file descriptor."""
_MOST_CHANGES = 1.25
"""If states have changed more often than this since the checkpoint, they aren't written ahead."""
_GROUPS = (
    *("buffers", "algorithm", "outer", "pipeline"),
    *("personal", "best", "participation", "step_size"),
)

START_AGAIN = (
    "Nothing has been changed. To repeat the run, give its experiment.yaml to `simulate`, with "
    "another `out`"
)


class _DamagedError(Exception):
    pass


class _Shard(NamedTuple):
    """One client's segment. Its empty file shows a worker that it has the coordinator's folder."""

    path: Path
    client: int
    round: int


class Checkpoints:
    """The checkpoints of one run. The `backend`'s workers write the states that they keep."""

    def __init__(self, folder: Path, store: ClientStore, backend: Backend | None = None) -> None:
        self.round: int | None = None
        """The round of the newest good checkpoint."""
        self._folder, self._store, self._backend = folder, store, backend
        self._segments: dict[str, list[int]] = {}
        self._homes: dict[int, str] = {}
        self._live: Counter[str] = Counter()
        self._ahead: tuple[Future[None], str, list[int]] | None = None
        self._changes_at_save, self._written_ahead = 0, set[int]()

    def write_ahead(self, round: int) -> None:
        """Starts to write a segment, if there is one's worth of states that are likely to last."""
        store = self._store
        if round == self.round or len(store.unsaved) < self._segment_size:
            return
        self.wait()
        distinct = len(store.unsaved - self._written_ahead) + len(self._written_ahead)
        if store.changes - self._changes_at_save > _MOST_CHANGES * distinct:
            return
        ids = sorted(store.unsaved)[: _MOST_SEGMENTS_AHEAD * self._segment_size]
        if any(map(self._stays_remote, ids)):
            return
        self._folder.mkdir(exist_ok=True)
        # A checkpoint that was passed over may list this name, so it must stand for one content.
        write = self._segment(name := _segment_name(round, digest(ids)[:16]), ids)
        self._written_ahead.update(ids)
        store.unsaved.difference_update(ids)
        thread = ThreadPoolExecutor(1, "auxfed-checkpoint")
        self._ahead = thread.submit(write), name, ids
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Lets any segment that is being written ahead end, and raises if that failed."""
        if self._ahead:
            written, name, ids = self._ahead
            error, self._ahead = written.exception(), None
            if error:
                self._store.unsaved.update(ids)
                raise error
            self._add({name: ids})
            self._segments[name] = ids

    def save(self, state: RunState) -> None:
        """Writes a checkpoint. If that fails, the earlier one is whole."""
        if state.round == self.round:
            return
        self.wait()
        self._folder.mkdir(exist_ok=True)
        due, kept = self._changes()
        added = self._write_segments(state.round, sorted(due))
        groups = {group: getattr(state, group) for group in _GROUPS}
        tensors = {f"{g}/{key}": value for g in _GROUPS for key, value in groups[g].items()}
        keys = {g: [(f"{g}/{key}", key) for key in groups[g]] for g in _GROUPS}
        header = {"round": state.round, "segments": [*kept, *added], "keys": keys}
        files.write(self._file(state.round), _content({"x": state.x} | tensors, header))
        needed = {*self._segments, *added, self._file(state.round).name}
        needed |= set() if self.round is None else {self._file(self.round).name}
        self._adopt(state.round, kept | added, added)
        for path in self._folder.iterdir():
            if path.name.startswith(("round-", "clients-")) and path.name not in needed:
                path.unlink()

    def load(self, usable: Callable[[int], bool]) -> RunState | None:
        """Returns the newest whole checkpoint, if any. Its clients' states go into the store."""
        state, names = newest(self._folder, usable, with_clients=True)
        if state:
            segments = {
                name: self._load_segment(name, len(names) <= _MOST_MAPPED) for name in names
            }
            outdated = self._store.unsaved.difference(*segments.values())
            self._adopt(state.round, segments, segments)
            self._store.unsaved |= outdated
        return state

    def _file(self, round: int) -> Path:
        return self._folder / f"round-{round:010d}.safetensors"

    def _changes(self) -> tuple[set[int], dict[str, list[int]]]:
        """Returns the clients whose states are to be written, and the segments to keep.

        A segment that is mostly stale is dropped, and its current states written again. That costs
        less than the changes that made it stale, and keeps the files under twice the state.
        """
        due = set(self._store.unsaved)
        live = self._live - Counter(self._homes[client] for client in due if client in self._homes)
        kept = {}
        for name, clients in self._segments.items():
            if 2 * live[name] > len(clients):
                kept[name] = clients
            else:
                due.update(client for client in clients if self._homes[client] == name)
        return due, kept

    @property
    def _segment_size(self) -> int:
        return max(1, _SEGMENT_BYTES // max(1, self._store.state_bytes))

    def _stays_remote(self, client: int) -> bool:
        """Returns whether a worker is to write the client's state, which then never comes here."""
        remote = self._store.remote_places(client) if self._backend else []
        return any(place.in_worker or self._segment_size == 1 for place in remote)

    def _write_segments(self, round: int, clients: list[int]) -> dict[str, list[int]]:
        size, remote = self._segment_size, {*filter(self._stays_remote, clients)}
        own = [client for client in clients if client not in remote]
        segments = [own[start : start + size] for start in range(0, len(own), size)]
        segments += [[client] for client in sorted(remote)]
        named = {_segment_name(round, str(number)): ids for number, ids in enumerate(segments)}
        written = self._write_shards({n: ids[0] for n, ids in named.items() if ids[0] in remote})
        for name in (name for name in named if name not in written):
            self._segment(name, named[name])()
        return named

    def _write_shards(self, clients: dict[str, int]) -> list[str]:
        """Has workers write these segments. Returns those whose workers could see the folder."""
        if not (clients and self._backend):
            return []
        store, jobs, tag = self._store, [], f".{uuid.uuid4().hex}"
        for name, client in clients.items():
            (path := self._folder.resolve() / f"{name}{tag}{files.PARTIAL}").touch()
            jobs.append((_Shard(path, client, store.rounds.get(client, 0)), store.places(client)))
        try:
            each = zip(clients, self._backend.with_states(_write_shard, jobs), strict=True)
            for name in (written := [name for name, is_written in each if is_written]):
                with files.replacing(self._folder / name, tag):
                    pass
        finally:
            for shard, _ in jobs:
                shard.path.unlink(missing_ok=True)
        return written

    def _segment(self, name: str, ids: list[int]) -> Callable[[], None]:
        """Takes these clients' whole states. Returns a function that writes them, in any thread."""
        states = {client: self._store.state(client) for client in ids}
        rounds = [self._store.rounds.get(client, 0) for client in ids]
        return lambda: files.write(self._folder / name, _segment_content(states, rounds))

    def _load_segment(self, name: str, maps: bool) -> list[int]:
        """Puts a segment's states into the store. Returns the clients that it has whole.

        If it `maps` them, a large one stays in its file.
        """
        declared = self._store.declared
        states, rounds, whole = read_segment(self._folder / name, declared)
        for client, state in states.items():
            if any(declared.get(table, t.nbytes) != t.nbytes for table, t in state.items()):
                raise InputError(
                    f"{self._folder}: its clients' states don't fit the algorithm and the local "
                    "optimizer in experiment.yaml. Was that edited?"
                )
            large = maps and sum(tensor.nbytes for tensor in state.values()) >= _SEGMENT_BYTES
            self._store.restore(client, state, rounds.get(client, 0), whole, copies=not large)
        return [*states] if whole else []

    def _adopt(self, round: int, segments: dict[str, list[int]], new: dict[str, list[int]]) -> None:
        self._add(new)
        self.round, self._segments, self._live = round, segments, +self._live
        self._store.unsaved.clear()
        self._changes_at_save, self._written_ahead = self._store.changes, set()

    def _add(self, segments: dict[str, list[int]]) -> None:
        for name, clients in segments.items():
            self._live.subtract(self._homes[client] for client in clients if client in self._homes)
            self._live[name] = len(clients)
            self._homes.update(dict.fromkeys(clients, name))


def newest(
    folder: Path, usable: Callable[[int], bool], with_clients: bool
) -> tuple[RunState | None, list[str]]:
    """Returns the newest whole checkpoint of a usable round, and perhaps its segments' names."""
    paths = sorted(folder.glob("round-*.safetensors"), reverse=True)
    for path in paths:
        try:
            tensors, header = _read(path)
            if not usable(header["round"]):
                raise _DamagedError(f"metrics.jsonl ends before round {header['round']}")
            names = header["segments"] if with_clients else []
            for name in names:
                _read(folder / name)
        except _DamagedError as error:
            log.warning("Checkpoint %s is damaged, so an earlier one is tried: %s", path, error)
            continue
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        groups = {group: _group(group, tensors, header) for group in _GROUPS}
        return RunState(header["round"], tensors["x"], **groups), names
    if paths:
        raise InputError(f"{folder}: every checkpoint is damaged. {START_AGAIN}")
    return None, []


def read_segment(
    path: Path, declared: Mapping[str, int]
) -> tuple[dict[int, Vectors], dict[int, int], bool]:
    """Returns some clients' states, the rounds that wrote them, and whether each state is whole.

    The tensors read the file. An earlier format has flat rows, which are cut by the `declared` size
    of each tensor.
    """
    tensors, header = _read(path)
    if "tables" not in header:
        return *migrate.upgrade_client_states(tensors, declared), False
    rounds = dict(zip(tensors["ids"].tolist(), tensors["rounds"].tolist(), strict=True))
    states: dict[int, Vectors] = {client: {} for client in rounds}
    for place, table in enumerate(header["tables"]):
        ids, rows = tensors[f"ids/{place}"].tolist(), tensors[f"rows/{place}"]
        for client, row in zip(ids, rows, strict=True):
            states[client][table] = row
    return states, rounds, True


def _group(group: str, tensors: Vectors, header: dict[str, Any]) -> Vectors:
    """Returns one of the state's dictionaries, with its keys as they were and in their order."""
    return {_key_from_json(key): tensors[name] for name, key in header["keys"][group]}


def _key_as_json(key: Any) -> Any:
    """Returns a NumPy number as Python's, which finds the same entry, and any other key as text."""
    return key.item() if isinstance(key, np.generic) else f"{key}"


def _key_from_json(key: Any) -> Any:
    return tuple(map(_key_from_json, key)) if isinstance(key, list) else key


def _checksum(tensors: Vectors, header: str) -> str:
    return digest(header, *(part for name in sorted(tensors) for part in (name, tensors[name])))


def _segment_name(round: int, tag: str) -> str:
    return f"clients-{round:010d}-{tag}.safetensors"


def _write_shard(shard: _Shard, state: Vectors) -> bool:
    try:
        file = shard.path.open("r+b")
    except OSError:
        return False
    with file:
        file.writelines(_segment_content({shard.client: state}, [shard.round]))
    files.sync(shard.path)
    return True


def _segment_content(states: Mapping[int, Vectors], rounds: list[int]) -> files.Content:
    """The file has a table for each name, shape and type."""
    tables: dict[tuple[str, Any, Any], dict[int, torch.Tensor]] = defaultdict(dict)
    for client, state in states.items():
        for table, value in state.items():
            tables[table, value.shape, value.dtype][client] = value.cpu()
    tensors = {"ids": torch.tensor([*states]), "rounds": torch.tensor(rounds)}
    for place, table_rows in enumerate(tables.values()):
        first, *others = table_rows.values()
        tensors[f"ids/{place}"] = torch.tensor([*table_rows])
        tensors[f"rows/{place}"] = torch.stack([first, *others]) if others else first[None]
    return _content(tensors, {"tables": [table for table, *_ in tables]})


def _content(tensors: Vectors, fields: dict[str, Any]) -> files.Content:
    header = json.dumps({"format_version": FORMAT_VERSION, **fields}, default=_key_as_json)
    return model_files.content(tensors, {"header": header, "checksum": _checksum(tensors, header)})


def _read(path: Path) -> tuple[Vectors, dict[str, Any]]:
    try:
        tensors, metadata = model_files.mapped(path)
        intact = _checksum(tensors, metadata["header"]) == metadata["checksum"]
    except Exception as error:
        raise _DamagedError(f"{path.name} can't be read ({error})") from error
    if not intact:
        raise _DamagedError(f"{path.name} fails its checksum")
    header: dict[str, Any] = json.loads(metadata["header"])
    if is_outdated(header["format_version"], path):
        return migrate.upgrade_checkpoint(tensors, header)
    return tensors, header
