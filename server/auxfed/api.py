"""`simulate`, `resume`, `load`, `sweep` and `load_sweep`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from aux_opt import Algorithm
from auxfed.config.experiment import Experiment, Overrides
from auxfed.preparation.data import Objects
from auxfed.runs import launch, loading
from auxfed.runs.driver import Options
from auxfed.runs.result import Result
from auxfed.storage.folder import RunFolder
from auxfed.sweeps.result import SweepResult, stored_sweep

Model = nn.Module | Callable[[], nn.Module]
Train = Dataset[Any] | Sequence[Dataset[Any]] | Mapping[Any, Dataset[Any]]
Callbacks = Iterable[Callable[[dict[str, Any]], object]]


def simulate(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    model: Model | None = None,
    train: Train | None = None,
    test: Train | None = None,
    loss: Callable[..., Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    algorithm: Algorithm | None = None,
    callbacks: Callbacks = (),
    progress: bool = True,
) -> Result:
    """Runs an experiment.

    Args:
        experiment: What to run.
        out: A new or empty folder for the records, the model and the checkpoints. Without it
            nothing is kept on disk.
        model: A function that makes your model, or a model to copy, in place of `model.name`.
        train: One dataset for `partition` to split, or one for each client, in place of
            `data.source`. An example is (input, target), where each is a tensor or a tuple or
            mapping of tensors, or else one mapping that holds the target under `data.label`.
        test: One test set, or one for each of the clients in `train`. Without it,
            `data.test_fraction` is held out.
        loss: A function of (output, target), or a loss such as `nn.CrossEntropyLoss(weight)`, in
            place of the experiment's. It gives one value for each example, or one for the batch.
        collate: Makes a list of examples of any kind into a batch, in place of `data.collate`.
        algorithm: An instance of your `aux_opt.Algorithm`, in place of `algorithm.name`.
        callbacks: Each is called with every round's record, and may raise `StopRun`.
        progress: Whether to print the plan and the progress.

    Raises:
        InputError: A setting, a file or the model can't be used, or no round had an update.
        DivergedError: The weights or the loss stopped being finite.
        UserCodeError: Your model, loss, dataset or algorithm raised.
        RunError: Workers kept failing, or memory ran out. With `out`, the run can be resumed.
    """
    options = Options(Objects(model, train, test, loss, collate, algorithm), callbacks, progress)
    return launch.start(experiment, None if out is None else RunFolder(out), options)


def resume(
    out: str | Path,
    overrides: Overrides = (),
    *,
    model: Model | None = None,
    train: Train | None = None,
    test: Train | None = None,
    loss: Callable[..., Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    algorithm: Algorithm | None = None,
    callbacks: Callbacks = (),
    progress: bool = True,
    allow_changes: bool = False,
) -> Result:
    """Continues the run in `out`, to the weights that it would have reached undisturbed.

    `overrides` may change the number of rounds, the monitoring and where the work runs, as in
    {"rounds": 200}. Anything that alters rounding, and edited code, needs `allow_changes`. A run
    that was given objects, such as `model` or `loss`, must be given the same again. The other
    arguments and the errors are those of `simulate`.
    """
    objects = Objects(model, train, test, loss, collate, algorithm)
    options = Options(objects, callbacks, progress, allow_changes)
    return launch.resume(RunFolder(out), lambda stored: stored.override(overrides), options)


def load(
    out: str | Path,
    *,
    model: Model | None = None,
    train: Train | None = None,
    test: Train | None = None,
    loss: Callable[..., Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    algorithm: Algorithm | None = None,
) -> Result:
    """Returns the `Result` of the run in `out`, without changing the folder.

    The records and `weights()` need neither the run's data nor its objects. For a module, a run
    that was given `model` must be given it again. A run that is still going, or was killed, is
    given as of its last checkpoint.
    """
    return loading.load(RunFolder(out), Objects(model, train, test, loss, collate, algorithm))


def sweep(
    experiment: Experiment,
    grid: Mapping[str, Any] | None = None,
    seeds: Iterable[int] = (),
    out: str | Path | None = None,
    *,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    scenarios: Mapping[str, Mapping[str, Any]] | None = None,
    tuning_seeds: int | None = None,
    rerun: str | Iterable[str] = (),
    model: Model | None = None,
    train: Train | None = None,
    test: Train | None = None,
    loss: Callable[..., Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    algorithm: Algorithm | None = None,
    progress: bool = True,
    allow_changes: bool = False,
) -> SweepResult:
    """Runs every combination of some settings, and picks the best on the validation examples.

    Each arm has its own best in each scenario. It goes by `evaluation.select`, or else by
    validation accuracy or loss over the last tenth of the rounds, averaged over the tuning seeds.
    It never looks at the test examples.

    Results from before and after an edit are never pooled. If an arm's settings have changed since
    its runs were stored, or code that it depends on, the sweep is refused, and names each such arm.
    Other data, another division of it, or another `model.weights` file is always refused.

    Args:
        experiment: What all the runs share.
        grid: The values to try for each key, as in {"local.lr": [0.01, 0.1]}. A key that says what
            the problem is, such as `partition.kind`, isn't tuned: each value makes a scenario.
        seeds: Each combination is run with each. By default there is the experiment's.
        out: A folder for the runs and the report. The same one continues a sweep, and runs only
            what is new: a seed, a value, an arm or a scenario. One that is renamed keeps its runs.
            Without it they are kept in a temporary folder, for as long as the result is.
        arms: For each name, a further grid. By default there is an arm for each algorithm.
        scenarios: For each name, changes to the experiment, in which a list is one value. Every arm
            is run in each. With `arms` or `scenarios`, stored runs that the sweep no longer names
            stay in `out`, and are left out of its results.
        tuning_seeds: How many of the seeds every combination gets. The rest are for the best.
        rerun: The arms to run again, in every scenario, whether or not they have changed. Their
            stored runs move to a `replaced-…` folder in `out`. If it is interrupted, the same call
            goes on from there. Once it has finished, the same call runs them again.
        allow_changes: Whether to set aside the stored runs whose settings, code or objects have
            changed, in any arm, and run them again.

    The other arguments and the errors are those of `simulate`, but a run that diverges is a result.
    """
    from auxfed.sweeps.spec import sweep_of
    from auxfed.sweeps.sweep import run_sweep

    objects = Objects(model, train, test, loss, collate, algorithm)
    section: dict[str, Any] = {"grid": grid or {}, "arms": arms or {}, "scenarios": scenarios or {}}
    section |= {"seeds": seeds, "tuning_seeds": tuning_seeds}
    return run_sweep(
        sweep_of(objects.named_in(experiment), section, objects.given()),
        out=None if out is None else Path(out),
        objects=objects,
        allow_changes=allow_changes,
        rerun=[rerun] if isinstance(rerun, str) else [*rerun],
        progress=progress,
    )


def load_sweep(
    out: str | Path,
    *,
    model: Model | None = None,
    train: Train | None = None,
    test: Train | None = None,
    loss: Callable[..., Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    algorithm: Algorithm | None = None,
) -> SweepResult:
    """Returns the `SweepResult` of the sweep in `out`, without changing the folder.

    Its tables, curves and figures need neither the sweep's data nor your code. The sweep may be
    unfinished, or a Flower app's. The objects are only for the runs that you then load, as `load`
    takes them.
    """
    return stored_sweep(RunFolder(out), Objects(model, train, test, loss, collate, algorithm))
