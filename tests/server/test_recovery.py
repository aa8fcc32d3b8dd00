"""Real Ray workers, really killed."""

import gc

import psutil
import pytest
import ray
from prometheus_client import REGISTRY
from torch import nn

import zoo
from auxfed import RunError, UserCodeError, resume
from auxfed.backends.exchange import Exchange
from support import alive, clients, free_port, run, same_bits, untimed, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("running_ray")]

FAULTY = "algorithm.name=faults:Faulty rounds=4 execution.chunk_size=1 local.batch_size=4"
RAY = "execution.backend=ray execution.workers=2"
OBJECTS = {"model": zoo.dropout, "train": clients([9, 12, 7, 20, 8])}


def actors():
    return alive(p for p in psutil.Process().children(recursive=True) if is_actor(p))


def is_actor(process):
    try:
        return "ray::Actor" in " ".join(process.cmdline())
    except psutil.Error:
        return False


@pytest.mark.parametrize("workers", [1, 3])
def test_dropout_gives_the_same_weights_on_any_workers_in_any_order(workers):
    expected = run(FAULTY, **OBJECTS)
    result = run(FAULTY, RAY, f"execution.workers={workers} algorithm.args.wait=0.03", **OBJECTS)
    assert same_bits(result.model, expected.model)
    assert untimed(result.history) == untimed(expected.history)


def test_large_sums_are_merged_by_the_workers(monkeypatch):
    reads, original = [], Exchange._read
    monkeypatch.setattr(Exchange, "_read", staticmethod(lambda s: reads.append(s) or original(s)))
    words, data = "rounds=2 model.args.hidden=[3000] execution.chunk_size=1", clients([5] * 16)
    result = run(words, RAY, "execution.workers=3", train=data)
    assert same_bits(result.model, run(words, train=data).model)
    assert sum(hasattr(each, "handle") for each in reads) <= 4 * 2 * 2  # exchanges and rounds


@pytest.mark.parametrize("fault", ["die", "hang"])
def test_a_lost_worker_costs_only_time(fault, tmp_path, caplog):
    settings = f"algorithm.args.fault={fault} algorithm.args.once={tmp_path}/once"
    result = run(FAULTY, RAY, settings, "execution.timeout_seconds=3", **OBJECTS)
    assert (tmp_path / "once").exists() and "is being replaced" in caplog.text
    assert same_bits(result.model, run(FAULTY, **OBJECTS).model)
    assert all(record["clients"] == [0, 1, 2, 3, 4] for record in result.history)
    wait_for(lambda: not actors())


def test_retries_are_bounded_and_the_run_is_saved(tmp_path):
    with pytest.raises(RunError, match="failed 2 times"):
        run(FAULTY, RAY, "algorithm.args.fault=die execution.retries=1", out=tmp_path, **OBJECTS)
    assert (tmp_path / "checkpoint/round-0000000001.safetensors").exists()


def test_the_users_exception_is_shown_at_once(tmp_path, caplog):
    settings = f"algorithm.args.fault=raise algorithm.args.once={tmp_path}/once"
    with pytest.raises(UserCodeError, match=r"(?s)faults.py.*own mistake.*client 1 in round 2"):
        run(FAULTY, RAY, settings, out=tmp_path / "a", **OBJECTS)  # a retry would have succeeded
    resumed = resume(tmp_path / "a", ["execution.backend=inline"], progress=False, **OBJECTS)
    assert same_bits(resumed.model, run(FAULTY, **OBJECTS).model)


def test_a_module_that_workers_cannot_import_is_named(tmp_path):
    (tmp_path / "shy.py").write_text(
        "import sys, torch\n"
        "if 'default_worker' in sys.argv[0]: import only_on_the_driver\n"
        "def make(): return torch.nn.Linear(5, 3)\n"
    )
    with pytest.raises(UserCodeError, match=r"(?s)shy.py.*only_on_the_driver"):
        run(RAY, f"execution.workers=1 code={tmp_path} model.name=shy:make", train=clients([4]))


def test_ten_runs_leave_nothing_behind_and_the_callers_ray_up():
    port, registered = free_port(), len(list(REGISTRY.collect()))
    for number in range(10):
        backend = RAY + " execution.workers=1" if number % 5 == 0 else ""
        monitor = f"monitor.metrics_port={port} monitor.control_port={free_port()}"
        run(backend, monitor, "rounds=1 monitor.linger_seconds=0", train=clients([4]))
    wait_for(lambda: not actors())
    assert ray.get(ray.put("up")) == "up"
    assert len(list(REGISTRY.collect())) == registered
    assert port not in [c.laddr.port for c in psutil.Process().net_connections()]


def test_memory_is_flat_over_300_rounds_of_a_5_mb_model():
    def used(record):
        if record["round"] in (60, 300):
            gc.collect()
            memory = [p.memory_full_info().pss for p in (psutil.Process(), *actors())]
            sizes.append(sum(memory))  # it counts the pages of the object store that were touched

    sizes = []
    run(
        RAY,
        "execution.workers=1 dtype=float32 rounds=300 local.steps=1 evaluation.every=100",
        model=lambda: nn.Linear(1250, 1000),
        train=clients([2], (1250,)),
        callbacks=[used],
    )
    assert sizes[1] - sizes[0] < 100e6  # a model kept from each round would be 1,200 MB
