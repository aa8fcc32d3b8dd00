"""Which edits concern which of the user's definitions."""

import pytest

from auxfed_common.definitions import Definitions, Name, edited

SOURCES = {
    "lib.tools": "SCALE = 1\ndef shrink(x): return x * SCALE\ndef other(): return 1\n",
    "base": "class Base:\n    rate = 1\nclass Method:\n    rate = 1\n",
    "mine": (
        "from base import Base as Parent\nimport lib.tools\nTABLE = {}\nLIMIT = 1\n"
        "class Method(Parent):\n    def step(self, x): return lib.tools.shrink(x)\n"
        "class Rival:\n    limit = LIMIT\n"
    ),
}


def concerns(module, old, new, more=""):
    before = SOURCES | {"mine": SOURCES["mine"] + more}
    after = before | {module: before[module].replace(old, new)}
    assert before != after
    each = (Definitions({name: text.encode() for name, text in s.items()}) for s in (before, after))
    return edited(*(d.effects() | d.fingerprints([Name("mine", "Method")]) for d in each))


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        ("lib.tools", "SCALE = 1", "SCALE = 2", ["lib.tools:SCALE"]),
        ("base", "Base:\n    rate = 1", "Base:\n    rate = 2", ["base:Base"]),
        ("mine", "import Base as", "import Method as", ["mine:Parent"]),
        ("mine", "TABLE = {}", "TABLE = {}\nParent.rate = 5", ["mine"]),
        ("lib.tools", "return 1", "return 2", []),
        ("base", "Method:\n    rate = 1", "Method:\n    rate = 2", []),
        ("mine", "LIMIT = 1", "LIMIT = 2", []),
        ("mine", "class Method(Parent):", "class Method(Parent):  # a comment", []),
    ],
)
def test_an_edit_concerns_only_what_depends_on_it(module, old, new, expected):
    assert concerns(module, old, new) == expected


@pytest.mark.parametrize(
    "doubt",
    [
        "TABLE['k'] = LIMIT",
        "@register\ndef hidden(): return LIMIT",
        "def Method(name): return globals()[name]",
        "def Method(name): return getattr(lib.tools, name)",
    ],
)
def test_a_definition_that_may_be_reached_counts(doubt):
    assert concerns("mine", "LIMIT = 1", "LIMIT = 2", doubt) == ["mine:LIMIT"]
