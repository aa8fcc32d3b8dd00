"""The `auxfed` command. Each subcommand imports what it needs, so that --help is instant."""

import logging
import shlex
import sys
import time
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from auxfed.backends.allocator import keep_freed_memory
from auxfed.errors import DivergedError, InputError, RunError, UserCodeError

if TYPE_CHECKING:
    from auxfed.config.experiment import Experiment

TEMPLATES = Path(__file__).parent / "templates"

app = typer.Typer(
    help="Simulate federated learning on Ray.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="An experiment file, by default the demo, and changes to it such as local.lr=0.1.",
    ),
]
Out = Annotated[
    Path | None, typer.Option(help="A new folder for the results; by default under runs/.")
]


def _split(arguments: list[str] | None) -> tuple[Path, list[str]]:
    """The experiment file and the overrides."""
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return Path(arguments[0]), arguments[1:]
    return TEMPLATES / "demo.yaml", arguments or []


def _load(config: Path, overrides: list[str]) -> "Experiment":
    from auxfed.config.experiment import Experiment

    code = ["code=."] if config.parent == TEMPLATES else []  # the demo has no folder of its own
    return Experiment.from_file(config, [*code, *overrides])


def _fresh_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in count(1))
    return next(path for path in candidates if not path.exists())


@app.command()
def run(arguments: Arguments = None, out: Out = None) -> None:
    """Run an experiment."""
    config, overrides = _split(arguments)
    experiment = _load(config, overrides)
    from auxfed.api import simulate

    simulate(experiment, out or _fresh_folder(config.stem))


@app.command()
def resume(
    folder: Path,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    allow_changes: Annotated[
        bool,
        typer.Option(
            "--allow-changes", help="Accept edited code, or settings that alter rounding."
        ),
    ] = False,
) -> None:
    """Continue a run, or extend it with rounds=N."""
    from auxfed.runs.folder import RunFolder

    facts = RunFolder(folder).facts()
    if facts["status"] == "finished" and not overrides:
        print(f"{folder} has finished its {facts['round']} rounds. Extend it with rounds=N.")
        return
    from auxfed import api

    api.resume(folder, overrides or [], allow_changes=allow_changes)


@app.command()
def init(folder: Annotated[Path, typer.Argument()] = Path()) -> None:
    """Write a commented experiment and a model to edit."""
    names = ("experiment.yaml", "model.py")
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} already exists. Choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes((TEMPLATES / "init" / name).read_bytes())
        print(f"Wrote {folder / name}")
    print(f"Run it with: auxfed run {shlex.quote(str(folder / names[0]))}")


@app.command()
def partition(
    arguments: Arguments = None,
    clients: Annotated[int, typer.Option(min=1, help="How many clients to show.")] = 30,
) -> None:
    """Show which client holds what."""
    experiment = _load(*_split(arguments))
    from rich.console import Console

    from auxfed import partition_view

    console = Console()
    console.print(partition_view.table(partition_view.holdings(experiment, clients), console.width))


def main() -> None:
    keep_freed_memory()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("auxfed").handlers = [handler]
    try:
        app()
    except (InputError, DivergedError, UserCodeError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit({InputError: 2, DivergedError: 3}.get(type(error), 1))
