"""Writes a stored run's models, as safetensors files or as Hugging Face's folders."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from auxfed.preparation.data import Objects
from auxfed.runs import hugging_face
from auxfed.runs.loading import load
from auxfed.storage import files, model_files, spent_privacy
from auxfed.storage.folder import RunFolder
from auxfed_common.errors import InputError, advised


def export(
    folder: RunFolder, out: Path, clients: list[str], best: bool, hf: bool, merge: bool
) -> int:
    """Writes the named clients' models, or else all the distinct ones. Returns how many.

    For a graph the default is the nodes' mean model.
    """
    if merge and not hf:
        raise InputError("--merge: it is for --format hf")
    result = load(folder, Objects())
    numbers = [result._roster.number(name) for name in clients]
    with advised(f"The global model is in {folder.model_file}, once the run has ended"):
        personal = result._models.personal
    if not clients and personal and not result.experiment.topology.is_graph:
        numbers = [*range(result._roster.count)]
    names: dict[str, int | None] = {f"client-{number}": number for number in numbers}
    names = names or {"model": None}
    notes = model_files.read(folder.model_file)[1] if folder.model_file.exists() else {}
    RunFolder(out).check_unused()
    if hf and "model" in (about := folder.metadata())["objects"]:
        raise InputError(
            "--format hf: the run's model was passed as an object. Give that to auxfed.load, and "
            "call save_pretrained on the result's model"
        )
    for name, number in names.items():
        if hf:
            tokenizer = hugging_face.tokenizer_of(
                result.experiment, about["fingerprints"]["tokenizer"]
            )
            save = partial(
                hugging_face.save, result._models.model(number, best), tokenizer, merge=merge
            )
            _write_folder(save, notes, (out if len(names) == 1 else out / name).absolute())
            continue
        content = model_files.of_model(result.weights(number, best), notes)
        out.mkdir(parents=True, exist_ok=True)
        files.write(out / f"{name}.safetensors", content)
    return len(names)


def _write_folder(save: Callable[[Path], None], notes: dict[str, str], out: Path) -> None:
    """Writes beside `out`, and moves the files there once all are whole."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as parent:
        save(written := Path(parent, "model"))
        files.write_text(written / spent_privacy.NOTES, json.dumps(notes))
        out.mkdir(exist_ok=True)
        for file in written.iterdir():
            file.rename(out / file.name)
