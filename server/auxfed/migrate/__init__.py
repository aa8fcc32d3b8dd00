"""Everything that auxfed knows about earlier formats.

Each `upgrade_…` is a pure function from stored dictionaries to today's. Only the code that reads a
run's folder, a checkpoint or a sweep's manifest may import this package.

Every release opens the runs and sweeps of every earlier one. Reading a run changes nothing, and
resuming it rewrites its folder in the current format. It goes on with the data, the noise and the
accounts that it began with, even where a new run would be refused or would differ. Runs that are
added to its sweep read the data as it does. The changelog lists the exceptions.

Format 1 doesn't describe the model. Once such a run has ended, its records and its global
`weights()` need nothing else. Its clients' own weights, or a killed run's, need the model and the
algorithm. A built-in model's module, `preprocess` and `clients()` read the data again. A run whose
`run.json` has no `settings` has no second copy of them, so don't edit its `experiment.yaml` before
its first resume.
"""

from auxfed.migrate.runs import (
    upgrade_checkpoint,
    upgrade_client_scores,
    upgrade_client_states,
    upgrade_clients,
    upgrade_manifest,
    upgrade_run,
)

__all__ = [
    "upgrade_checkpoint",
    "upgrade_client_scores",
    "upgrade_client_states",
    "upgrade_clients",
    "upgrade_manifest",
    "upgrade_run",
]
