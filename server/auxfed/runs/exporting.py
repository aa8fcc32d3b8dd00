"""Writes a stored run's models as safetensors files."""

from pathlib import Path

from auxfed.preparation.data import Objects
from auxfed.runs.loading import load
from auxfed.storage import files, model_files
from auxfed.storage.folder import RunFolder
from auxfed_common.errors import advised


def export(folder: RunFolder, out: Path, clients: list[str], best: bool) -> int:
    """Writes the named clients' models, or else all the distinct ones. Returns how many."""
    result = load(folder, Objects())
    numbers = [result._roster.number(name) for name in clients]
    with advised(f"The global model is in {folder.model_file}, once the run has ended"):
        personal = result._models.personal
    if not clients and personal:
        numbers = [*range(result._roster.count)]
    names: dict[str, int | None] = {f"client-{number}": number for number in numbers}
    names = names or {"model": None}
    notes = model_files.read(folder.model_file)[1] if folder.model_file.exists() else {}
    RunFolder(out).check_unused()
    for name, number in names.items():
        content = model_files.of_model(result.weights(number, best), notes)
        out.mkdir(parents=True, exist_ok=True)
        files.write(out / f"{name}.safetensors", content)
    return len(names)
