"""The manual's examples work as they are printed."""

import re
import shutil

import click
import pytest

import reader
from auxfed import InputError
from doctools import pages
from support import ROOT, records

PAGES = [*pages.written(), ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
REFERENCE = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))


def to_run(page):
    blocks = (block for block in pages.blocks(page) if "not run" not in block.marks)
    return [block for block in blocks if block.language in ("sh", "python", "yaml")]


def marked(page):
    marks = [] if page.name == "tutorial.md" else [pytest.mark.slow]
    on_ray = any(re.search("auxfed (flower|demo)", block.code) for block in to_run(page))
    return pytest.param(page, id=page.stem, marks=[*marks, *[pytest.mark.ray] * on_ray])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if to_run(page)])
def test_a_page_runs_from_top_to_bottom(page, cli, monkeypatch, tmp_path):
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    following = reader.Reader(cli, monkeypatch)
    for block in to_run(page):
        following.follow(block)

    folders = [file.parent for file in tmp_path.rglob("metrics.jsonl")]
    keys = {key for folder in folders for record in records(folder) for key in record}
    names = {re.sub(r"^(personal_)?(test_|validation_)?|/.*", "", key) for key in keys}
    explained = REFERENCE + page.read_text()
    assert {name for name in names if not re.search(rf"[`\"_:]{name}\b", explained)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_is_valid_whether_or_not_it_can_run(page, tmp_path):
    for block in pages.blocks(page):
        assert block.language, f"{block.place} names no language"
        reader.check(block, tmp_path)


@pytest.mark.parametrize(
    "text, error",
    [
        ("```sh\nauxfed run e.yaml local.rate=1 &\n```", AssertionError),
        ("```sh\nray job submit -- auxfed run \\\n  --output x\n```", click.NoSuchOption),
        ("```yaml\nlocal: {rate: 1}\n```", InputError),
        ("```python\nfor\n```", SyntaxError),
        ("<!-- from: examples/own_pipeline/half.py -->\n```python\nx = 1\n```", AssertionError),
        ("<!-- not rum: misspelt -->\n```sh\nls\n```", ValueError),
    ],
)
def test_a_wrong_block_is_noticed(tmp_path, text, error):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(error):
        reader.check(*pages.blocks(tmp_path / "page.md"), tmp_path)
