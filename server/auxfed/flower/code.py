"""An app's source: the modules in its folder that its components import, at any time."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from auxfed.flower.project import Project
from auxfed_common.errors import OUR_PACKAGES, InputError
from auxfed_common.usercode import Bundle


def read(project: Project) -> Bundle:
    """Follows every `import` statement, in functions too, and takes each package whole."""
    folder, files, seen = project.folder, dict[str, bytes](), {"", *OUR_PACKAGES}
    waiting = [reference.partition(":")[0] for reference in (project.server, project.client)]
    while waiting:
        if (name := waiting.pop().partition(".")[0]) in seen:
            continue
        seen.add(name)
        for file in filter(Path.is_file, (folder / f"{name}.py", *(folder / name).rglob("*.py"))):
            source = files[file.relative_to(folder).as_posix()] = file.read_bytes()
            waiting += _imported(source)
    return Bundle(folder, dict(sorted(files.items())))


def fingerprints(code: Bundle) -> dict[str, str]:
    return {name: xxhash.xxh3_128_hexdigest(source) for name, source in code.files.items()}


def check_unedited(folder: Path, expected: Mapping[str, str]) -> None:
    """Refuses to import an app again, once it differs from what the command began with."""
    now = {name: (folder / name).read_bytes() for name in expected if (folder / name).is_file()}
    if edits := sorted(expected.items() - fingerprints(Bundle(folder, now)).items()):
        raise InputError(
            f"{folder / edits[0][0]} was edited while the app ran. Undo that, or go on with the "
            "edit by passing `allow_changes=True`"
        )


def _imported(source: bytes) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # importing it will say so
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module or ""
