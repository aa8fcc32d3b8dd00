"""Writes a study to files, each in the format that its ending names."""

from collections.abc import Sequence
from pathlib import Path

from auxfed.reports import paper_figure
from auxfed.reports.comparison import Comparison
from auxfed.reports.latex import latex
from auxfed.reports.layout import lay_out
from auxfed.reports.markdown import markdown
from auxfed.reports.page import study_page
from auxfed.reports.study import Study
from auxfed.storage import files
from auxfed_common.errors import InputError

_PAGES, _TABLES = ("html", "htm"), ("tex", "md", "csv")


def check_paths(paths: Sequence[Path]) -> None:
    """Refuses a file that has no known format, or no folder."""
    if not paths:
        raise InputError("`out`: name a file to write")
    for path in paths:
        if _format(path) not in (*_PAGES, *_TABLES, *paper_figure.FORMATS):
            raise InputError(
                f"`out`: {path} must end in .html for the page; .tex, .md or .csv for the table; "
                "or .pdf, .png or .svg for the figure"
            )
        if not path.parent.is_dir():
            raise InputError(f"{path.parent}: there is no such folder")
        if path.is_dir():
            raise InputError(f"`out`: {path} is a folder")


def write_files(
    study: Study, paths: Sequence[Path], metrics: Sequence[str], x: str, target: float | None
) -> None:
    """Writes all the files, or none if one can't be made."""
    check_paths(paths)
    if metrics or x != "rounds" or any(_format(path) not in _PAGES for path in paths):
        shown = study.metrics(metrics)
        paper_figure.check_axis(study.compared(), x)
    contents: dict[Path, str | bytes] = {}
    for path in paths:
        match _format(path):
            case "html" | "htm":
                contents[path] = study_page(study, metrics, target)
            case "tex":
                contents[path] = latex(lay_out(Comparison.of(study, shown)), path.stem)
            case "md":
                contents[path] = markdown(lay_out(Comparison.of(study, shown)))
            case "csv":
                contents[path] = Comparison.of(study, shown).table().csv()
            case format:
                contents[path] = paper_figure.figure(study, shown, x, target, format)
    for path, content in contents.items():
        if isinstance(content, str):
            files.write_text(path, content)
        else:
            files.write_bytes(path, content)


def _format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")
