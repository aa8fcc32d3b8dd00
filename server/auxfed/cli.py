"""The `auxfed` command. Each subcommand imports what it needs, so that --help is instant."""

import io
import json
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import typer.core

from auxfed_common.errors import DivergedError, InputError, RunError, UserCodeError
from auxfed_common.imports import import_for_good
from auxfed_common.terminal import printable, say

if TYPE_CHECKING:
    from auxfed.config.experiment import Experiment

TEMPLATES = Path(__file__).parent / "templates"
_FLAGS = {
    "`out`": "--out",
    "`allow_changes=True`": "--allow-changes",
    "`rerun`": "--rerun",
    "`metric`": "--metric",
    "`x`": "--x",
    "`resume`": "`auxfed resume`",
    "`simulate`": "`auxfed run`",
}
_RERUN = re.compile(r'(?<=pass )`rerun=(\[".*"\])`$', re.MULTILINE)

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
        help="An experiment file, and changes to it or to the defaults, such as local.lr=0.1.",
    ),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Out = Annotated[
    Path | None, typer.Option(help="A new folder for the results; by default under runs/.")
]
AllowChanges = Annotated[
    bool,
    typer.Option(
        "--allow-changes", help="Go on with edited code, or settings that alter rounding."
    ),
]
Address = Annotated[str, typer.Argument(help="HOST:PORT, with the run's monitor.control_port.")]
Authority = Annotated[Path | None, typer.Option(help="Use TLS, and trust this PEM certificate.")]


def _split(arguments: list[str] | None) -> tuple[Path, list[str]]:
    """Returns the experiment file and the overrides."""
    if arguments and Path(arguments[0], "pyproject.toml").is_file():
        raise InputError(f"{arguments[0]}: to run or sweep a Flower app, use `auxfed flower`")
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).exists()):
        return Path(arguments[0]), arguments[1:]
    return TEMPLATES / "defaults.yaml", [
        "code=.",
        *(arguments or []),
    ]  # it has no folder of its own


def _load(config: Path, overrides: list[str]) -> "Experiment":
    from auxfed.config.experiment import Experiment

    return Experiment.from_file(config, overrides)


@contextmanager
def _results_folder(out: Path | None, name: str) -> Iterator[Path]:
    """Gives `out`, or else claims a new folder under runs/, and removes that if it stays empty."""
    if out:
        yield out
        return
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        folder = Path("runs", f"{stem}-{number}" if number > 1 else stem)
        with suppress(FileExistsError):
            folder.mkdir(parents=True)  # of two that try at once, one fails
            break
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()


@app.command()
def run(
    arguments: Arguments = None,
    out: Out = None,
    restartable: Annotated[
        bool, typer.Option("--resume", help="If --out already holds this run, continue it.")
    ] = False,
    allow_changes: AllowChanges = False,
) -> None:
    """Run an experiment."""
    config, overrides = _split(arguments)
    experiment = _load(config, overrides)
    if restartable and not out:
        raise InputError("--resume needs --out, to know where the run is")
    import_for_good("auxfed.runs.launch")
    from auxfed.runs import launch
    from auxfed.runs.driver import Options
    from auxfed.storage.folder import RunFolder

    begin = launch.start_or_resume if restartable else launch.start
    with _results_folder(out, config.stem) as folder:
        begin(experiment, RunFolder(folder), Options(allow_changes=allow_changes))


@app.command()
def demo(overrides: Overrides = None, out: Out = None) -> None:
    """Train AuxMOM on unevenly divided digits, on Ray. Nothing is downloaded."""
    config, overrides = TEMPLATES / "demo.yaml", ["code=.", *(overrides or [])]
    execution = _load(config, overrides).execution
    with ExitStack() as stack:
        if execution.backend == "ray" and not execution.address and "ray" not in sys.modules:
            from auxfed.backends.connection import started_early

            stack.enter_context(started_early("auxfed.runs.launch"))
        run([str(config), *overrides], out)


