"""What the clients hold in each phase of a run, under `partition.shift` and `data.phases`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed.config.defaults import data_seed
from auxfed.config.experiment import Experiment
from auxfed.preparation.roles import named_client, with_objectives
from auxfed_client.data.examples import Data, Examples
from auxfed_client.data.limits import check_listable
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.shifts import FUNCTION, Shifted
from auxfed_client.data.sources import memory_budget
from auxfed_client.randomness import Purpose, generator, seed_globals
from auxfed_client.workers.problem import Problem
from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.scenario import Phase, ShiftSettings
from auxfed_common.usercode import Reference

log = logging.getLogger("auxfed")

_HELD_OUT = ("validation", "test", "client_test")


def with_scenario(experiment: Experiment, source: Problem) -> Problem:
    """Returns the problem with its f and its h_i, and with its phases if it has any.

    It has all the classes itself, under the first round's shift.
    """
    phases = experiment.phases
    if not (experiment.data.phases or phases[0].shift.keys_in_use):
        return with_objectives(experiment, source)
    classes = _occurring(experiment, source.data)
    for phase in phases:
        _check(phase, source.data, classes)
    if late := [phase.round for phase in phases if phase.round > experiment.rounds]:
        log.warning("data.phases: the run ends before the phase of round %s.", late[0])
    if any(phase.shift.keys_in_use for phase in phases) and not experiment.privacy.protects:
        source = _with_own_copies(source)  # privacy refuses shared examples
    scenario = _Scenario(experiment, source, classes)
    whole = scenario.during(Phase(round=1, shift=phases[0].shift))
    each = {phase.round: scenario.during(phase) for phase in phases if experiment.data.phases}
    return replace(whole, phases=each)


def function_shifted(experiment: Experiment, problem: Problem) -> list[Examples]:
    """Returns the training examples under each shift that has a user's function."""
    phases = (phase for phase in experiment.phases if any(phase.shift.function))
    splits = (problem.phases.get(phase.round, problem).data.train for phase in phases)
    return [*{id(split): split for split in splits}.values()]


def _occurring(experiment: Experiment, data: Data) -> Indices:
    """Returns the numbers of the classes that have examples."""
    if not data.classes or (experiment.data.source == "synthetic" and not data.train.is_stored):
        return np.arange(len(data.classes or ()))
    return np.unique(np.concatenate([split.all_targets() for split in data.splits().values()]))


def _check(phase: Phase, data: Data, occurring: Indices) -> None:
    """Refuses a shift or a choice of classes that the examples can't take."""
    shift, form, classes = phase.shift, data.train.form, [*map(str, data.classes or ())]
    keys = [f"partition.shift.{key}" for key in shift.keys_in_use]
    for key in keys + ["data.phases"] * bool(phase.classes):
        if form.collated:
            raise InputError(
                f"{key}: it can't change what a collate function makes. Change the examples in "
                "the dataset instead"
            )
        if key == FUNCTION and form.random and not form.stacked:
            raise InputError(f"{key}: the dataset's sequences are random, so shift them there")
        if key.endswith(("rotate", "input_noise")) and form.padded_inputs:
            raise InputError(f"{key}: it needs inputs of one shape. For others, use {FUNCTION}")
        if key.endswith(("label_noise", "permute_labels", "phases")) and len(occurring) < 2:
            raise InputError(
                f"{key}: it needs one class for each example, as under loss: cross_entropy. Under "
                "a loss of your own, list them in data.classes"
            )
    for given in shift.permute_labels:
        if isinstance(given, list) and sorted(given) != occurring.tolist():
            raise InputError(
                f"partition.shift.permute_labels: {given} must have the number of each of the "
                f"{len(occurring):,} classes once"
            )
    for name in (str(name) for name in phase.classes or () if str(name) not in classes):
        raise InputError(
            f"data.phases: the data has no class {name!r}. {suggestion(name, classes)}"
        )
    for function in filter(None, shift.function):
        Reference(FUNCTION, function).load()


def _with_own_copies(problem: Problem) -> Problem:
    """Gives each client its own copy of an example that several hold, since their shifts differ."""
    data, partition = problem.data, problem.partition
    if partition.starts[-1] <= len(data.train):
        return problem
    train = data.train.select(partition.at(np.arange(partition.starts[-1])))
    return replace(problem, data=replace(data, train=train), partition=Partition(partition.starts))


