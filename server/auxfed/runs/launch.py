"""The ways into a run: start it, resume it, or do whichever its folder needs."""

from collections.abc import Callable
from functools import partial

from auxfed.config.experiment import Experiment
from auxfed.config.resuming import check_changes, with_choices_of, with_implied
from auxfed.runs import metadata
from auxfed.runs.driver import Options, run_experiment
from auxfed.runs.result import Result
from auxfed.storage.folder import RunFolder
from auxfed_common.errors import InputError


def start(experiment: Experiment, folder: RunFolder | None, options: Options) -> Result:
    """Runs an experiment from its first round, in an unused folder or in none."""
    if folder:
        folder.check_unused()
    elif experiment.checkpoint.snapshot_every:
        raise InputError("checkpoint.snapshot_every: it needs a run folder to write in, as `out`")
    return run_experiment(experiment, folder, options)


def resume(
    folder: RunFolder, change: Callable[[Experiment], Experiment], options: Options
) -> Result:
    """Continues the run in `folder`. `change` makes the experiment to run from the stored one."""
    folder.metadata()  # don't leave a lock file in a folder that isn't a run's
    with folder.locked(options.lock_seconds):
        earlier, experiment = folder.metadata(), change(folder.experiment())
        check_changes(folder.experiment_as_run(), experiment, options.allow_changes)
        metadata.check_objects(earlier, options.objects, "resume")
        return run_experiment(experiment, folder, options, earlier)


def start_or_resume(experiment: Experiment, folder: RunFolder, options: Options) -> Result:
    """Continues the run in `folder` as this experiment, or starts it if there is none."""
    if not folder.metadata_file.exists():
        return start(experiment, folder, options)
    asked = with_implied(experiment, folder.metadata()["implied_settings"])
    return resume(folder, partial(with_choices_of, asked=asked), options)
