"""The result of a stored run. It takes no lock, reads no data, and writes nothing."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from aux_opt import Vectors
from auxfed.evaluation.selection import Goal, Selection
from auxfed.preparation.data import Objects
from auxfed.preparation.store import memory_budget
from auxfed.runs.models import Models
from auxfed.runs.rebuilding import Rebuilder
from auxfed.runs.result import Lines, Result
from auxfed.state.run_state import RunState
from auxfed.state.store import ClientStore
from auxfed.storage import checkpoints, model_files
from auxfed.storage.folder import RunFolder
from auxfed.storage.layout import StoredLayout, unpack
from auxfed_client.workers.states import BEST, MODELS
from auxfed_common.errors import InputError


@dataclass(frozen=True)
class _Saved:
    """A global model, in its file and in a checkpoint. Either may be missing."""

    file: Vectors
    state: RunState | None
    file_is_current: bool


@dataclass(frozen=True)
class StoredModels(Models):
    """The models in a run's files."""

    rebuilder: Rebuilder
    last: _Saved
    best: _Saved

    @property
    def personal(self) -> bool:
        experiment = self.rebuilder.experiment
        by_client = experiment.evaluation.by_client or experiment.topology.is_graph
        return bool(by_client and (self._layout.personal or self._layout.own))

    def model(self, client: int | None, best: bool) -> nn.Module:
        return self.rebuilder.module(self._tensors(client, best, with_state=True))

    def weights(self, client: int | None, best: bool) -> Vectors:
        stale = not (self.best if best else self.last).file_is_current
        tensors = self._tensors(client, best, with_state=stale)
        unsaved = self._layout.unsaved if stale or client is not None else ()
        return {name: tensors[name].clone() for name in sorted(tensors) if name not in unsaved}

    def _tensors(self, client: int | None, best: bool, with_state: bool) -> Vectors:
        """A checkpoint also has the buffers that a model's file leaves out."""
        own, saved = self._own(client, best), self.best if best else self.last
        tensors = dict(saved.file)
        if with_state and (state := saved.state):
            tensors |= unpack(self._layout.shared, state.x) | state.buffers
            if state.first_personal is not None:
                tensors |= unpack(self._layout.personal, state.first_personal)
        return tensors | self._layout.client(own) if own else tensors

    @cached_property
    def _layout(self) -> StoredLayout:
        return self.rebuilder.layout(self.last.file)


def load(folder: RunFolder, objects: Objects) -> Result:
    """Returns a run as of its last checkpoint, or of its model's file if that is later."""
    about, experiment = folder.metadata(), folder.experiment_as_run()
    if extra := [name for name in objects.given() if name not in about["objects"]]:
        raise InputError(f"{extra[0]}: this run wasn't given one, so leave it out")
    rebuilder, records = Rebuilder(folder, about, experiment, objects), [*folder.records()]
    layout = about["layout"]
    personal = layout["personal"] or layout["own"] if layout else experiment.evaluation.by_client
    state, segments = checkpoints.newest(
        folder.checkpoints, lambda round: round <= len(records), with_clients=bool(personal)
    )
    if state and state.round < about["round"]:
        state = None
    round = state.round if state else about["round"]
    selection = Selection.of(about["goal"] and Goal(**about["goal"]), records[:round])
    current = state is None or (about["status"] != "running" and round == about["round"])
    file = _read(folder, folder.model_file.name, needed=state is None)
    best = _read(folder, folder.best_file.name, needed=bool(selection.round and not state))
    rows = _models(folder, segments, rebuilder, file) if state else None
    models = StoredModels(
        round=round,
        best_round=selection.round,
        rows=rows,
        rebuilder=rebuilder,
        last=_Saved(file, state, current and bool(file)),
        best=_Saved(best or file, state and selection.best_state(state), current and bool(best)),
    )
    return Result(
        experiment=experiment,
        status=about["status"],
        out=folder.path,
        classes=about["classes"],
        warnings=about["warnings"],
        _records=records[:round].copy,
        _client_scores=partial(_until, round, folder.client_scores()),
        _roster=rebuilder.roster(),
        _scaling=rebuilder.scaling,
        _models=models,
        _state=state.algorithm if state else None,
    )


def _read(folder: RunFolder, name: str, needed: bool) -> Vectors:
    path = folder.path / name
    return model_files.read(path)[0] if needed or path.exists() else {}


def _models(folder: RunFolder, segments: list[str], run: Rebuilder, file: Vectors) -> ClientStore:
    store, word = (
        ClientStore(memory_budget(run.experiment.execution)),
        getattr(torch, run.experiment.dtype),
    )
    sizes = run.layout(file).sizes(word.itemsize) if segments else {}
    for name in segments:
        states, _, whole = checkpoints.read_segment(folder.checkpoints / name, sizes)
        for client, state in states.items():
            models = {n: t for n, t in state.items() if n.startswith((MODELS, BEST))}
            store.restore(client, models, 0, whole)
    return store


def _until(round: int, lines: Lines) -> Iterable[dict[str, Any]]:
    return (line for line in lines() if line["round"] <= round)
