"""The ways into a run: start it, resume it, or do whichever its folder needs.

A resumed run may change `rounds`, `evaluation.patience`, `system.budget_seconds`, `model.save`,
`monitor.*`, `checkpoint.*`, where the work runs and where the data lies. Those may be set on the
command line or in its `experiment.yaml`. It may also drop a metric, and supply
`evaluation.outputs`. Its last round is always evaluated.

These changes need `--allow-changes`:

- A setting that alters rounding, a layer of the model, or a loss or an algorithm that was given as
  an object.
- Your code. That is any loaded module that is neither installed nor auxfed's, an installed one that
  defines the model, loss, algorithm, compressor, rule or attack, and what those use in the main
  script.

These are refused, and a refusal changes nothing in the folder:

- A change to any other setting, to the data or to the trace.
- More rounds, once a cosine or linear schedule has ended at 0 or `privacy.epsilon` is spent.
- A run whose `checkpoint/`, or a part of whose `metrics.jsonl`, is gone.
- A folder that another process holds, or whose format is unknown. On a file system without `flock`,
  a run renews a lease instead, so after a kill on another host resuming waits 30 s for that to run
  out.
"""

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
