"""Checkpoints: safetensors files, each written whole and checked when it is read.

`round-N.safetensors` holds the coordinator's state, and lists the `clients-N-K.safetensors`
segments that hold the per-client rows, oldest first. A segment is never changed, and a checkpoint
writes new ones only for the rows that have changed, so its cost doesn't follow the population.
The last two checkpoints are kept.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from aux_opt import Vectors
from auxfed.coordinator.state import State
from auxfed.coordinator.store import ClientStore
from auxfed.storage import files
from auxfed.storage.folder import FORMAT_VERSION
from auxfed_client.data.examples import digest
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_SEGMENT_BYTES = 16 * 2**20
_GROUPS = ("buffers", "algorithm", "outer")


class _DamagedError(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: Path, store: ClientStore) -> None:
        self.round: int | None = None
        """The round of the newest good checkpoint."""
        self._folder, self._store = folder, store
        self._segments: dict[str, list[int]] = {}
        self._homes: dict[int, str] = {}
        self._live: Counter[str] = Counter()

    def save(self, state: State) -> None:
        """If this fails, the earlier checkpoint is whole."""
        if state.round == self.round:
            return
        self._folder.mkdir(exist_ok=True)
        due, kept = self._plan()
        added = self._write_segments(state.round, sorted(due))
        tensors = {"x": state.x} | {
            f"{group}/{name}": value
            for group in _GROUPS
            for name, value in getattr(state, group).items()
        }
        _write(
            self._file(state.round), tensors, {"round": state.round, "segments": [*kept, *added]}
        )
        needed = {*self._segments, *added, self._file(state.round).name}
        needed |= set() if self.round is None else {self._file(self.round).name}
        self._adopt(state.round, kept | added, added)
        for path in self._folder.iterdir():
            if path.name.startswith(("round-", "clients-")) and path.name not in needed:
                path.unlink()

    def load(self, usable: Callable[[int], bool]) -> State | None:
        """The newest whole checkpoint, with its rows put in the store. None if there is none."""
        paths = sorted(self._folder.glob("round-*.safetensors"), reverse=True)
        for path in paths:
            try:
                tensors, header = _read(path)
                if not usable(header["round"]):
                    raise _DamagedError(f"metrics.jsonl ends before round {header['round']}")
                for name in header["segments"]:  # all of them, before the store is touched
                    _read(self._folder / name)
            except _DamagedError as error:
                log.warning("Checkpoint %s is damaged, so an earlier one is tried: %s", path, error)
                continue
            segments = {name: self._load_segment(name) for name in header["segments"]}
            self._adopt(header["round"], segments, segments)
            groups: dict[str, Vectors] = {group: {} for group in _GROUPS}
            for key in tensors.keys() - {"x"}:
                groups[key.partition("/")[0]][key.partition("/")[2]] = tensors[key]
            return State(header["round"], tensors["x"], **groups)
        if paths:
            raise InputError(
                f"{self._folder}: every checkpoint is damaged. Move this folder away, and "
                "resuming will replay the run from its first round"
            )
        return None

    def _file(self, round: int) -> Path:
        return self._folder / f"round-{round:010d}.safetensors"

    def _plan(self) -> tuple[set[int], dict[str, list[int]]]:
        """The rows to write, and the segments to keep.

        A segment that is mostly stale is dropped, and its current rows written again. That costs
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

    def _write_segments(self, round: int, clients: list[int]) -> dict[str, list[int]]:
        store, written = self._store, {}
        size = max(1, _SEGMENT_BYTES // store.state_bytes)
        for number, start in zip(count(), range(0, len(clients), size)):
            name, ids = f"clients-{round:010d}-{number}.safetensors", clients[start : start + size]
            tensors = {
                "ids": torch.tensor(ids),
                "rounds": torch.tensor([store.last_round(client) for client in ids]),
                "rows": torch.stack([row for c in ids if (row := store.row(c)) is not None]),
            }
            _write(self._folder / name, tensors, {"name": name})
            written[name] = ids
        return written

    def _load_segment(self, name: str) -> list[int]:
        tensors, _ = _read(self._folder / name)
        ids: list[int] = tensors["ids"].tolist()
        self._store.stage(ids, tensors["rows"])
        self._store.commit(tensors["rounds"].tolist())
        return ids

    def _adopt(self, round: int, segments: dict[str, list[int]], new: dict[str, list[int]]) -> None:
        for name, clients in new.items():
            self._live.subtract(self._homes[client] for client in clients if client in self._homes)
            self._live[name] = len(clients)
            self._homes.update(dict.fromkeys(clients, name))
        self.round, self._segments, self._live = round, segments, +self._live
        self._store.unsaved.clear()


def _checksum(tensors: Vectors, header: str) -> str:
    return digest(header, *(part for name in sorted(tensors) for part in (name, tensors[name])))


def _write(path: Path, tensors: Vectors, fields: dict[str, Any]) -> None:
    header = json.dumps({"format_version": FORMAT_VERSION, **fields})
    # safetensors refuses tensors that share memory, as x and an algorithm's copy of it may.
    own = {n: t if n == "rows" else t.contiguous().clone() for n, t in tensors.items()}
    files.write_bytes(path, save(own, {"header": header, "checksum": _checksum(own, header)}))


def _read(path: Path) -> tuple[Vectors, dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        intact = _checksum(tensors, metadata["header"]) == metadata["checksum"]
    except Exception as error:
        raise _DamagedError(f"{path.name} can't be read ({error})") from error
    if not intact:
        raise _DamagedError(f"{path.name} fails its checksum")
    header: dict[str, Any] = json.loads(metadata["header"])
    if header["format_version"] != FORMAT_VERSION:
        raise InputError(f"{path}: format_version {header['format_version']} needs a newer auxfed")
    return tensors, header
