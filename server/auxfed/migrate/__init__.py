"""Everything that auxfed knows about earlier formats.

Each `upgrade_…` is a pure function from stored dictionaries to today's. Only the code that reads a
run's folder, a checkpoint or a sweep's manifest may import this package.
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
