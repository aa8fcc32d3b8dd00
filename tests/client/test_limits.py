"""Sizes past the memory are refused before anything of that size is allocated."""

import sys
import tracemalloc
from contextlib import contextmanager

import psutil
import pytest

from auxfed import InputError
from auxfed.studies.day_night import write_trace
from auxfed_common import machine
from support import experiment, run

SYNTHETIC = "data.source=synthetic data.normalize=false model.name=linear cohort.size=2"
MANY_EXAMPLES = "data.args.clients=50000 data.args.examples=20000"


@contextmanager
def allocating_under(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("data.args.clients=100000000", "data.args.clients"),
        ("partition.clients=100000000 partition.kind=dirichlet", "partition.clients"),
        ("data.args.clients=50000000 data.args.features=100000000", "data.args.features"),
        (f"{MANY_EXAMPLES} partition.path=p.json", "partition.path"),
    ],
)
def test_generated_data_that_cant_fit_is_refused_unmade(monkeypatch, settings, named):
    monkeypatch.setattr(machine, "memory", lambda: 24 * 10**9)
    with allocating_under(10**8), pytest.raises(InputError, match=f"{named}.* the limit is 6 GB"):
        run(SYNTHETIC, settings)


def test_a_helper_that_needs_a_label_for_too_many_examples_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 3 * 10**8)
    with pytest.raises(InputError, match=r"helper\.kind: a list of all 10,000,000"):
        run(SYNTHETIC, "data.args.clients=1000000 data.args.examples=10 helper.kind=unlabeled")


def test_a_trace_for_too_many_clients_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "memory", lambda: 10**9)
    with pytest.raises(InputError, match="A trace of 1,000,000 clients would take"):
        write_trace(experiment(SYNTHETIC, "data.args.clients=1000000"), tmp_path / "t.csv", 8, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_under_ulimit_only_the_address_space_that_is_left_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**9, before[1]))
    try:
        with pytest.raises(InputError, match=r"0\.32 GB, .* address space that is left"):
            run(SYNTHETIC, "data.args.clients=5000000")
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


@pytest.mark.parametrize("given", ["clients=0", "examples=0", "seed=0.5", "iid=no_", "beta=-1"])
def test_a_senseless_argument_of_the_generator_is_refused(given):
    with pytest.raises(InputError, match=rf"data\.args.*{given.partition('=')[0]}"):
        run(SYNTHETIC, f"data.args.{given}")
