"""sweep.json: which runs a sweep has planned, and which it has chosen."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from auxfed.storage import files
from auxfed.storage.folder import FORMAT_VERSION, read_versioned

NAME = "sweep.json"


@dataclass
class Manifest:
    """The content of sweep.json."""

    runs: dict[str, str] = field(default_factory=dict)
    """Each run's folder, with a fingerprint of the settings that decide its result."""
    best: dict[str, list[str]] = field(default_factory=dict)
    """For each arm, the runs of the settings that did best on the validation split."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (folder / NAME).is_file():
            return None
        values = read_versioned(folder / NAME)
        return cls(values["runs"], values["best"])

    def write(self, folder: Path) -> None:
        values = {"format_version": FORMAT_VERSION, **asdict(self)}
        files.write_text(folder / NAME, json.dumps(values, indent=2, ensure_ascii=False) + "\n")
