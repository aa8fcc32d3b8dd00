"""Reads the manual's Markdown: its words, its links and its blocks of code."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

from doctools import ROOT

DOCS = ROOT / "docs"
_GENERATED = ("combine-features.md", "results.md")
_MARK = re.compile(r"<!-- (?P<name>[a-z ]+): (?P<value>.+?) -->")
_MARKS = ("file", "from", "not run")


class Block(NamedTuple):
    """A fenced block, with the marks in the HTML comments just above it.

    Attributes:
        place: The page and the line, for messages.
        language: What follows the opening fence.
        code: Its text.
        marks: `file` is the name that a reader would save it under, `from` is the file in the
            repository that it is quoted from, and `not run` is the reason why tests can't run it.
    """

    place: str
    language: str
    code: str
    marks: dict[str, str]


def written() -> list[Path]:
    """Returns the pages of the manual that no program generates."""
    return [page for page in sorted(DOCS.glob("*.md")) if page.name not in _GENERATED]


def count_words(page: Path) -> int:
    """Counts the whitespace-separated tokens that hold a letter or a digit, code included."""
    return sum(any(map(str.isalnum, word)) for word in page.read_text(encoding="utf-8").split())


def blocks(page: Path) -> Iterator[Block]:
    """Yields a page's fenced blocks, in order."""
    marks: dict[str, str] = {}
    for token in _tokens(page):
        place = f"{page.name}:{token.map[0] + 1 if token.map else 0}"
        if token.type == "html_block":
            marks |= dict(_MARK.findall(token.content))
            if unknown := marks.keys() - _MARKS:
                raise ValueError(f"{place}: {min(unknown)!r} isn't one of the marks {_MARKS}")
            continue
        if token.type == "fence":
            yield Block(place, token.info.strip(), token.content, marks)
        marks = {}


def links(page: Path) -> Iterator[tuple[str, Path]]:
    """Yields the file or folder of each link and image, after the heading that it is under."""
    heading = ""
    for before, token in pairwise(_tokens(page)):
        if before.type == "heading_open":
            heading = token.content
        for child in token.children or []:
            address = urlsplit(str(child.attrs.get("href") or child.attrs.get("src") or ""))
            if address.path and not address.scheme:
                yield heading, (page.parent / unquote(address.path)).resolve()


def _tokens(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for each in written():
        print(f"{count_words(each):6,} {each.name}")
    print(f"{sum(map(count_words, written())):6,} written words")
