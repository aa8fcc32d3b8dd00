"""From format 1 to format 2: run.json, experiment.yaml, clients.json, checkpoints and sweep.json.

Two releases wrote format 1. The second added keys to it, among them run.json's `settings`.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from auxfed.migrate.data import upgrade_data

Stored = dict[str, Any]

_GROUPS = (
    *("buffers", "algorithm", "outer", "pipeline"),
    *("personal", "best", "participation", "step_size"),
)


def upgrade_run(run: Stored, experiment: Stored, encoding: Stored | None) -> tuple[Stored, Stored]:
    """Returns today's run.json and experiment. `encoding` is the run's inputs.json, if it has one.

    The experiment may be upgraded already, since a resume writes it before run.json.
    """
    settings = run.get("settings", {})
    rules = {"data.rules": settings.get("data.rules", 1)}
    as_run = _with(experiment, settings | rules)
    upgraded, as_run_now = _upgrade_settings(run, as_run, encoding)
    was, now = dict(_leaves(as_run)), dict(_leaves(as_run_now))
    implied = [
        {"key": key, "was": was.get(key), "now": value}
        for key, value in now.items()
        if value != was.get(key)
    ]
    kept = {key: _at(as_run_now, key) for key in settings if _has(as_run_now, key)}
    upgraded = _new_keys(as_run) | upgraded | {"settings": kept, "implied_settings": implied}
    upgraded["fingerprints"] = _new_fingerprints() | run["fingerprints"]
    return upgraded, _upgrade_settings(run, _with(experiment, rules), encoding)[1]


def _upgrade_settings(
    run: Stored, experiment: Stored, encoding: Stored | None
) -> tuple[Stored, Stored]:
    """Expresses what a release did without being asked as settings."""
    if "settings" not in run:
        # The first release had one sampler and PyTorch's kernels alone. It also batched models
        # that are now left to the loop, which differs by rounding.
        engine = "auto" if run["engine"] == "batched" else run["engine"]
        first = {"cohort.sampling": "uniform", "execution.kernels": "pytorch"}
        experiment = _with(experiment, first | {"execution.engine": engine})
    return upgrade_data(copy.deepcopy(run), copy.deepcopy(experiment), encoding)


def _new_keys(experiment: Stored) -> Stored:
    seed = experiment["seed"]
    return {
        "kernels": "pytorch",
        "kernels_reason": None,
        "personal_weights": 0,
        "higher_is_better": {},
        "goal": None,
        "best_round": None,
        "checkpoint_seconds": 0.0,
        "warnings": [],
        "privacy_seeds": {"noise": seed, "samples": seed, "narrow": True},
        "earlier_privacy": [],
        # These three are derived from the model and the data when they are needed.
        "layout": None,
        "built_in": None,
        "scaling": None,
    }


def _new_fingerprints() -> Stored:
    unknown = dict.fromkeys(("layers", "weights", "start"), "unknown")
    return unknown | dict.fromkeys(("trace", "loss", "algorithm", "definitions"))


def upgrade_clients(clients: Stored) -> Stored:
    """Returns a clients.json with today's keys. It has no version of its own."""
    return {"names": None, "sizes": None} | clients


def upgrade_client_scores(clients: Stored) -> list[Stored]:
    """Returns the final accuracies in a clients.json, as lines of clients.jsonl."""
    if not (values := clients.get("accuracy")):
        return []
    line = {"round": clients["round"], "client": [*range(len(values))], "test_accuracy": values}
    return [line | ({"by_labels": True} if clients["scored_on"] == "labels" else {})]


def upgrade_checkpoint(header: Stored, tensors: Iterable[str]) -> Stored:
    """Returns a checkpoint's header with the keys of every group. `tensors` are their names."""
    parts = sorted(name.partition("/") for name in tensors)
    found = {g: [(f"{g}/{key}", key) for first, _, key in parts if first == g] for g in _GROUPS}
    return header | {"keys": found | header.get("keys", {})}


def upgrade_manifest(manifest: Stored) -> Stored:
    """Drops the digests of the runs' settings. Each run's own folder has them in full."""
    return manifest | {"runs": dict.fromkeys(manifest["runs"])}


def _with(values: Stored, changes: Stored) -> Stored:
    values = copy.deepcopy(values)
    for key, value in changes.items():
        *sections, last = key.split(".")
        place = values
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    return values


def _has(values: Stored, key: str) -> bool:
    section, _, last = key.rpartition(".")
    return last in (_at(values, section) if section else values)


def _at(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values[part]
    return values


def _leaves(experiment: Stored) -> Iterator[tuple[str, Any]]:
    """Yields each section's settings, and each key of `data.args` by itself."""
    for name, section in experiment.items():
        for key, value in section.items() if isinstance(section, dict) else ():
            if (name, key) == ("data", "args"):
                yield from ((f"data.args.{option}", each) for option, each in value.items())
            else:
                yield f"{name}.{key}", value
