"""The manual is short, its reference is current and whole, and its links lead somewhere."""

import inspect
import re
from importlib import import_module

import pytest

import auxfed
from auxfed.config.messages import all_keys
from auxfed_common.settings.algorithm import AlgorithmSettings
from auxfed_common.settings.base import Settings
from doctools import docstrings, pages, reference, results, settings, site
from support import ROOT

STORED = {page.name: page.read_text() for page in reference.FOLDER.iterdir()}


def test_the_written_pages_have_at_most_20000_words():
    counts = {page.name: pages.count_words(page) for page in [*pages.written(), results.TEMPLATE]}
    assert sum(counts.values()) <= 20_000, counts


def test_a_word_has_a_letter_or_a_digit(tmp_path):
    (tmp_path / "page.md").write_text("# Title\n\n| η | 1.5 |\n|---|---|\n\n```sh\nls -l .\n```\n")
    assert pages.count_words(tmp_path / "page.md") == 6


@pytest.mark.parametrize("name", sorted({*reference.PAGES, *STORED}))
def test_the_reference_is_current(name):
    assert STORED[name] == reference.page(name), "run `make generated`"


def test_the_results_are_those_of_the_stored_summaries():
    page = results.PAGE.read_text()
    assert page == results.page(), "run `make generated`"
    for summary in results.SUMMARIES.iterdir():
        rows = [line for line in summary.read_text().splitlines() if line.startswith("|")]
        assert rows and all(row in page for row in rows), summary.name


def test_the_reference_has_every_key():
    keys = {
        re.sub(r"^outer\.schedule", "local.schedule", key) for key in all_keys(auxfed.Experiment)
    }
    keys = {re.sub(r"^compression\.\w+", "compression.update", key) for key in keys}
    keys |= {f"algorithm.{key}" for key in AlgorithmSettings.known_keys()}
    assert {key for key in keys if f"`{key}`" not in STORED["settings.md"]} == set()


def test_a_field_without_a_docstring_stops_the_reference():
    class Bare(Settings):
        rate: float = 1.0

    with pytest.raises(docstrings.UndocumentedError, match=r"Bare\.rate"):
        settings.meaning(Bare, "rate")


@pytest.mark.parametrize("package", ["auxfed", "aux_opt", "aux_opt.bounds", "aux_opt.flower"])
def test_the_reference_has_every_public_name_and_member(package):
    sections = re.split(r"^## `([\w.]+)`", "".join(STORED.values()), flags=re.MULTILINE)
    described = dict(zip(sections[1::2], sections[2::2], strict=True))
    for name in import_module(package).__all__:
        value, text = getattr(import_module(package), name), described[f"{package}.{name}"]
        if not inspect.isclass(value) or package == "aux_opt.flower" or name == "Experiment":
            continue
        members = {*vars(value), *inspect.get_annotations(value)} - {"add_to", "cancelling", "base"}
        assert {m for m in members if m[0] != "_" and not re.search(rf"[`.]{m}`", text)} == set()


def test_the_pages_that_other_files_name_exist():
    folders = [
        "aux_opt",
        "client",
        "common",
        "server",
        "configs",
        "docker",
        "examples",
        "kubernetes",
        "slurm",
    ]
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    texts = (f.read_text() for f in files if f.suffix in (".py", ".yaml", ".yml", ".sh", ".toml"))
    named = {page for text in texts for page in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named and {page for page in named if not (ROOT / page).exists()} == set()


@pytest.mark.filterwarnings("ignore:.*myst_parser.*is deprecated")
@pytest.mark.parametrize(
    "link, is_sound",
    [
        ("../CHANGELOG.md#the-keyname-ε", True),
        ("../code", True),
        ("../code/a.py", True),
        ("../CHANGELOG.md#missing", False),
        ("../code/missing.py", False),
        ("missing.md", False),
    ],
)
def test_the_site_is_built_only_if_its_links_are_sound(tmp_path, link, is_sound):
    files = {
        "docs/index.md": "# Home\n\n## All\n\n- [Changes](../CHANGELOG.md)\n- [A](a.md)\n",
        "docs/a.md": f"# A\n\n[Here]({link})\n",
        "CHANGELOG.md": "# Changes\n\n## The `key.name`, ε\n",
        "code/a.py": "x = 1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert site.build(tmp_path, tmp_path / "site") == is_sound
