"""What a sweep checks first: that each of its runs can start, and is like those already stored."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from auxfed.config.choices import check_choices, check_schedules
from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment
from auxfed.config.reading import flatten
from auxfed.config.resuming import first_change, with_choices_of, with_implied
from auxfed.preparation import compatibility
from auxfed.preparation.algorithm import build_algorithm
from auxfed.preparation.checks import check_factors
from auxfed.preparation.data import Datasets
from auxfed.preparation.pipeline import build_attack
from auxfed.preparation.setup import Setup, assemble
from auxfed.runs import metadata
from auxfed.storage import data_files
from auxfed.storage.folder import RunFolder
from auxfed.storage.manifest import Manifest
from auxfed.sweeps.spec import Candidate, SweepSpec, stem_of
from auxfed_client.data.examples import Data
from auxfed_client.data.stored import StoredData
from auxfed_client.randomness import PrivacySeeds
from auxfed_common.definitions import first_edit
from auxfed_common.errors import InputError, UserCodeError
from auxfed_common.settings.base import Affects
from auxfed_common.usercode import importable

_INPUTS = {"data", "partition", "model", "loss", "dtype", "target", "system"}
"""The settings that decide what a run makes of its files."""
_FACTORS: Any = {"outer": True, "local": {"lr"}, "algorithm": {"a", "mu", "beta", "form"}}
"""Runs that differ only in these need preparing only once."""
_FIXED = {"data": "The data, or who holds it,", "weights": "model.weights", "trace": "system.trace"}
_OF_THE_PROBLEM = {
    **dict.fromkeys(("model", "frozen"), "the model's shape or a frozen weight"),
    "layers": "a layer of the model",
    "start": "the first model, which a function would make from the seed,",
    "loss": "the loss",
    "algorithm": "an attribute of the algorithm",
}
_DECISIVE = tuple(set(Affects) - {Affects.NOTHING})

Fingerprints = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """How a candidate's new runs are made, so that they are like the sweep's stored ones."""

    inherited: StoredData | None
    implied: list[dict[str, Any]]
    """The settings that stand for what the release of its stored runs did unasked."""
    code: Fingerprints
    stale: list[RunFolder]
    """Its stored runs, if they were made with other settings or code."""
    accepted: bool = False
    """Whether it has stored runs that stand."""


def given_settings(experiment: Experiment) -> dict[str, Any]:
    """Returns what sweep.json keeps of a run: not the defaults, to which a release may add."""
    idle = {leaf.key for leaf in experiment.leaves() if leaf.affects is Affects.NOTHING}
    given = flatten(experiment.model_dump(mode="json", exclude_defaults=True))
    return {key: value for key, value in given if key not in idle}


def has_own_readers(kept: StoredData | None) -> bool:
    """Returns whether a run reads its data as an earlier release did."""
    return bool(kept and kept.readers.name)


def shared_data(experiment: Experiment, datasets: Datasets, kept: StoredData | None) -> Data | None:
    """Returns the sweep's one reading of the data, unless this run has readers of its own."""
    return None if has_own_readers(kept) else datasets.read(experiment)


