"""The files in a run's folder that say how its data was read and divided.

A damaged one is made again from the data, whose fingerprint then shows whether that gave the same.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from auxfed.migrate.readers import READERS
from auxfed.storage import files
from auxfed.storage.folder import RunFolder
from auxfed_client.data.arrays import Array
from auxfed_client.data.examples import Encoding, digest_each
from auxfed_client.data.readers import Readers
from auxfed_client.data.stored import StoredData

log = logging.getLogger("auxfed")

_INPUTS, _PARTITION = "inputs.json", "partition.safetensors"


def write(folder: RunFolder, stored: StoredData) -> None:
    """Writes the files that the folder lacks, or has damaged."""
    inputs, partition = folder.path / _INPUTS, folder.path / _PARTITION
    readers = {"readers": stored.readers.name} if stored.readers.name else {}
    if (stored.encoding != Encoding() or readers) and _read_inputs(inputs) is None:
        text = json.dumps(asdict(stored.encoding) | readers, ensure_ascii=False)
        files.write_text(inputs, text + "\n")
    if _read_choices(partition) is None:
        files.write_bytes(partition, save({**stored.choices}, {"digest": _digest(stored.choices)}))


def read(folder: RunFolder) -> StoredData:
    inputs, partition = folder.path / _INPUTS, folder.path / _PARTITION
    stored, choices = _read_inputs(inputs), _read_choices(partition)
    for path, content in {inputs: stored, partition: choices}.items():
        if content is None and path.exists():
            log.warning("%s is damaged, so it is made again from the data.", path)
    run, stored = folder.metadata(), stored or StoredData()
    moments = {name: np.array(values) for name, values in run.get("data_moments", {}).items()}
    readers = (
        READERS[run["data_readers"]](guarded=False) if "data_readers" in run else stored.readers
    )
    return replace(stored, choices=moments | (choices or {}), readers=readers)


def _read_inputs(path: Path) -> StoredData | None:
    try:
        values = json.loads(path.read_bytes())
        readers = READERS[values.pop("readers")]() if "readers" in values else Readers()
        return StoredData(TypeAdapter(Encoding).validate_python(values), readers=readers)
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None


def _read_choices(path: Path) -> dict[str, Array] | None:
    try:
        with safe_open(path, "np") as file:
            choices = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return choices if file.metadata() == {"digest": _digest(choices)} else None
    except (FileNotFoundError, SafetensorError):
        return None


def _digest(choices: Mapping[str, Array]) -> str:
    return digest_each(part for name in sorted(choices) for part in (name, choices[name]))
