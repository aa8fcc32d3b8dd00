"""Tiny sweeps, and ways to see which of their runs were done."""

import json
from pathlib import Path

from auxfed import sweep
from support import experiment, records

TINY = "rounds=1 local.steps=1 model.name=linear partition.clients=2 execution.engine=loop"
TINY += " data.test_fraction=0.2 data.validation_fraction=0.2 algorithm.name=fedavg"


def swept(out, *overrides, **options):
    return sweep(experiment(TINY, *overrides), out=out, progress=False, **options)


def stamps(out):
    """Tells each run in a sweep's folder from any that is made in its place."""
    files = Path(out).glob("*/metrics.jsonl")
    return {file.parent.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def done_by(out, *overrides, **options):
    """Sweeps, and gives the result with the names of the runs that it did."""
    before = stamps(out)
    result = swept(out, *overrides, **options)
    return result, sorted(name for name, stamp in stamps(out).items() if before.get(name) != stamp)


def rewrite(folder, status=None, **values):
    """Changes a stored run's status, or a value in all its records."""
    lines = (json.dumps(record | values) + "\n" for record in records(folder))
    (folder / "metrics.jsonl").write_text("".join(lines))
    about = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(about | {"status": status or about["status"]}))
