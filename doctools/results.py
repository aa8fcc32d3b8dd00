"""Writes the page of results, from its template and the summaries that the studies have stored."""

import jinja2

from doctools import ROOT

SUMMARIES = ROOT / "experiments/summaries"
TEMPLATE = ROOT / "experiments/results.md.jinja"
PAGE = ROOT / "docs/results.md"
_NOTICE = f"<!-- `make generated` writes this page from {TEMPLATE.relative_to(ROOT)}. -->\n"


def _table(name: str) -> str:
    """Returns a summary's table. The page says once how all the tables were made."""
    paragraphs = (SUMMARIES / f"{name}.md").read_text(encoding="utf-8").strip().split("\n\n")
    return "\n\n".join(paragraphs[: 1 + max(n for n, p in enumerate(paragraphs) if p[0] == "|")])


def _study(name: str) -> str:
    """Returns the command that runs a study in `experiments`, and its table."""
    return f"```sh\nmake study NAME={name}\n```\n\n{_table(name.replace('/', '-'))}"


def page() -> str:
    template = jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), keep_trailing_newline=True)
    return f"{_NOTICE}{template.render(table=_table, study=_study)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
