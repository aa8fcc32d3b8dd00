"""The runs that a sweep's folder holds, and which of them each candidate already has.

Runs are found by their settings and not by their names. So a renamed arm keeps its runs, and so
does a value whose key has since gained others.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from auxfed.config.experiment import Experiment
from auxfed.config.reading import flatten
from auxfed.config.resuming import first_change, with_choices_of, with_implied
from auxfed.storage.folder import RunFolder
from auxfed.storage.manifest import Manifest, stem_of
from auxfed.sweeps.spec import Candidate, SweepSpec
from auxfed_common.settings.base import Affects

_DECISIVE = tuple(set(Affects) - {Affects.NOTHING})


def given_settings(experiment: Experiment) -> dict[str, Any]:
    """Returns what sweep.json keeps of a run: not the defaults, to which a release may add."""
    idle = {leaf.key for leaf in experiment.leaves() if leaf.affects is Affects.NOTHING}
    given = flatten(experiment.model_dump(mode="json", exclude_defaults=True))
    return {key: value for key, value in given if key not in idle}


class Stored:
    """A sweep's runs that have begun."""

    def __init__(self, out: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        self.runs: dict[str, list[RunFolder]] = {}
        """By stem."""
        self._by_settings: dict[str | None, list[str]] = defaultdict(list)
        """The stems, by `_key`. Those whose given settings aren't known are under None."""
        manifest.take_in_strays(out)
        for name, given in manifest.runs.items():
            if (folder := RunFolder(out / name)).metadata_file.exists():
                if (stem := stem_of(name)) not in self.runs:
                    self._by_settings[None if given is None else _key(given)].append(stem)
                self.runs.setdefault(stem, []).append(folder)

    def arm(self, stem: str) -> str:
        """Returns the arm that a stem's runs last belonged to."""
        label = self.manifest.labels.get(stem)
        return label.arm if label else str(self.runs[stem][0].experiment().monitor.name)

    def compare(self, folder: RunFolder, candidate: Candidate) -> tuple[str | None, Experiment]:
        """Names a setting in which a candidate differs from a stored run.

        It also returns the candidate's experiment, with what that run chose when it started.
        """
        stored = folder.experiment_as_run()
        asked = candidate.seeded(stored.seed)
        if (was := self.manifest.runs[folder.path.name]) is not None:
            given = given_settings(asked)
            if key := next((k for k in was | given if was.get(k) != given.get(k)), None):
                return key, asked
        asked = with_choices_of(stored, with_implied(asked, folder.metadata()["implied_settings"]))
        return first_change(stored, asked, *_DECISIVE), asked

    def placed(self, spec: SweepSpec) -> SweepSpec:
        """Gives each candidate the stem of its stored runs, or else one that no other has."""
        stems: dict[str, str] = {}
        """By the stem that the candidate came with."""
        free = dict.fromkeys(self.runs)
        for search in (self._unchanged, self._renamed, self._edited):
            for candidate in (each for each in spec.candidates if each.stem not in stems):
                if stem := next(search(candidate, free), None):
                    stems[candidate.stem] = stem
                    del free[stem]
        stored = {stem.lower() for stem in self.runs}  # some file systems ignore the case
        taken = stored | {candidate.stem.lower() for candidate in spec.candidates}
        for candidate in spec.candidates:
            if candidate.stem not in stems and candidate.stem.lower() in stored:
                numbered = (f"{candidate.stem}-{number}" for number in count(2))
                stems[candidate.stem] = next(s for s in numbered if s.lower() not in taken)
        candidates = [replace(c, stem=stems.get(c.stem, c.stem)) for c in spec.candidates]
        return replace(spec, candidates=candidates)

    def renewed(self, placed: SweepSpec, asked: SweepSpec, stale: Collection[str]) -> SweepSpec:
        """Gives a candidate whose runs are set aside its own stem back, if that is free."""
        stems = chain(self.runs, (candidate.stem for candidate in placed.candidates))
        taken = {stem.lower() for stem in stems}
        candidates = [
            own if now.stem in stale and own.stem.lower() not in taken else now
            for now, own in zip(placed.candidates, asked.candidates, strict=True)
        ]
        return replace(placed, candidates=candidates)

    def _unchanged(self, candidate: Candidate, free: dict[str, None]) -> Iterator[str]:
        """Yields the stems that have the candidate's settings, and had its place or its name."""
        for stem in self._edited(candidate, free):
            if not self.compare(self.runs[stem][0], candidate)[0]:
                yield stem

    def _renamed(self, candidate: Candidate, free: dict[str, None]) -> Iterator[str]:
        """Yields the stems that have the candidate's settings, those of its own arm first."""
        stems = [*self._by_settings[_key(given_settings(candidate.experiment))]]
        if not candidate.label.scenario:  # `compare` alone can't tell a default from a choice
            unknown = (stem for stem in self._by_settings[None] if stem in free)
            stems += [stem for stem in unknown if self.arm(stem) == candidate.arm]
        for stem in sorted(stems, key=lambda stem: self.arm(stem) != candidate.arm):
            if stem in free and self._has_its_values(self.runs[stem][0], candidate):
                yield stem

    def _has_its_values(self, folder: RunFolder, candidate: Candidate) -> bool:
        """A tuned key counts even if it affects only what is saved, as `model.save` does."""
        stored, asked = (
            {leaf.key: leaf.value for leaf in each.leaves() if leaf.affects is Affects.NOTHING}
            for each in (folder.experiment(), candidate.experiment)
        )
        tuned = dict(flatten(candidate.label.tuned)).keys() & asked
        is_alike = all(stored[key] == asked[key] for key in tuned)
        return is_alike and not self.compare(folder, candidate)[0]

    def _edited(self, candidate: Candidate, free: dict[str, None]) -> Iterator[str]:
        """Yields the stems that had the candidate's place in the sweep, or have its name."""
        placed = (stem for stem in free if self.manifest.labels.get(stem) == candidate.label)
        is_named = candidate.stem in free and self.arm(candidate.stem) == candidate.arm
        kept = (stem for stem in placed if not self._is_dropped(stem))
        return chain(kept, [candidate.stem] if is_named else [])

    def _is_dropped(self, stem: str) -> bool:
        return all(folder.path.name in self.manifest.dropped for folder in self.runs[stem])


def _key(given: dict[str, Any]) -> str:
    return json.dumps({key: value for key, value in given.items() if key != "seed"}, sort_keys=True)
