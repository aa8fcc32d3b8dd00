"""What a sweep checks first: that each of its runs can start, and is like those already stored."""

import json
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from auxfed.config.choices import check_choices, check_schedules
from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.preparation import compatibility
from auxfed.preparation.algorithm import build_algorithm
from auxfed.preparation.checks import check_factors
from auxfed.preparation.data import Datasets
from auxfed.preparation.pipeline import build_attack
from auxfed.preparation.setup import Setup, assemble
from auxfed.runs import metadata
from auxfed.storage import data_files
from auxfed.storage.folder import RunFolder
from auxfed.sweeps.spec import Candidate, SweepSpec
from auxfed.sweeps.stored import Stored
from auxfed_client.data.examples import Data
from auxfed_client.data.stored import StoredData
from auxfed_client.randomness import PrivacySeeds
from auxfed_common.definitions import first_edit
from auxfed_common.errors import InputError, UserCodeError, advised
from auxfed_common.usercode import importable

_INPUTS = {"data", "partition", "model", "lora", "loss", "dtype", "target", "system"}
"""The settings that decide what a run makes of its files."""
_FACTORS: Any = {"outer": True, "local": {"lr"}, "algorithm": {"a", "mu", "beta", "form"}}
"""Runs that differ only in these need preparing only once."""
_FIXED = {"data": "The data, or who holds it,", "weights": "model.weights", "trace": "system.trace"}
_OF_THE_PROBLEM = {
    **dict.fromkeys(("model", "frozen"), "the model's shape or a frozen weight"),
    "layers": "a layer of the model",
    "start": "the first model, which a function would make from the seed,",
    "loss": "the loss",
    "shifted": "what partition.shift.function returns",
    "algorithm": "an attribute of the algorithm",
}

Fingerprints = dict[str, Any]


class Change(NamedTuple):
    """A setting or a definition, and the stored run that had another."""

    what: str
    since: RunFolder


@dataclass(frozen=True)
class Plan:
    """How a candidate's new runs are made, so that they are like the sweep's stored ones."""

    inherited: StoredData | None
    implied: list[dict[str, Any]]
    """The settings that stand for what the release of its stored runs did unasked."""
    code: Fingerprints
    accepted: bool = False
    """Whether it has stored runs that stand."""


def has_own_readers(kept: StoredData | None) -> bool:
    """Returns whether a run reads its data as an earlier release did."""
    return bool(kept and kept.readers.name)


def shared_data(experiment: Experiment, datasets: Datasets, kept: StoredData | None) -> Data | None:
    """Returns the sweep's one reading of the data, unless this run has readers of its own."""
    return None if has_own_readers(kept) else datasets.read(experiment)