class Checker:
    """Refuses a bad value now, and not in its run's turn, and inputs unlike the stored runs'."""

    def __init__(self, out: Path, manifest: Manifest, datasets: Datasets, allowed: bool) -> None:
        self._manifest, self._datasets, self._allowed = manifest, datasets, allowed
        self._stored: dict[str, list[RunFolder]] = defaultdict(list)
        self._peers: dict[object, dict[str, RunFolder]] = defaultdict(dict)
        """A stored run for each set of sources, and for each setting of the inputs."""
        self._prepared: dict[str, tuple[Experiment, Fingerprints]] = {}
        for folder in (RunFolder(out / name) for name in manifest.runs):
            if folder.metadata_file.exists():
                metadata.check_objects(folder.metadata(), datasets.objects, "sweep")
                self._stored[stem_of(folder.path.name)].append(folder)
                experiment = folder.experiment_as_run()
                self._peers[_sources(experiment)].setdefault(_inputs(experiment), folder)

    def plans(self, spec: SweepSpec) -> dict[str, Plan]:
        """Returns each candidate's plan, by its `stem`."""
        for candidate in spec.candidates:
            if not self._stored[candidate.stem]:
                given = self._datasets.objects.named_in(candidate.experiment)
                check_choices(given)
                check_schedules(with_defaults(given))
            if candidate.experiment.local.lr == "auto":  # it is prepared as one with any other η
                experiment = with_defaults(candidate.experiment)
                with importable(experiment.code or Path.cwd()):
                    algorithm = build_algorithm(experiment, self._datasets.objects.algorithm, False)
                compatibility.check(experiment, algorithm, build_attack(experiment.attack))
            check_factors(candidate.experiment)
        return {each.stem: self._plan(each, spec) for each in spec.candidates}

    def _plan(self, candidate: Candidate, spec: SweepSpec) -> Plan:
        own, experiment = self._stored[candidate.stem], candidate.seeded(spec.seeds[0])
        peers = self._peers[_sources(experiment)]
        like = next(iter(own or peers.values()), None)
        plan = Plan(
            inherited=data_files.read(like).inherited() if like else None,
            implied=own[0].metadata()["implied_settings"] if own else [],
            code={},
            stale=[],
        )
        if own:
            change, now = self._change(candidate, own)
            if not change and has_own_readers(plan.inherited):
                chosen = any(own[0].path.name in names for names in self._manifest.best.values())
                seeds = spec.seeds if chosen or not self._manifest.best else spec.tuning_seeds
                if {*map(candidate.folder, seeds)} - {folder.path.name for folder in own}:
                    change = now["unlike_format_1"]
            if not change:
                return replace(plan, code=_of_code(now), accepted=True)
            self._allow(
                f"Arm {candidate.arm}: {change} has changed since {own[0].path} was run. Results "
                "from before and after are never pooled. To set its runs aside and run them again"
            )
            plan = replace(plan, implied=[], stale=own)
        prepared, now = self._prepare_new(experiment, plan)
        if (peer := peers.get(_inputs(prepared))) and not own:
            theirs = candidate.seeded(peer.experiment_as_run().seed)
            if change := _changed_inputs(peer, self._prepare_new(theirs, plan)[1]):
                self._allow(
                    f"Arm {candidate.arm} is new, and {change} has changed since {peer.path} was "
                    "run. To compare them regardless"
                )
        elif like and not own:
            self._check_files_of(like)
        return replace(plan, code=_of_code(now))

    def _check_files_of(self, folder: RunFolder) -> None:
        """Refuses files that have changed since a stored run read them, if it can still be made."""
        try:
            now = self._prepare_stored(_uncounted(folder.experiment_as_run()), folder)
        except (InputError, UserCodeError):  # a dropped arm's code may be gone
            return
        _changed_inputs(folder, now)

    def _allow(self, refusal: str) -> None:
        if not self._allowed:
            raise InputError(f"{refusal}, pass `allow_changes=True`. Or choose another `out`")

    def _change(
        self, candidate: Candidate, own: list[RunFolder]
    ) -> tuple[str | None, Fingerprints]:
        """Names any change since a candidate's runs were stored, and fingerprints it as it is."""
        now: Fingerprints = {}
        for folder in own:
            stored, about = folder.experiment_as_run(), folder.metadata()
            asked = candidate.seeded(stored.seed)
            was, given = self._manifest.runs[folder.path.name], given_settings(asked)
            for key in (k for k in was | given if was.get(k) != given.get(k)) if was else ():
                return key, now
            asked = with_choices_of(stored, with_implied(asked, about["implied_settings"]))
            if change := first_change(stored, asked, *_DECISIVE):
                return change, now
            if not now:  # one seed's run stands for the others
                now = self._prepare_stored(_uncounted(asked), folder)
                if change := _changed_inputs(folder, now):
                    return change, now
            if metadata.differs(about["fingerprints"], now, "topology"):
                return "topology.path", now
            if change := first_edit(about["fingerprints"], now):
                return change, now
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
