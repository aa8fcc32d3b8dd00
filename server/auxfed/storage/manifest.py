"""sweep.json: which runs a sweep has planned, what each stands for, and which it has chosen."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from auxfed import migrate
from auxfed.config.stored import FORMAT_VERSION, METADATA, read_versioned
from auxfed.storage import files
from auxfed_common.errors import reading

NAME = "sweep.json"
_SEED = ",seed="


def run_name(stem: str, seed: int) -> str:
    """Returns the name of a run's folder. The runs of one stem differ only in their seed."""
    return f"{stem}{_SEED}{seed}"


def stem_of(name: str) -> str:
    return name.rpartition(_SEED)[0]


def seed_of(name: str) -> int:
    return int(name.rpartition(_SEED)[2])


@dataclass(frozen=True)
class Label:
    """The place of one combination of settings in a sweep."""

    arm: str
    scenario: str
    """It is empty in a sweep without scenarios."""
    problem: dict[str, Any]
    """The values of a grid that made the scenario."""
    tuned: dict[str, Any]
    """The values that set it apart from the arm's other combinations in that scenario."""

    @property
    def cell(self) -> tuple[str, str]:
        """Its arm and its scenario. The combinations of one cell are rivals."""
        return self.arm, self.scenario


@dataclass
class Manifest:
    """The content of sweep.json."""

    runs: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """Each run's folder, with the settings that it was given, if they are known."""
    best: dict[str, list[str]] = field(default_factory=dict)
    """For each arm, the runs of the settings that did best on validation in their scenarios."""
    labels: dict[str, Label] = field(default_factory=dict)
    """By stem. Without one, as in a Flower app's sweep, a run's own settings say what it is."""
    dropped: list[str] = field(default_factory=list)
    """The stored runs that the sweep no longer names."""
    rerunning: list[str] = field(default_factory=list)
    """The arms whose runs `rerun` has set aside, until a command has run them again."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (folder / NAME).is_file():
            return None
        values, outdated = read_versioned(folder / NAME)
        with reading(folder / NAME):
            manifest = cls(**(migrate.upgrade_manifest(values) if outdated else values))
            stored: dict[str, Any] = manifest.labels
            manifest.labels = {stem: Label(**each) for stem, each in stored.items()}
        return manifest

    def write(self, folder: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **asdict(self)}
        files.write_text(folder / NAME, json.dumps(values, indent=2, ensure_ascii=False) + "\n")

    def chosen(self) -> set[str]:
        """Returns the runs that have their arm's best settings."""
        return {name for names in self.best.values() for name in names}

    def unchoose(self, names: Collection[str]) -> None:
        """Takes these runs from among the best."""
        best = {arm: [n for n in own if n not in names] for arm, own in self.best.items()}
        self.best = {arm: own for arm, own in best.items() if own}

    def forget(self, names: Collection[str]) -> None:
        """Takes out runs that aren't in the sweep's folder."""
        self.runs = {name: given for name, given in self.runs.items() if name not in names}
        self.dropped = [name for name in self.dropped if name not in names]
        stems = {*map(stem_of, self.runs)}
        self.labels = {stem: label for stem, label in self.labels.items() if stem in stems}
        self.unchoose(names)

    def take_in_strays(self, folder: Path) -> None:
        """Lists as dropped any run that was moved into the folder, so that it is checked."""
        for path in sorted(folder.glob(f"*{_SEED}*/{METADATA}")):
            name = path.parent.name
            if name not in self.runs and name.rpartition(_SEED)[2].isdecimal():
                self.runs[name] = None
                self.dropped.append(name)

    def forget_unbegun(self, folder: Path) -> None:
        """Takes out the runs that an earlier command planned, and never began."""
        self.forget({name for name in self.runs if not (folder / name / METADATA).exists()})
