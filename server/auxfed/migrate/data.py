"""Says in a run.json of format 1 how its release read the data."""

from typing import Any


def upgrade_data(
    run: dict[str, Any], experiment: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a run.json and an experiment that give a run of format 1 the data that it had.

    `data_readers` names a class in `readers.py`. What a folder's names meant can't be a setting,
    since that depends on the folder, and inputs.json is used as any run's is.
    """
    data = dict(experiment["data"])
    release = "first release" if data.pop("rules", 1) == 1 else "second release"
    added: dict[str, Any] = {"data_readers": release}
    if run.get("input_mean") is not None:
        added["data_moments"] = {"mean": run["input_mean"], "std": run["input_std"]}
    return run | added, experiment | {"data": data}
