"""Keeps sweep.json in step with the sweep, so that a folder says what it holds at any moment."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from auxfed import signals
from auxfed.config.problem_keys import problem_of
from auxfed.storage.folder import ENDED, RunFolder
from auxfed.storage.manifest import Label, Manifest, stem_of
from auxfed.sweeps.spec import SweepSpec
from auxfed.sweeps.stored import Stored, given_settings

Tell = Callable[[str], object]


def is_over(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metadata_file.exists() and folder.metadata()["status"] in ENDED


def set_aside(stale: list[RunFolder], out: Path, manifest: Manifest, tell: Tell) -> None:
    """Moves runs out of the sweep, into a new folder inside its own."""
    if not stale:
        return
    with signals.deferred():
        kept = Path(tempfile.mkdtemp("", "replaced-", out))
        for run in stale:
            run.path.rename(kept / run.path.name)
        manifest.forget({run.path.name for run in stale})
        manifest.write(out)
    tell(f"{len(stale)} runs have been set aside, in {kept}")


def list_tuning(spec: SweepSpec, stored: Stored, out: Path, edited: Collection[str]) -> None:
    """Lists every candidate's tuning runs, and any that it has of the other seeds.

    Other stored runs are dropped if the sweep is the whole study, or their arm is among those
    `edited`. A cell has no best until `list_best` gives it one.
    """
    manifest = stored.manifest
    manifest.forget_unbegun(out)
    named = {}
    for candidate in spec.candidates:
        for seed in spec.seeds:
            if seed in spec.tuning_seeds or candidate.folder(seed) in manifest.runs:
                named[candidate.folder(seed)] = given_settings(candidate.seeded(seed))
    labels = {candidate.stem: candidate.label for candidate in spec.candidates}

    others = {name: stem_of(name) for name in manifest.runs if name not in named}
    unnamed = [name for name, stem in others.items() if stem not in labels]
    dropped = {*manifest.dropped, *(n for n in unnamed if stored.arm(others[n]) in edited)}
    manifest.dropped = [name for name in others if spec.is_whole or name in dropped]
    manifest.labels |= labels
    rivals = labels | earlier_rivals(spec, stored)
    manifest.unchoose({*named, *manifest.dropped, *(n for n in others if others[n] in rivals)})
    manifest.runs = (named if spec.is_whole else {}) | manifest.runs | named


def earlier_rivals(spec: SweepSpec, stored: Stored) -> dict[str, Label]:
    """Returns the stems that earlier commands ran in the sweep's cells, on the same problems."""
    manifest = stored.manifest
    problems = {c.label.cell: problem_of(given_settings(c.experiment)) for c in spec.candidates}
    own, dropped, found = {each.stem for each in spec.candidates}, {*manifest.dropped}, {}
    for name, given in manifest.runs.items():
        if name not in dropped and (stem := stem_of(name)) not in own:
            label = manifest.labels.get(stem) or Label(stored.arm(stem), "", {}, {})
            if label.cell in problems and (
                given is None or problem_of(given) == problems[label.cell]
            ):
                found[stem] = label
    return found
