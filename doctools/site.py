"""Builds the manual's site with Sphinx, and fails on a link to a missing file or heading.

The pages are plain Markdown that links to the repository's files, as a git host shows it. So Sphinx
is given a copy with the same layout, in which each linked file and folder has become a page, and
the index's lists have become the navigation. `python -m doctools.site` writes build/manual.
"""

import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from pygments.lexers import find_lexer_class_for_filename
from sphinx.cmd.build import build_main

from doctools import ROOT, pages

_INDEX = "docs/index.md"
_UNLISTED = "---\norphan: true\nnosearch: true\n---\n"
_NOT_TEXT = (".svg", ".png", ".pdf", ".safetensors")
_REDIRECT = '<!doctype html><meta http-equiv="refresh" content="0; url=docs/index.html">\n'


def build(root: Path, out: Path) -> bool:
    """Builds the site of the repository at `root`. Returns whether Sphinx found nothing wrong."""
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        _stage(root.resolve(), source)
        options = ["--quiet", "--fail-on-warning", "--conf-dir", str(Path(__file__).parent)]
        status = build_main([*options, "--doctree-dir", f"{scratch}/trees", str(source), str(out)])
    (out / "index.html").write_text(_REDIRECT)
    return status == 0


def _stage(root: Path, source: Path) -> None:
    """Copies the pages and all that they link to, but leaves a broken link for Sphinx to name."""
    waiting, seen = [*root.glob("*.md"), *root.glob("docs/**/*.md")], set()
    while waiting:
        path = waiting.pop()
        if path in seen or not path.exists() or root not in path.parents:
            continue
        seen.add(path)
        name = path.relative_to(root).as_posix()
        copy = source / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            entries = [each for each in sorted(path.iterdir()) if each.name[0] not in "._"]
            waiting += entries
            items = (f"- [`{each.name}`]({path.name}/{each.name})\n" for each in entries)
            _write_unlisted(copy, name, "".join(items))
        elif path.suffix in _NOT_TEXT:
            shutil.copyfile(path, copy)
        elif path.suffix == ".md":
            waiting += (target for _, target in pages.links(path))
            copy.write_text(_page(path, name), encoding="utf-8")
        else:
            lexer = find_lexer_class_for_filename(path.name)
            language = lexer.aliases[0] if lexer and lexer.aliases else "text"
            _write_unlisted(copy, name, f"~~~~~{language}\n{path.read_text('utf-8')}\n~~~~~\n")


def _write_unlisted(copy: Path, title: str, body: str) -> None:
    """Writes NAME.md, to which MyST resolves a link to NAME."""
    Path(f"{copy}.md").write_text(f"{_UNLISTED}# `{title}`\n\n{body}", encoding="utf-8")


def _page(path: Path, name: str) -> str:
    text = path.read_text(encoding="utf-8")
    if name == _INDEX:
        return text + _navigation(path)
    is_listed = name.startswith("docs/") or name in ("CHANGELOG.md", "CONTRIBUTING.md")
    return text if is_listed else _UNLISTED + text


def _navigation(index: Path) -> str:
    """Returns a table of contents for each of the index's headings, with the pages linked there."""
    homes = {target: heading for heading, target in pages.links(index) if target.suffix == ".md"}
    groups = defaultdict(list)
    for target, heading in homes.items():
        groups[heading].append(Path(os.path.relpath(target, index.parent)).as_posix())
    return "".join(
        "\n".join(["", "```{toctree}", ":hidden:", f":caption: {heading}", *targets, "```", ""])
        for heading, targets in groups.items()
    )


if __name__ == "__main__":
    if not build(ROOT, ROOT / "build/manual"):
        sys.exit("The manual has the faults above.")
    print("Wrote build/manual/index.html")