class Checker:
    """Refuses a bad value now, and not in its run's turn, and inputs unlike the stored runs'."""

    def __init__(self, stored: Stored, datasets: Datasets, allowed: bool) -> None:
        self._stored, self._datasets, self._allowed = stored, datasets, allowed
        self._prepared: dict[str, tuple[Experiment, Fingerprints]] = {}
        self._checked: dict[Path, bool] = {}
        self._firsts = {stem: own[0].experiment_as_run() for stem, own in stored.runs.items()}
        """The experiment of each stem's first run."""
        self._inputs = {stem: _inputs(experiment) for stem, experiment in self._firsts.items()}
        for own in stored.runs.values():
            metadata.check_objects(own[0].metadata(), datasets.objects, "sweep")

    def plans(self, spec: SweepSpec, rerun: Collection[str]) -> tuple[list[Plan], set[str]]:
        """Returns each candidate's plan, and the stems whose runs are to be set aside.

        Those are all of the arms in `rerun`, and any that has changed if that is allowed.
        """
        for candidate in spec.candidates:
            with _in_place_of(candidate, spec):
                self._check_settings(candidate)
        compared = {c.stem: self._change(c, spec) for c in spec.candidates if self._own(c)}
        changes = {stem: change for stem, (change, _) in compared.items() if change}
        arms = {stem: self._stored.arm(stem) for stem in self._stored.runs}
        arms |= {c.stem: c.arm for c in spec.candidates if c.stem in arms}
        unfinished = self._stored.manifest.rerunning
        redone = {arm for arm in rerun if arm not in unfinished}
        redone |= {arms[stem] for stem in changes if arms[stem] in rerun}
        stale = {stem for stem, arm in arms.items() if arm in redone}
        if refused := {stem: change for stem, change in changes.items() if stem not in stale}:
            self._allow_changes(refused, arms, rerun)
        stale |= changes.keys()

        unnamed = {
            stem: arm
            for stem, arm in arms.items()
            if stem not in stale and stem not in compared and self._stays(stem, spec)
        }
        plans = []
        for candidate in spec.candidates:
            if candidate.stem in compared and candidate.stem not in stale:
                plans.append(self._stored_plan(candidate, compared[candidate.stem][1]))
            else:
                with _in_place_of(candidate, spec):
                    plans.append(self._new_plan(candidate, spec.seeds[0], unnamed))
        return plans, stale

    def _own(self, candidate: Candidate) -> list[RunFolder]:
        return self._stored.runs.get(candidate.stem, [])

    def _stays(self, stem: str, spec: SweepSpec) -> bool:
        """Returns whether stored runs that the sweep doesn't name are still part of the study."""
        names = {folder.path.name for folder in self._stored.runs[stem]}
        return not spec.is_whole and not names <= {*self._stored.manifest.dropped}

    def _check_settings(self, candidate: Candidate) -> None:
        if not self._own(candidate):
            given = self._datasets.objects.named_in(candidate.experiment)
            check_choices(given)
            check_schedules(with_defaults(given))
        if candidate.experiment.local.lr == "auto":  # it is prepared as one with any other η
            experiment = with_defaults(candidate.experiment)
            with importable(experiment.code or Path.cwd()):
                algorithm = build_algorithm(experiment, self._datasets.objects.algorithm, False)
            compatibility.check(experiment, algorithm, build_attack(experiment.attack))
        check_factors(candidate.experiment)

    def _stored_plan(self, candidate: Candidate, now: Fingerprints) -> Plan:
        first = self._own(candidate)[0]
        return Plan(
            inherited=data_files.read(first).inherited(),
            implied=first.metadata()["implied_settings"],
            code=_of_code(now),
            accepted=True,
        )

    def _new_plan(self, candidate: Candidate, seed: int, unnamed: dict[str, str]) -> Plan:
        """Plans a candidate that has no run to keep.

        `unnamed` has the arms of the stems that stay in the study, and that no candidate checks.
        """
        experiment, own = candidate.seeded(seed), self._own(candidate)
        alike = [s for s, first in self._firsts.items() if _sources(first) == _sources(experiment)]
        like = next(iter(own or (self._stored.runs[stem][0] for stem in alike)), None)
        plan = Plan(data_files.read(like).inherited() if like else None, implied=[], code={})
        prepared, now = self._prepare_new(experiment, plan)
        if like:
            self._check_files_of(like)
        if like and not own:
            inputs = _inputs(prepared)
            peers = {unnamed[s]: s for s in alike if s in unnamed and self._inputs[s] == inputs}
            for arm, stem in peers.items():
                self._check_beside(candidate, plan, stem, arm)
        return replace(plan, code=_of_code(now))

    def _check_beside(self, candidate: Candidate, plan: Plan, stem: str, arm: str) -> None:
        """Refuses a new candidate if what it shares with a stem's runs has changed since."""
        peer = self._stored.runs[stem][0]
        now = self._prepare_new(candidate.seeded(self._firsts[stem].seed), plan)[1]
        if self._check_files_of(peer):  # an algorithm may hold examples out, as FedDF does
            now = now | {"data": peer.metadata()["fingerprints"]["data"]}
        if not (change := _changed_inputs(peer, now)):
            return
        if arm == candidate.arm:
            self._allow_changes({stem: Change(change, peer)}, {stem: arm}, ())
        elif not self._allowed:
            raise InputError(
                f"Arm {candidate.arm} is new, and {change} has changed since {peer.path} was run. "
                "To compare them regardless, pass `allow_changes=True`. Or choose another `out`"
            )

    def _check_files_of(self, folder: RunFolder) -> bool:
        """Refuses files that have changed since a stored run read them.

        Returns whether it could tell, as a dropped arm's code may be gone.
        """
        if folder.path not in self._checked:
            try:
                now = self._prepare_stored(_uncounted(folder.experiment_as_run()), folder)
            except (InputError, UserCodeError):
                self._checked[folder.path] = False
            else:
                _changed_inputs(folder, now)
                self._checked[folder.path] = True
        return self._checked[folder.path]

    def _allow_changes(
        self, changes: dict[str, Change], arms: dict[str, str], rerun: Collection[str]
    ) -> None:
        """Refuses these stems' changes, with a line for each arm's, unless they are allowed."""
        if self._allowed:
            return
        lines: dict[tuple[str, str], str] = {}
        for stem, (what, since) in changes.items():
            line = f"Arm {arms[stem]}: {what} has changed since {since.path} was run."
            lines.setdefault((arms[stem], what), line)
        names = json.dumps([*dict.fromkeys([*rerun, *(a for a, _ in lines)])], ensure_ascii=False)
        advice = (
            "Results from before and after are never pooled. To set aside all the runs of these "
            f"arms and run them again, pass `rerun={names}`\nTo do so with only the runs that "
            "have changed, pass `allow_changes=True`. Or choose another `out`"
        )
        raise InputError("\n".join([*lines.values(), advice]))

    def _change(self, candidate: Candidate, spec: SweepSpec) -> tuple[Change | None, Fingerprints]:
        """Names any change since a candidate's runs were stored, and fingerprints it as it is."""
        now: Fingerprints = {}
        for folder in (own := self._own(candidate)):
            change, asked = self._stored.compare(folder, candidate)
            if change:
                return Change(change, folder), now
            if not now:  # one seed's run stands for the others
                now = self._prepare_stored(_uncounted(asked), folder)
                if change := _changed_inputs(folder, now):
                    return Change(change, folder), now
            was = folder.metadata()["fingerprints"]
            if metadata.differs(was, now, "topology"):
                return Change("topology.path", folder), now
            if change := first_edit(was, now):
                return Change(change, folder), now
        if has_own_readers(data_files.read(own[0]).inherited()):
            manifest = self._stored.manifest
            in_full = own[0].path.name in manifest.chosen() or not manifest.best
            wanted = {*map(candidate.folder, spec.seeds if in_full else spec.tuning_seeds)}
            if wanted - {folder.path.name for folder in own} and now["unlike_format_1"]:
                return Change(now["unlike_format_1"], own[0]), now
        return None, now

    def _prepare_new(self, experiment: Experiment, plan: Plan) -> tuple[Experiment, Fingerprints]:
        if (key := experiment.model_dump_json(exclude=_FACTORS)) not in self._prepared:
            data = shared_data(experiment, self._datasets, plan.inherited)
            setup = assemble(experiment, self._datasets.objects, data, plan.inherited)
            setup = setup if setup.is_large else setup.examined()  # or else its runs' workers do
            found = metadata.fingerprints(setup, self._datasets.objects)
            self._prepared[key] = setup.experiment, found
        return self._prepared[key]

    def _prepare_stored(self, experiment: Experiment, folder: RunFolder) -> Fingerprints:
        if (key := f"stored {experiment.model_dump_json(exclude=_FACTORS)}") not in self._prepared:
            # Its stored indices would hide a change to who holds what, which new seeds would see.
            readers = StoredData(readers=data_files.read(folder).readers)
            seeds = PrivacySeeds(**folder.metadata()["privacy_seeds"])
            data = shared_data(experiment, self._datasets, readers)
            setup = assemble(experiment, self._datasets.objects, data, readers, seeds)
            if has_own_readers(readers) or not setup.is_large:
                setup = setup.examined()
            found = metadata.fingerprints(setup, self._datasets.objects)
            found["unlike_format_1"] = _corrected(setup)
            self._prepared[key] = setup.experiment, found
        return self._prepared[key][1]


