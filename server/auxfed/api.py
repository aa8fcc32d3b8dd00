"""`simulate` and `resume`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from auxfed.config.experiment import Experiment, Overrides
from auxfed.preparation.data import Objects
from auxfed.runs import launch
from auxfed.runs.driver import Options
from auxfed.runs.result import Result
from auxfed.storage.folder import RunFolder

Model = nn.Module | Callable[[], nn.Module]
Train = Dataset[Any] | Sequence[Dataset[Any]] | Mapping[Any, Dataset[Any]]
Callbacks = Iterable[Callable[[dict[str, Any]], object]]


def simulate(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    model: Model | None = None,
    train: Train | None = None,
    test: Dataset[Any] | None = None,
    loss: Callable[..., Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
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
        test: The test set for `train`. Without it, `data.test_fraction` is held out.
        loss: A function of (output, target), or a loss such as `nn.CrossEntropyLoss(weight)`, in
            place of the experiment's. It gives one value for each example, or one for the batch.
        collate: Makes a list of examples of any kind into a batch, in place of `data.collate`.
        callbacks: Each is called with every round's record.
        progress: Whether to print the plan and the progress.

    Raises:
        InputError: A setting, a file or the model can't be used.
        DivergedError: The weights or the loss stopped being finite.
        UserCodeError: Your model, loss, dataset or algorithm raised.
        RunError: Workers kept failing, or memory ran out. With `out`, the run can be resumed.
    """
    options = Options(Objects(model, train, test, loss, collate), callbacks, progress)
    return launch.start(experiment, None if out is None else RunFolder(out), options)


def resume(
    out: str | Path,
    overrides: Overrides = (),
    *,
    model: Model | None = None,
    train: Train | None = None,
    test: Dataset[Any] | None = None,
    loss: Callable[..., Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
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
    objects = Objects(model, train, test, loss, collate)
    options = Options(objects, callbacks, progress, allow_changes)
    return launch.resume(RunFolder(out), lambda stored: stored.override(overrides), options)
