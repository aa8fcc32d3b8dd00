"""From format 1 to format 2: run.json, experiment.yaml, clients.json, checkpoints and sweep.json.

Two releases wrote format 1. The second added keys to it, among them run.json's `settings`.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from auxfed.migrate.data import upgrade_data

Stored = dict[str, Any]

_GROUPS = (
    *("buffers", "algorithm", "outer", "pipeline"),
    *("personal", "best", "participation", "step_size"),
)
_MOST_CLIENTS = 100_000_000
_FOR_ANY_ALGORITHM = ("name", "args", "probe_clients")
_UNREAD = {"a": None, "form": "per_client", "probe_batch_size": 256, "mu": 0.01, "beta": 0.9}


def upgrade_run(run: Stored, experiment: Stored, clients: Stored) -> tuple[Stored, Stored]:
    """Returns today's run.json and experiment. `clients` is the run's clients.json, or empty.

    The experiment may be upgraded already, since a resume writes it before run.json.
    """
    settings = run.get("settings", {})
    rules = {"data.rules": settings.get("data.rules", 1)}
    as_run = _with(experiment, settings | rules)
    upgraded, as_run_now = _upgrade_settings(run, as_run, clients)
    was, now = dict(_leaves(as_run)), dict(_leaves(as_run_now))
    implied = [
        {"key": key, "was": was.get(key), "now": value}
        for key, value in now.items()
        if value != was.get(key)
    ]
    has_new_form = as_run["local"]["optimizer"] != "sgd" or as_run.get("privacy", {}).get("clip")
    if has_new_form and as_run["algorithm"]["name"] == "auxmom":
        implied.append({"key": "algorithm.form", "was": None, "now": as_run["algorithm"]["form"]})
    kept = {key: _at(as_run_now, key) for key in settings if _has(as_run_now, key)}
    upgraded = _new_keys(as_run) | upgraded | {"settings": kept, "implied_settings": implied}
    upgraded["fingerprints"] = _new_fingerprints() | run["fingerprints"]
    return upgraded, _upgrade_settings(run, _with(experiment, rules), clients)[1]


def _upgrade_settings(run: Stored, experiment: Stored, clients: Stored) -> tuple[Stored, Stored]:
    """Expresses what a release did without being asked as settings."""
    if "settings" not in run:
        # The first release had one sampler and PyTorch's kernels alone. It also batched models
        # that are now left to the loop, which differs by rounding.
        engine = "auto" if run["engine"] == "batched" else run["engine"]
        first = {"cohort.sampling": "uniform", "execution.kernels": "pytorch"}
        experiment = _with(experiment, first | {"execution.engine": engine})
    if ":" in experiment["algorithm"]["name"]:
        # A user's class got only its `args`, and its hooks drew for a whole chunk at once.
        used = {k: v for k, v in experiment["algorithm"].items() if k in _FOR_ANY_ALGORITHM}
        changes = {"algorithm": used | _UNREAD, "execution.hooks": "by_chunk"}
        experiment = _with(experiment, changes)
    if experiment["data"]["source"] == "synthetic":  # 0 stood for the default
        args = experiment["data"]["args"].items()
        given = {k: v for k, v in args if v != 0 or k not in ("clients", "examples")}
        experiment = _with(experiment, {"data.args": given})
    if names := clients.get("names"):
        experiment = _with(experiment, _clients_by_name(experiment, names))
    # Each row of text was an example, a dataset was read at the start, and a probe was one pass.
    whole = {"data.pack": False, "data.lazy": False, "local.split_probe": False}
    return upgrade_data(run, _with(experiment, whole))


def _clients_by_name(experiment: Stored, names: list[str]) -> Stored:
    """Names each client whose number is another's name, which is now refused as ambiguous."""

    def named(client: int | str) -> int | str:
        if isinstance(client, str) or client >= len(names) or names[client] == str(client):
            return client
        return names[client] if any(n.isdecimal() and int(n) == client for n in names) else client

    changes: Stored = {}
    if experiment["target"]["kind"] == "client":
        changes["target.client"] = named(experiment["target"]["client"])
    if attackers := experiment.get("attack", {}).get("clients"):
        changes["attack.clients"] = [*map(named, attackers)]
    return changes


def _new_keys(experiment: Stored) -> Stored:
    seed = experiment["seed"]
    return {
        "passes": 0,
        "batched_share": None,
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
    unknown = dict.fromkeys(("as_read", "layers", "weights", "start", "made_by_start"), "unknown")
    return unknown | dict.fromkeys(
        ("tokenizer", "trace", "topology", "loss", "algorithm", "definitions", "shifted")
    )


def upgrade_clients(clients: Stored) -> Stored:
    """Returns a clients.json with today's keys. It has no version of its own."""
    return {"names": None, "sizes": None} | clients


def upgrade_client_scores(clients: Stored) -> list[Stored]:
    """Returns the final accuracies in a clients.json, as lines of clients.jsonl."""
    if not (values := clients.get("accuracy")):
        return []
    line = {"round": clients["round"], "client": [*range(len(values))], "test_accuracy": values}
    return [line | ({"by_labels": True} if clients["scored_on"] == "labels" else {})]


def upgrade_checkpoint(tensors: Stored, header: Stored) -> tuple[Stored, Stored]:
    """Returns a checkpoint's tensors, and a header that has the keys of every group."""
    import torch

    parts = sorted(name.partition("/") for name in tensors)
    keys = {g: [(f"{g}/{key}", key) for first, _, key in parts if first == g] for g in _GROUPS}
    keys |= header.get("keys", {})
    # Every buffer travelled, constant or not. On a simulated clock, that decides who is in time.
    moving = {f"participation/moving/{name}": f"moving/{name}" for _, name in keys["buffers"]}
    keys["participation"] = [*keys["participation"], *moving.items()]
    return tensors | {name: torch.tensor(True) for name in moving}, header | {"keys": keys}


def upgrade_client_states(
    tensors: Stored, declared: Mapping[str, int]
) -> tuple[dict[int, Stored], dict[int, int]]:
    """Cuts a segment's flat rows into named tensors. Also returns the rounds that wrote them.

    `declared` has each tensor's bytes, in the order of a row. The sign of a row's key said whether
    it was a client's state, its probes' residuals, or its state at the best round.
    """
    rows, states, rounds = tensors["rows"], defaultdict[int, Stored](dict), {}
    widths = {name: size // rows.itemsize for name, size in declared.items()}
    probes = {name: width for name, width in widths.items() if name.startswith("probe residual/")}
    if sum(widths.values()) != rows.shape[1]:  # under asynchrony, they were part of the state
        widths = {name: width for name, width in widths.items() if name not in probes}
    best = {f"best/{name}": width for name, width in widths.items() if name.startswith("model/")}
    for key, round, row in zip(
        tensors["ids"].tolist(), tensors["rounds"].tolist(), rows, strict=True
    ):
        client, parts = key, widths
        if key >= 0:
            rounds[client] = round
        elif key >= -_MOST_CLIENTS:
            client, parts = -1 - key, probes
        else:
            client, parts = -1 - _MOST_CLIENTS - key, best
        for name, width in parts.items():
            states[client][name], row = row[:width], row[width:]
    return states, rounds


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
    """Yields each key of each section, with its value."""
    for name, section in experiment.items():
        if isinstance(section, dict):
            yield from ((f"{name}.{key}", value) for key, value in section.items())
