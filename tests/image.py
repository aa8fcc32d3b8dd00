"""The files that `docker build` would put in the image, found without a Docker engine."""

import os
import re
import shutil
from pathlib import Path, PurePosixPath

from support import ROOT


def build_context():
    """Yields the checkout's files that .dockerignore admits. The last rule that matches decides."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    rules = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def matches(rule, path):
        parts = re.split(r"(\*\*/?|\*|\?)", rule.lstrip("!").strip("/"))
        pattern = "".join(wildcards.get(part) or re.escape(part) for part in parts)
        return re.fullmatch(f"{pattern}(/.*)?", path.as_posix())  # a folder's rule covers its files

    def is_admitted(path):
        return next((rule[0] == "!" for rule in rules[::-1] if matches(rule, path)), True)

    for folder, subfolders, names in os.walk(ROOT):
        here = Path(folder).relative_to(ROOT)
        subfolders[:] = [
            name
            for name in subfolders
            if is_admitted(here / name) or any(r.startswith(f"!{here / name}/") for r in rules)
        ]
        yield from (here / name for name in names if is_admitted(here / name))


def build(root):
    """Follows the Dockerfile's COPY lines into `root`. Returns its working folder and its ENV."""
    context, workdir, environment = [*build_context()], PurePosixPath("/"), {}
    for line in (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ").splitlines():
        match line.split():
            case ["WORKDIR", folder]:
                workdir /= folder
            case ["ENV", *pairs]:
                environment |= dict(pair.split("=", 1) for pair in pairs)
            case ["COPY", *sources, target]:
                for source in map(Path, sources):
                    files = [file for file in context if file.is_relative_to(source)]
                    assert files, f"COPY {source}: it isn't in the build context"
                    for file in files:
                        inside = file.name if file == source else file.relative_to(source)
                        copy = root / (workdir / target).relative_to("/") / inside
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(ROOT / file, copy)
    return root / workdir.relative_to("/"), environment