class _Scenario:
    """Makes each phase's problem. Phases share whatever they have in common."""

    def __init__(self, experiment: Experiment, source: Problem, classes: Indices) -> None:
        self._experiment, self._source, self._seed = experiment, source, data_seed(experiment)
        self._classes, self._room = classes, memory_budget(experiment.data)
        self._followed = {name: self._followed_in(name) for name in _HELD_OUT}
        self._shifted: dict[str, Data] = {}
        self._problems: dict[str, Problem] = {}

    def during(self, phase: Phase) -> Problem:
        if (key := phase.model_dump_json(exclude={"round"})) not in self._problems:
            data, partition = self._under(phase.shift), self._source.partition
            if phase.classes:
                data, partition = self._with_classes(data, phase)
            is_shifted = bool(phase.shift.keys_in_use)
            problem = replace(self._source, data=data, partition=partition, is_shifted=is_shifted)
            self._problems[key] = with_objectives(self._experiment, problem)
        return self._problems[key]

    def _followed_in(self, split: str) -> Indices | None:
        """Returns the client that each held-out example follows, or −1, unless none follows any."""
        data, experiment = self._source.data, self._experiment
        examples, which = getattr(data, split), experiment.partition.shift_held_out
        if examples is None or which == "none":
            return None
        owners: Indices | None = getattr(data, f"{split}_owners")
        if experiment.target.kind == "client":  # they are there to measure its loss
            others = np.array(named_client("target.client", experiment.target.client, self._source))
        elif which == "all":
            starts = self._source.partition.starts
            rng = generator(self._seed, Purpose.SHIFT, split, "owners")
            others = _holders(starts, rng.integers(starts[-1], size=len(examples)))
        else:
            return owners
        owners = np.full(len(examples), -1) if owners is None else owners
        return np.where(owners < 0, others, owners)

    def _under(self, shift: ShiftSettings) -> Data:
        data, partition = self._source.data, self._source.partition
        if shift.keys_in_use and (key := shift.model_dump_json()) not in self._shifted:
            owners = {n: partial(np.take, o) for n, o in self._followed.items() if o is not None}
            owners["train"] = partial(_holders, partition.starts)
            if partition.order is not None:
                owners["train"] = partial(np.take, partition.owners(len(data.train)))
            splits: dict[str, Any] = {n: self._shift(n, of, shift) for n, of in owners.items()}
            self._shifted[key] = replace(data, **splits)
        return self._shifted.get(shift.model_dump_json(), data)

    def _shift(
        self, split: str, owners_of: Callable[[Indices], Indices], shift: ShiftSettings
    ) -> Examples:
        data = self._source.data
        shifted = Shifted(
            source=getattr(data, split),
            split=split,
            owners_of=owners_of,
            shift=shift,
            scaling=self._source.scaling,
            codes=data.encoding.unscaled,
            classes=self._classes,
            seed=self._seed,
        )
        seed_globals(0)
        shifted.take(torch.linspace(0, len(shifted) - 1, 8).long())  # so that it fails now
        if self._passes(split, shift) < 1:
            return shifted
        examples, size = shifted.in_memory(self._room)
        self._room -= size
        return examples

    def _passes(self, split: str, shift: ShiftSettings) -> float:
        """Returns about how many times over the run will read a split under this shift."""
        experiment, clients = self._experiment, len(self._source.partition)
        phases, end = experiment.phases, experiment.rounds + 1
        lengths = np.diff(np.clip([*(phase.round for phase in phases), end], 1, end))
        rounds = int(lengths[[phase.shift == shift for phase in phases]].sum())
        if split != "train":
            return rounds / experiment.evaluation.every
        local, cohort = experiment.local, experiment.cohort.size
        passes = rounds * fmean(local.work) * (1 if cohort == "all" else cohort / clients)
        if local.steps and local.batch_size != "full":
            passes *= local.batch_size * local.accumulate / self._source.partition.sizes.mean()
        return passes

    def _with_classes(self, data: Data, phase: Phase) -> tuple[Data, Partition]:
        """Keeps the examples whose labels in the source are among the phase's."""
        source, names = self._source.data, {*map(str, phase.classes or ())}
        is_chosen = np.array([str(name) in names for name in source.classes or ()])
        check_listable("data.phases", len(source.train), "Use fewer examples")

        def chosen(split: str) -> NDArray[np.bool_]:
            return np.asarray(is_chosen[getattr(source, split).all_targets().numpy()])

        changes: dict[str, Any] = {}
        for split, followed in self._followed.items():
            if followed is None:
                continue
            if not len(kept := np.flatnonzero(chosen(split) | (followed < 0))):
                raise InputError(
                    f"data.phases: no {split.replace('client_', '')} example has a class of the "
                    f"phase of round {phase.round}. Hold more out, or set partition.shift_held_out "
                    "to none"
                )
            owners = getattr(data, f"{split}_owners")
            changes[split] = getattr(data, split).select(kept)
            changes[f"{split}_owners"] = None if owners is None else owners[kept]
        return replace(data, **changes), self._source.partition.where(chosen("train"))


def _holders(starts: Indices, places: Indices) -> Indices:
    """Returns the client at each of these places in the clients' holdings, end to end."""
    return starts.searchsorted(places, "right") - 1
