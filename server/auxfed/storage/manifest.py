"""sweep.json: which runs a sweep has planned, and which it has chosen."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from auxfed import migrate
from auxfed.config.stored import FORMAT_VERSION, read_versioned
from auxfed.storage import files

NAME = "sweep.json"


@dataclass
class Manifest:
    """The content of sweep.json."""

    runs: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """Each run's folder, with the settings that it was given, if they are known."""
    best: dict[str, list[str]] = field(default_factory=dict)
    """For each arm, the runs of the settings that did best on the validation split."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (folder / NAME).is_file():
            return None
        values, outdated = read_versioned(folder / NAME)
        values = migrate.upgrade_manifest(values) if outdated else values
        return cls(values["runs"], values["best"])

    def write(self, folder: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **asdict(self)}
        files.write_text(folder / NAME, json.dumps(values, indent=2, ensure_ascii=False) + "\n")