@app.command()
def resume(
    folder: Path,
    overrides: Overrides = None,
    allow_changes: AllowChanges = False,
) -> None:
    """Continue a run, or extend an experiment's with rounds=N."""
    from auxfed.storage.folder import ENDED, RunFolder

    stored = RunFolder(folder)
    if (stored.path / "sweep.json").is_file():
        raise InputError(f"{folder}: this is a sweep. Repeat its command, with the same --out")
    metadata = stored.metadata()
    if stored.is_flower():
        if metadata["status"] in ENDED:
            if overrides:
                raise InputError(
                    f"{folder}: a Flower app's run can't be extended once it has ended"
                )
            say(f"{folder} has finished its {metadata['round']} rounds.")
            return
        _with_fixed_hashes()
        from auxfed.flower import launch

        launch.resume(stored, overrides or [], allow_changes)
        return
    is_over = metadata["status"] == "finished" and stored.experiment().rounds == metadata["round"]
    if is_over and not overrides and stored.has_clients():
        say(f"{folder} has finished its {metadata['round']} rounds. Extend it with rounds=N.")
        return
    import_for_good("auxfed.api")
    from auxfed import api

    api.resume(folder, overrides or [], allow_changes=allow_changes)


@app.command()
def flower(
    folder: Annotated[
        Path, typer.Argument(metavar="APP", help="The folder with the app's pyproject.toml.")
    ],
    clients: Annotated[str, typer.Option(metavar="N", help="How many SuperNodes to simulate.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Changes to the app's run config, or to execution, monitor or checkpoint.",
        ),
    ] = None,
    seed: Annotated[str, typer.Option(metavar="S", help="Decides every random draw.")] = "0",
    out: Out = None,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Redo a sweep's runs that had other code.")
    ] = False,
    run_config: Annotated[str | None, typer.Option("--run-config", "-c", hidden=True)] = None,
) -> None:
    """Run a Flower app as it is. Values such as --seed 0,1,2 or KEY=A,B make a sweep."""
    if run_config:
        raise InputError(f"--run-config: give each change as a word of its own: {run_config}")
    _with_fixed_hashes()
    from auxfed.flower import launch

    claim = partial(_results_folder, out)
    launch.start(folder, clients, seed, overrides or [], claim, allow_changes)


def _with_fixed_hashes() -> None:
    """Starts the command again, so that an app's sets of strings always have one order."""
    is_command = sys.argv[1:] == sys.orig_argv[1 - len(sys.argv) :]
    if is_command and os.name == "posix" and "PYTHONHASHSEED" not in os.environ:
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONHASHSEED": "0"})


class _Format(StrEnum):
    safetensors = "safetensors"
    hf = "hf"


@app.command()
def export(
    folder: Path,
    destination: Annotated[
        Path | None, typer.Argument(metavar="[OUT]", help="The same as --out.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder, for the files.")] = None,
    format: Annotated[
        _Format, typer.Option(help="hf is a folder for Hugging Face's from_pretrained, or PEFT's.")
    ] = _Format.safetensors,
    merge: Annotated[
        bool, typer.Option("--merge", help="Under hf, merge any adapter into its base model.")
    ] = False,
    client: Annotated[
        list[str] | None, typer.Option(help="A client's name. By default, every client.")
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Take the round that evaluation.select picked.")
    ] = False,
) -> None:
    """Write a run's model, or each client's own if it has personal weights."""
    from auxfed.runs import exporting
    from auxfed.storage.folder import RunFolder

    if (out and destination) or not (out := out or destination):
        raise InputError("--out: name one new folder to write to")
    count = exporting.export(RunFolder(folder), out, client or [], best, format == "hf", merge)
    say(f"Wrote {count} model{'s' * (count > 1)} in {out}")


@app.command()
def init(folder: Annotated[Path, typer.Argument()] = Path()) -> None:
    """Write a commented experiment and a model to edit."""
    names = ("experiment.yaml", "model.py")
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} already exists. Choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes((TEMPLATES / "init" / name).read_bytes())
        say(f"Wrote {folder / name}")
    say(f"Run it with: auxfed run {shlex.quote(str(folder / names[0]))}")


