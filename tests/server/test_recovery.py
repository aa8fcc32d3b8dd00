"""Real Ray workers, really killed."""

import gc
import logging
import re
import time

import psutil
import pytest
import ray
from prometheus_client import REGISTRY
from ray._private import internal_api, state
from torch import nn

import zoo
from auxfed import RunError, UserCodeError, resume
from auxfed.backends.allocator import release_freed_memory
from auxfed.backends.exchange import Exchange
from auxfed.backends.ray_backend import _Actors
from support import alive, clients, free_port, run, same_bits, untimed, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("running_ray")]

FAULTY = "algorithm.name=faults:Faulty rounds=4 execution.chunk_size=1 local.batch_size=4"
RAY = "execution.backend=ray execution.workers=2"
UNEVEN_PACE = "algorithm.args.wait=0.03"  # so that tasks finish out of order
OBJECTS = {"model": zoo.dropout, "train": clients([9, 12, 7, 20, 8])}


def actors():
    return alive(p for p in psutil.Process().children(recursive=True) if is_actor(p))


def is_actor(process):
    try:
        return "ray::Actor" in " ".join(process.cmdline())
    except psutil.Error:
        return False


@pytest.mark.slow
def test_three_workers_merge_large_sums_to_the_same_bits_in_any_order(monkeypatch):
    def wide():
        return nn.Sequential(nn.Linear(5, 3000), nn.Dropout(), nn.Linear(3000, 3))

    reads, original = [], Exchange._read
    monkeypatch.setattr(Exchange, "_read", staticmethod(lambda s: reads.append(s) or original(s)))
    words, objects = (FAULTY, "rounds=2 local.steps=2"), {"model": wide, "train": clients([5] * 16)}
    result = run(*words, RAY, "execution.workers=3", UNEVEN_PACE, **objects)
    expected = run(*words, **objects)
    assert same_bits(result.model, expected.model)
    assert untimed(result.history) == untimed(expected.history)
    assert 0 < sum(hasattr(each, "handle") for each in reads) <= 4 * 2 * 2  # exchanges and rounds


@pytest.mark.parametrize(
    ("fault", "settings", "said"),
    [
        ("die", "execution.workers=1", "was lost"),  # its replacement must finish the run
        pytest.param(
            "hang",
            f"execution.timeout_seconds=3 {UNEVEN_PACE}",
            "was silent",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["die", "hang"],
)
@pytest.mark.slow
def test_a_lost_worker_costs_only_time(fault, settings, said, tmp_path, caplog):
    fault = f"algorithm.args.fault={fault} algorithm.args.once={tmp_path}/once"
    result, expected = run(FAULTY, RAY, fault, settings, **OBJECTS), run(FAULTY, **OBJECTS)
    assert (tmp_path / "once").exists() and re.search(f"{said}.*is being replaced", caplog.text)
    assert same_bits(result.model, expected.model)
    assert untimed(result.history) == untimed(expected.history)
    assert all(record["clients"] == [0, 1, 2, 3, 4] for record in result.history)
    wait_for(lambda: not actors())


@pytest.mark.slow
def test_a_workers_warning_is_kept_in_the_run():
    class Wary(nn.Linear):
        def forward(self, x):
            if ray.get_runtime_context().get_actor_id():
                logging.getLogger("auxfed").warning("from a worker")
            return super().forward(x)

    words = "execution.backend=ray execution.workers=1 execution.engine=loop rounds=1"
    assert run(words, model=Wary(5, 3), train=clients([4])).warnings == ["from a worker"]


@pytest.mark.slow
def test_retries_are_bounded_and_the_run_is_saved(tmp_path):
    with pytest.raises(RunError, match="failed 2 times"):
        run(FAULTY, RAY, "algorithm.args.fault=die execution.retries=1", out=tmp_path, **OBJECTS)
    assert (tmp_path / "checkpoint/round-0000000001.safetensors").exists()


@pytest.mark.slow
def test_the_users_exception_is_shown_at_once(tmp_path):
    settings = f"algorithm.args.fault=raise algorithm.args.once={tmp_path}/once"
    settings += " execution.workers=1"
    with pytest.raises(UserCodeError, match=r"(?s)faults.py.*own mistake.*client 1 in round 2"):
        run(FAULTY, RAY, settings, out=tmp_path / "a", **OBJECTS)  # a retry would have succeeded
    resumed = resume(tmp_path / "a", ["execution.backend=inline"], progress=False, **OBJECTS)
    assert same_bits(resumed.model, run(FAULTY, **OBJECTS).model)


@pytest.mark.slow
def test_a_module_that_workers_cannot_import_is_named(tmp_path):
    (tmp_path / "shy.py").write_text(
        "import sys, torch\n"
        "if 'default_worker' in sys.argv[0]: import only_on_the_driver\n"
        "def make(): return torch.nn.Linear(5, 3)\n"
    )
    with pytest.raises(UserCodeError, match=r"(?s)shy.py.*only_on_the_driver"):
        run(RAY, f"execution.workers=1 code={tmp_path} model.name=shy:make", train=clients([4]))


@pytest.mark.slow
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


def megabytes_in_use(worker):
    def own(actor=None):
        """Leaves out what the allocator keeps for later, and the object store's shared pages."""
        gc.collect()
        release_freed_memory()
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6

    sizes = {"coordinator": own(), "worker": ray.get(worker.__ray_call__.remote(own))}
    store = internal_api.get_memory_info_reply(state.state).store_stats
    return sizes | {
        "object store": (store.object_store_bytes_used + store.spilled_bytes_total) / 1e6
    }


@pytest.mark.slow
def test_memory_is_flat_over_the_rounds_of_a_5_mb_model(monkeypatch):
    """Ray frees objects late, so each reading is the least of several, with the run held still."""

    def measure(record):
        if record["round"] in (20, 80):
            ((worker, _),) = spawned
            samples = [time.sleep(0.4) or megabytes_in_use(worker) for _ in range(4)]
            least.append({place: min(each[place] for each in samples) for place in samples[0]})

    least, spawned, spawn = [], [], _Actors.spawn
    monkeypatch.setattr(_Actors, "spawn", lambda pool: spawned.append(spawn(pool)) or spawned[-1])
    run(
        RAY,
        "execution.workers=1 dtype=float32 rounds=80 local.steps=1 evaluation.every=20",
        model=lambda: nn.Linear(1250, 1000),
        train=clients([2], (1250,)),
        callbacks=[measure],
    )
    early, late = least
    assert early["object store"] > 5  # the client's row, which shows that the store is seen
    growth = {place: late[place] - early[place] for place in early}
    assert max(growth.values()) < 20, growth  # a model kept from each round would be 300 MB
