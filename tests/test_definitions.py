"""Which edits concern which of the user's definitions."""

import importlib
import sys

import pytest

from auxfed_common import definitions, statements, usercode

FILES = {
    "lib/__init__.py": "from .tools import *\n",
    "lib/tools.py": "SCALE = 1\ndef shrink(x): return x * SCALE\ndef other(): return 11\n",
    "late.py": "STEP = 1\n",
    "settings.json": "1",
    "mine.py": """
import json, pathlib, lib
READ = json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())
TABLE, LOG, LIMIT = {}, [], 1
SET = TABLE.setdefault("rate", 1)
class Registered:
    kinds = {}
    def __init_subclass__(kind): Registered.kinds[kind.__name__] = kind
class Half(Registered):
    share = 1
class Base:
    def start(self, width=1): return width
class Method(Base):
    def step(self, x):
        import late
        LOG.append(x)
        return lib.shrink(x) * late.STEP * READ * TABLE["rate"] * Registered.kinds["Half"].share
class Rival:
    def step(self, x): return x * OWN
OWN = 1
""",
}


def fingerprints(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with usercode.importable(folder):
        method = importlib.import_module("mine").Method()
        first = definitions.fingerprints([method], usercode.is_users, lambda _: None)
        method.step(3)
        assert definitions.fingerprints([method], usercode.is_users, lambda _: None) == first
    return {"definitions": {"key": first}}


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("lib/tools.py", "SCALE = 1", "SCALE = 2", "lib.tools:SCALE"),
        ("lib/tools.py", "x * SCALE", "x / SCALE", "lib.tools:shrink"),
        ("late.py", "1", "2", "late:STEP"),
        ("settings.json", "1", "2", "mine:READ"),
        ("mine.py", '"rate", 1', '"rate", 2', "mine:TABLE"),
        ("mine.py", "share = 1", "share = 2", "mine:Half"),
        ("mine.py", "width=1", "width=2", "mine:Base"),
        ("lib/tools.py", "return 11", "return 2", None),
        ("mine.py", "OWN = 1", "OWN = 2", None),
        ("mine.py", "x * OWN", "x / OWN", None),
        ("mine.py", "class Base:", "# a comment\n\nclass Base:  # and another", None),
        ("mine.py", "class Base:", 'class Base:\n    """Its docstring."""', None),
        ("mine.py", "        import late", '        """And one."""\n        import late', None),
    ],
)
def test_an_edit_concerns_only_what_depends_on_it(file, old, new, named, tmp_path):
    before = fingerprints(tmp_path / "a", FILES)
    after = fingerprints(tmp_path / "b", FILES | {file: FILES[file].replace(old, new)})
    assert definitions.first_edit(before, after) == (named and f"key ({named})")


@pytest.mark.parametrize(
    ("old", "new"), [("RATE = 1", "RATE = 2"), ("x * RATE", "x / RATE"), ("+ 1", "+ 2")]
)
def test_a_notebooks_code_needs_no_file(old, new, monkeypatch):
    def found(cell):
        monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
        exec(cell, vars(main))
        own = definitions.fingerprints([main.Method()], usercode.is_users, lambda _: None)
        return {"definitions": {"key": own}}

    cell = "RATE = 1\ndef scaled(x): return x * RATE\n"
    cell += "class Base:\n    def step(self, x): return scaled(x) + 1\nclass Method(Base): pass\n"
    assert definitions.first_edit(found(cell), found(f"\n\nUNUSED = 5\n{cell}")) is None
    assert definitions.first_edit(found(cell), found(cell.replace(old, new)))


def test_a_module_that_patches_a_library_concerns_every_run():
    sources = {"a": b"import torch\ntorch.nn.Linear.forward = f", "b": b"T = {}\nT['k'] = 1"}
    assert [*statements.patches(sources)] == ["a"]