@app.command()
def partition(
    arguments: Arguments = None,
    clients: Annotated[int, typer.Option(min=1, help="How many clients to show.")] = 30,
    out: Annotated[
        Path | None, typer.Option(help="A new JSON file, for each client's training rows.")
    ] = None,
) -> None:
    """Show which client holds what, in an experiment, in each scenario of a sweep, or in a run."""
    from auxfed.config.stored import read_settings
    from auxfed.storage.folder import RunFolder

    config, overrides = _split(arguments)
    stored = None
    if config.is_dir():
        from auxfed.storage import data_files

        experiments = {"": RunFolder(config).experiment_as_run().override(overrides)}
        stored = data_files.read(RunFolder(config))
        stored = stored.inherited() if overrides else stored
    elif "sweep" in read_settings(config):
        from auxfed.sweeps.spec import read_sweep

        experiments = read_sweep(config, overrides).first_of_each_scenario()
    else:
        experiments = {"": _load(config, overrides)}
    if out and len(experiments) > 1:
        raise InputError("--out: the sweep has several scenarios. Name one of its runs' folders")
    from rich.console import Console

    from auxfed.studies import partition_view

    console = Console()
    for scenario, experiment in experiments.items():
        held = partition_view.holdings(experiment, clients, out, stored)
        if scenario:
            say(f"\n{scenario}, with seed {experiment.seed}")
        console.print(partition_view.table(held, console.width))
    if out:
        say(f"Use it with partition.kind=file {shlex.quote(f'partition.path={out}')}")


@app.command()
def trace(
    arguments: Arguments = None,
    out: Annotated[Path, typer.Option(help="A new CSV file.")] = Path("trace.csv"),
    hours: Annotated[float, typer.Option(min=0.25, max=23.75, help="A night's mean length.")] = 8,
    time_zones: Annotated[
        float, typer.Option(min=0, max=24, help="The hours over which clients' zones are spread.")
    ] = 0,
) -> None:
    """Write a table for system.trace, in which clients are online mostly by night."""
    experiment = _load(*_split(arguments))
    from auxfed.studies.day_night import write_trace

    count = write_trace(experiment, out, hours, time_zones)
    say(f"Wrote {count:,} clients' hours. Use them with {shlex.quote(f'system.trace={out}')}")


@app.command()
def sweep(
    arguments: Arguments = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The sweep's folder. By default it is a new one under runs/."),
    ] = None,
    rerun: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARM",
            help="Run this arm again, and move its stored runs to replaced-.../. Repeat it for "
            "several arms. If it is interrupted, the same command goes on from there.",
        ),
    ] = None,
    allow_changes: Annotated[
        bool,
        typer.Option(
            "--allow-changes",
            help="Set aside the runs whose settings or code have changed, and run them again.",
        ),
    ] = False,
) -> None:
    """Run every combination of KEY=A,B,C, or a sweep file. The same --out continues it.

    Only what is new is run: a seed, a value, an arm or a scenario. Each arm's best settings are
    picked on validation data, in each scenario. If an arm's settings or code have changed since its
    runs were stored, the sweep is refused, and names the arm.
    """
    from auxfed.sweeps.spec import read_sweep

    config, overrides = _split(arguments)
    spec = read_sweep(config, overrides)
    if rerun and not out:
        raise InputError("--rerun needs --out, to know where the sweep is")
    import_for_good("auxfed.sweeps.sweep")
    from auxfed.sweeps.sweep import run_sweep

    with _results_folder(out, config.stem) as folder:
        run_sweep(spec, folder, allow_changes=allow_changes, rerun=rerun or [])


class _Axis(StrEnum):
    rounds = "rounds"
    bytes = "bytes"
    seconds = "seconds"
    tokens = "tokens"
    epsilon = "epsilon"


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(help="Runs, sweeps or folders of runs.")],
    out: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Its ending picks the format: .tex, .md or .csv for the table, .pdf, .png or .svg "
            "for the figure, and .html for the page. Repeat it for several files. By default it "
            "is report.html.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A record, such as test_loss. Repeat it for several. By default it is the first "
            "test score.",
        ),
    ] = None,
    x: Annotated[
        _Axis,
        typer.Option(
            help="The figure's x axis. Seconds are simulated if all of a panel's runs have a "
            "clock, and are otherwise wall time."
        ),
    ] = _Axis.rounds,
    target: Annotated[
        float | None,
        typer.Option(
            help="A value of the first metric, with an accuracy from 0 to 1. The page shows its "
            "cost, and a figure has a line at it."
        ),
    ] = None,
) -> None:
    """Write a page about some runs, or a table or a figure for a paper.

    The table has a row for each arm and a column for each scenario, with the mean and the standard
    deviation over seeds, their number, and the settings that a sweep picked on validation data. A
    lead is marked only if, with runs paired by seed, the 95% t interval of its difference from
    every other row excludes zero. No mean is given unless every seed finished. The LaTeX needs only
    booktabs.

    The figure is 3.15 inches wide, with a panel for each scenario. A line is the mean over seeds,
    up to where the shortest ends, and its band spans them. Runs of different code or data are never
    pooled.
    """
    from auxfed.reports.output import check_paths, write_files
    from auxfed.reports.study import Study

    paths = out or [(folders[0] if len(folders) == 1 else Path()) / "report.html"]
    check_paths(paths)
    write_files(Study.read(folders), paths, metric or [], x.value, target)
    say(f"Wrote {', '.join(map(str, paths))}")


