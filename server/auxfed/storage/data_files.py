"""The files in a run's folder that say how its data was read and divided."""

import json
from dataclasses import asdict

from auxfed.storage import files
from auxfed.storage.folder import RunFolder
from auxfed_client.data.examples import Encoding
from auxfed_client.data.stored import StoredData


def write(folder: RunFolder, stored: StoredData) -> None:
    """Writes the files that the folder lacks."""
    path = folder.path / "inputs.json"
    if stored.encoding != Encoding() and not path.exists():
        files.write_text(path, json.dumps(asdict(stored.encoding), ensure_ascii=False) + "\n")


def read(folder: RunFolder) -> StoredData:
    path = folder.path / "inputs.json"
    return StoredData(Encoding(**json.loads(path.read_bytes()))) if path.exists() else StoredData()
