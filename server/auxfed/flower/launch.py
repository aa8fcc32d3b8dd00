"""The ways into a Flower app's run: start one, sweep over several, or resume one.

The message API, the older `Strategy` and `NumPyClient`, workflows, mods and `Context.state` all
work. Client i has the `partition-id` i and the node id 1,000,000 + i. auxfed installs none of the
app's dependencies, and turns Flower's telemetry off. Files that the app writes go where it says,
which is usually the working folder, so a sweep's runs may overwrite one another's.

A `KEY=VALUE` changes the app's run config, and text needs no quotes. A key that the run config
lacks may be one of `execution.*`, `monitor.*` and `checkpoint.*`. The clients run on Ray unless
`execution.backend` is `inline`. States beyond `execution.state_memory_gb` go to disk, and the keys
that concern engines are refused.

Commas in a value, in `--seed` or in `--clients` make a sweep, so quote text that has one, as in
`'layers="64,32"'`. A sweep's runs take turns on the same workers, and it writes `summary.csv` and
one report. The same `--out` continues it or adds to it. After an edit to the app it needs
`--allow-changes`, which sets the earlier runs aside. It goes on past a run whose `ServerApp`
raises, and then exits with 1.

A client's exception reaches the strategy as Flower's error reply, and leaves the client's state as
it was. The first tracebacks are shown as warnings. The command exits with 2 if every client that
was asked to train failed, if a component can't be imported, or if the strategy waits for more
clients than there are. It exits with 1 after an exception in the `ServerApp`, and with 3 if the
final weights hold NaN.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from auxfed.config.flower import SECTIONS, FlowerExperiment
from auxfed.config.grid import combinations, count_combinations, parse_grid
from auxfed.config.reading import apply_overrides, parse_overrides
from auxfed.config.resuming import alters_rounding
from auxfed.flower.project import Project, check_flower
from auxfed.storage import manifest
from auxfed.storage.folder import RunFolder
from auxfed.sweeps.spec import check_size
from auxfed_common.definitions import edited
from auxfed_common.errors import InputError
from auxfed_common.imports import import_for_good

Claim = Callable[[str], AbstractContextManager[Path]]
"""Gives the folder for the results, from the app's name."""


def start(
    app: Path, clients: str, seeds: str, overrides: Sequence[str], claim: Claim, allow_changes: bool
) -> None:
    """Runs an app, or a sweep if the clients, the seed or the run config has several values."""
    project = Project.read(app)
    config, own = project.parse(overrides)
    sizes = parse_grid([f"clients={clients}", f"seed={seeds}"])
    if varied := [key for key, values in own.items() if len(values) > 1]:
        raise InputError(f"{varied[0]}: a sweep varies --clients, --seed and the app's run config")
    check_size(runs := count_combinations(config) * count_combinations(sizes))
    shared = apply_overrides({"app": project.folder, "name": project.name}, *combinations(own))
    experiments = [
        FlowerExperiment.from_dict(shared | size | {"run_config": project.config | chosen})
        for chosen in combinations(config)
        for size in combinations(sizes)
    ]
    _import()
    from auxfed.flower.session import open_session
    from auxfed.flower.sweep import run_sweep

    with claim(project.folder.name) as out:
        folder = RunFolder(out)
        if runs > 1 or (folder.path / manifest.NAME).exists():
            run_sweep(project, experiments, sorted(config), folder, allow_changes)
            return
        folder.check_unused()
        with open_session(project, experiments[0], experiments[0].clients) as session:
            session.run(experiments[0], folder, is_new=True)


def resume(folder: RunFolder, overrides: Sequence[str], allow_changes: bool) -> None:
    """Continues a run. Only where it works, and how it is watched and saved, may change."""
    stored, changes = folder.flower_experiment(), parse_overrides(overrides)
    if fixed := [key for key in changes if key.partition(".")[0] not in ("app", *SECTIONS)]:
        raise InputError(f"{fixed[0]}: a Flower app's run can't change it when it is resumed")
    experiment = stored.override(changes)
    if not allow_changes and (rounding := edited(stored.rounding(), experiment.rounding())):
        raise alters_rounding(rounding[0])
    project = Project.read(experiment.app)
    _import()
    from auxfed.flower.session import open_session

    with open_session(project, experiment, experiment.clients) as session:
        session.run(experiment, folder, allow_changes)


def _import() -> None:
    check_flower()
    import_for_good("auxfed.flower.session")