@app.command()
def diagnose(
    arguments: Arguments = None,
    helpers: Annotated[int, typer.Option(min=1, help="How many helpers to sample.")] = 4,
    examples: Annotated[int, typer.Option(min=2, help="Examples behind each Hessian.")] = 2048,
    draws: Annotated[int, typer.Option(min=2, help="Probes behind each variance.")] = 16,
) -> None:
    """Estimate whether the helpers will help, and suggest settings."""
    experiment = _load(*_split(arguments))
    from auxfed.studies import advice, diagnosis

    say(advice.explain(experiment, diagnosis.diagnose(experiment, helpers, examples, draws)))


@app.command()
def stability(arguments: Arguments = None, out: Out = None) -> None:
    """Measure stability beside its bounds. Each KEY=A,B,C is varied on its own."""
    from auxfed.storage.folder import RunFolder
    from auxfed.studies.stability.cases import read_cases

    config, overrides = _split(arguments)
    cases = read_cases(config, overrides)
    from auxfed.studies.stability.output import present
    from auxfed.studies.stability.study import study

    with _results_folder(out, f"{config.stem}-stability") as folder:
        RunFolder(folder).check_unused()
        present(study(cases), folder)


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


@app.command()
def check(
    jobs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Built-in jobs, such as mlp, cnn, resnet, lstm or transformer. By default, all."
        ),
    ] = None,
    device: Annotated[
        Device, typer.Option(help="By default, a GPU if there is one.")
    ] = Device.auto,
    rounds: Annotated[int, typer.Option(min=2, help="How many rounds to time.")] = 6,
) -> None:
    """Compare each engine with plain PyTorch on this machine, and time it. It needs no data."""
    import_for_good("auxfed.studies.check.table")
    from auxfed.studies.check import table

    if failures := table.check(jobs or [], device.value, rounds):
        raise RunError("\n".join(["Some checks failed. Please report this table.", *failures]))


@app.command()
def watch(
    address: Address,
    first: Annotated[
        int | None, typer.Option("--from", min=1, help="The first round; by default the latest.")
    ] = None,
    ca: Authority = None,
) -> None:
    """Print a live run's rounds until it ends."""
    from auxfed.control import remote

    raise typer.Exit(
        {"untrained": 2, "diverged": 3, "failed": 1}.get(remote.watch(address, ca, first), 0)
    )


@app.command()
def pull(address: Address, file: Path, ca: Authority = None) -> None:
    """Save a live run's latest weights as a safetensors file."""
    from auxfed.control import remote

    remote.pull(address, ca, file)


@app.command()
def stop(address: Address, ca: Authority = None) -> None:
    """Have a live run checkpoint and exit."""
    from auxfed.control import remote

    remote.stop(address, ca)


class _WarningFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"warning: {record.getMessage()}", sys.stderr)


def _with_flags(message: str) -> str:
    """Names the command line's flags and commands where a message names Python's."""

    def reruns(found: re.Match[str]) -> str:
        return shlex.join(word for arm in json.loads(found[1]) for word in ("--rerun", arm))

    message = _RERUN.sub(reruns, message)
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # for what libraries print, such as the help
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_WarningFormatter())
    logging.getLogger("auxfed").handlers = [handler]
    vars(typer.core)["HAS_RICH"] = False  # or the Typer that Flower needs prints \[default: …]
    try:
        app()
    except (InputError, DivergedError, UserCodeError, RunError, OSError, MemoryError) as error:
        cause = f"Memory ran out. {error}" if isinstance(error, MemoryError) else error
        say(f"error: {_with_flags(str(cause))}", sys.stderr)
        sys.exit(
            2 if isinstance(error, InputError) else 3 if isinstance(error, DivergedError) else 1
        )