def _in_place_of(candidate: Candidate, spec: SweepSpec) -> AbstractContextManager[None]:
    """Adds the arm and the scenario to an error, in a sweep that names them."""
    arm, scenario = candidate.label.cell
    place = f"This is in the arm {arm}{f', in the scenario {scenario}' if scenario else ''}."
    return advised(place if spec.is_whole else "")


def _corrected(setup: Setup) -> str | None:
    """Names what a new seed would do otherwise than a stored run of an earlier release."""
    corrections = {
        "what a private run may take from its training examples": setup.experiment.privacy.protects,
        "how accuracy counts an example's targets": "accuracy" in setup.problem.metrics
        and (setup.problem.data.by_position or setup.problem.data.train.form.padded_targets),
        "the bill for constant buffers": setup.problem.shared_buffers.keys()
        - {*setup.plan.info.moving_buffers},
    }
    return next((what for what, applies in corrections.items() if applies), None)


def _of_code(fingerprints: Fingerprints) -> Fingerprints:
    return {key: fingerprints[key] for key in ("code", "definitions")}


def _sources(experiment: Experiment) -> tuple[object, ...]:
    data = experiment.data
    return data.source, data.path, data.test_path, experiment.partition.path


def _uncounted(experiment: Experiment) -> Experiment:
    """Leaves the number of clients open where the files decide it, since they may have changed."""
    counted = (
        experiment.partition.kind in ("natural", "file") and experiment.data.source != "synthetic"
    )
    return experiment.override({"partition.clients": None}) if counted else experiment


def _inputs(experiment: Experiment) -> str:
    settings = _uncounted(experiment).model_dump_json(
        include=_INPUTS, exclude={"partition": {"seed"}}
    )
    return f"{settings}{experiment.evaluation.by_client}"


def _changed_inputs(folder: RunFolder, now: Fingerprints) -> str | None:
    """Refuses other data or first weights than a stored run's, and names any other change."""
    was = folder.metadata()["fingerprints"]
    for key, what in _FIXED.items():
        if metadata.differs(was, now, key):
            raise InputError(
                f"{what} has changed since {folder.path} was run. For other data, choose "
                "another `out`"
            )
    changed = (what for key, what in _OF_THE_PROBLEM.items() if metadata.differs(was, now, key))
    return first_edit(was, now) or next(changed, None)
