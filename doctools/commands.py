"""Describes the commands, from Typer's definitions."""

import inspect
from collections.abc import Iterator
from typing import Any

import click
import typer

from auxfed.cli import app
from doctools import docstrings

_MORE = {
    "check": "auxfed.studies.check",
    "diagnose": "auxfed.studies.diagnosis",
    "stability": "auxfed.studies.stability",
    "trace": "auxfed.studies.day_night",
}
"""The module whose docstring says how a command works."""


def describe() -> Iterator[str]:
    """Yields the paragraphs about each command."""
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        context = click.Context(command, info_name=name)
        usage = " ".join(["auxfed", name, *command.collect_usage_pieces(context)])
        yield from (f"## `auxfed {name}`", f"```text\n{usage}\n```", inspect.cleandoc(command.help))
        yield docstrings.bullets(dict(_parameters(command, context)))
        if name in _MORE:
            yield docstrings.details(_MORE[name])


def _parameters(command: click.Command, context: click.Context) -> Iterator[tuple[str, str]]:
    hints = inspect.get_annotations(inspect.unwrap(command.callback or print))
    for parameter in command.params:
        notes = getattr(hints[str(parameter.name)], "__metadata__", ())
        if not (said := next((note.help for note in notes if not note.hidden), None)):
            continue
        words = [parameter.make_metavar(context)]
        if isinstance(parameter, click.Option):
            words = parameter.opts[:1] + ([] if parameter.is_flag else words)
        default = parameter.default
        if parameter.required:
            said += " It is required."
        elif default is not None and default is not False:
            said += f" Default: `{default}`."
        yield f"`{' '.join(words)}`", said
