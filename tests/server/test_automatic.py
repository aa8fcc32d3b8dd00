"""`execution.backend: auto`: threads in this process, and then Ray, with the same bits."""

import random
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from aux_opt import Algorithm, Correction
from auxfed import Experiment, UserCodeError
from auxfed.backends import automatic, pace
from auxfed.backends.sums import of_items
from auxfed.backends.threads import ThreadedBackend
from auxfed.network.chunks import choose_chunk_size
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from auxfed.runs import observers
from auxfed_client import baton, gpus
from auxfed_client.kernels import routine
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.model.recipe import ModelRecipe
from auxfed_client.randomness import seed_globals
from auxfed_common.settings.operation import ExecutionSettings
from paths import slow
from support import ROOT, clients, run, same_bits, seeded, untimed

KERNELS = "execution.kernels=256-bit execution.chunk_size=2 local.batch_size=4"
AUTO = "execution.backend=auto execution.workers=3"
SMALL = {"model": zoo.dropout, "train": clients([16] * 7 + [9]), "test": clients([300])[0]}


@pytest.fixture
def passing(monkeypatch):
    """Every call of a kernel passes the baton on. It gives the threads that have made one."""
    threads, original = set(), baton.passed_on

    def passed_on():
        threads.add(threading.current_thread().name)
        return original()

    monkeypatch.setattr(routine, "_LONG", 0)
    monkeypatch.setattr(baton, "passed_on", passed_on)
    monkeypatch.setattr(pace, "START_SECONDS", float("inf"))
    return threads


def assert_same(one, other):
    assert same_bits(one.model, other.model)
    assert untimed(one.history) == untimed(other.history)


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=auxmom",
        slow("algorithm.name=fedavg privacy.clip=0.2 privacy.noise_multiplier=1"),
        slow("algorithm.name=scaffold local.optimizer=adamw local.state=keep"),
        slow("algorithm.name=ditto data.test_fraction=0.25"),
        slow("algorithm.name=fedproto data.test_fraction=0.25"),
        slow("algorithm.name=fedavg asynchrony.concurrency=6 asynchrony.buffer=4"),
    ],
)
def test_threads_give_the_bits_of_one_worker(settings, passing):
    objects = SMALL | ({"test": None} if "test_fraction" in settings else {})
    settings += " system.examples_per_second=10" * ("asynchrony" in settings)
    assert_same(run(KERNELS, settings, AUTO, **objects), run(KERNELS, settings, **objects))
    assert "fedproto" in settings or len(passing - {"MainThread"}) > 1


class Remembers(Algorithm):
    """It keeps a value on `self` across a call of the engine, which is allowed within one hook."""

    threads = set()

    def take_steps(self, message, clients, local):
        self.threads.add(threading.current_thread().name)
        self.scale = 1 + clients.ids[0] / 10
        local.descend()
        return local.descend(Correction(scale=self.scale))


def test_a_users_hook_never_runs_beside_another(passing):
    words = KERNELS, "execution.chunk_size=1"
    threaded = run(*words, AUTO, algorithm=Remembers(), **SMALL)
    assert_same(threaded, run(*words, algorithm=Remembers(), **SMALL))
    assert Remembers.threads == {"MainThread"}  # where a signal reaches it at once


def threaded(stack):
    backend = ThreadedBackend(ExecutionSettings(device="cpu"), stack, lambda seconds: None)
    backend.start(lambda _: object(), None, 2)
    backend.widen(2, lambda _: object())
    return backend


def test_the_random_generators_go_with_the_baton():
    both = threading.Barrier(2, timeout=60)

    def draws(host, meet, seed):
        seed_globals(seed)
        with baton.passed_on():
            meet()
        return [(torch.rand(1).item(), np.random.rand(), random.random())]

    with ExitStack() as stack:
        found = threaded(stack).total(draws, both.wait, of_items([1, 2], [1, 1]))
    assert found == draws(None, tuple, 1) + draws(None, tuple, 2)


def test_the_error_is_that_of_the_first_job_that_fails_whichever_ends_first():
    second_failed = threading.Event()

    def fail(host, _, number):
        if number == 1:
            with baton.passed_on():
                assert second_failed.wait(60)
        second_failed.set()
        raise UserCodeError(f"job {number}")

    with ExitStack() as stack, pytest.raises(UserCodeError, match="job 1"):
        threaded(stack).total(fail, None, of_items([1, 2, 3, 4], [1] * 4))


def test_the_dearest_jobs_start_first_and_the_sum_keeps_its_order():
    started = []

    def note(host, _, number):
        started.append(number)
        return [number]

    with ExitStack() as stack:
        backend = threaded(stack)
        backend.widen(1, lambda _: object())
        found = backend.total(note, None, of_items(range(9), [2, 3, 1, *[4] * 6]))
    assert found == [*range(9)] and started == [1, 0, 2, *range(3, 9)]


@pytest.mark.parametrize(
    ("multiplications", "cohort", "size"),
    [(1e3, 10, 10), (1e6, 10, 5), (4e6, 10, 3), (1e8, 10, 1), (1e6, 10_000, 30)],
)
def test_more_work_on_kernels_makes_more_chunks(multiplications, cohort, size):
    experiment = Experiment().override(
        ["algorithm.name=fedavg", "local.batch_size=8", "local.steps=8"]
    )
    setup = prepare(experiment, Objects())
    info = replace(setup.plan.info, work=multiplications)
    plan = replace(setup.plan, info=info, kernels=VectorUnit(8, 16, False))
    assert choose_chunk_size(setup.problem, plan, setup.trial, cohort, "cpu") == size


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


def rounds_until_it_moves(monkeypatch, rounds, workers, jobs, seconds, side_by_side=1, first=0):
    """Each job takes these seconds. Returns None if the run stays."""
    monkeypatch.setattr(pace, "time", clock := Clock())
    timed = pace.Pace(workers)
    for round in range(1, rounds + 1):
        timed.begin(jobs)
        for job in range(jobs):
            own = seconds + first * (round == 1 and job == 0)
            clock.now += own / side_by_side
            timed.add(own)
            if timed.exchange_pays:
                return round - 1
        if timed.rounds_pay(rounds - round):
            return round
    return None


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"rounds": 12, "workers": 2, "jobs": 10, "seconds": 0.05}, None),
        ({"rounds": 100, "workers": 2, "jobs": 10, "seconds": 0.05}, 2),
        ({"rounds": 5000, "workers": 2, "jobs": 10, "seconds": 0.05, "side_by_side": 2}, None),
        ({"rounds": 100, "workers": 32, "jobs": 32, "seconds": 0.05, "side_by_side": 4}, 2),
        ({"rounds": 5000, "workers": 8, "jobs": 2, "seconds": 0.004}, None),
        ({"rounds": 1000, "workers": 2, "jobs": 2, "seconds": 0.001, "first": 2}, None),
        ({"rounds": 1, "workers": 16, "jobs": 16, "seconds": 5}, 0),
        ({"rounds": 5000, "workers": 16, "jobs": 1, "seconds": 50}, None),
    ],
)
def test_ray_comes_in_only_where_it_repays_its_start(monkeypatch, case, expected):
    assert rounds_until_it_moves(monkeypatch, **case) == expected


def test_ray_is_there_from_the_start_for_a_cluster_several_gpus_or_a_timeout(monkeypatch):
    def needs(cards, **settings):
        monkeypatch.setattr(gpus, "survey", lambda: gpus.Gpus([*range(cards)]))
        return automatic.needs_ray(ExecutionSettings(**settings))

    monkeypatch.delitem(sys.modules, "ray", raising=False)
    assert not (needs(0) or needs(1) or needs(2, device="cpu") or needs(2, backend="inline"))
    assert needs(2) and needs(1, gpus_per_worker=0.5)
    assert needs(0, address="auto") and needs(0, timeout_seconds=9) and needs(0, backend="ray")


def places(monkeypatch):
    """Gives a list of where each round ran."""
    found = []
    monkeypatch.setattr(
        observers.Callback, "round_done", lambda _, run, record: found.append(run.backend.where)
    )
    return found


@pytest.mark.ray
@pytest.mark.parametrize("within_a_round", [False, True])
@pytest.mark.slow
def test_a_run_that_moves_to_ray_keeps_its_bits(monkeypatch, within_a_round):
    words, where = (
        ("execution.chunk_size=2 rounds=4", AUTO, "execution.workers=2"),
        places(monkeypatch),
    )
    monkeypatch.setattr(pace.Pace, "rounds_pay", lambda _, left: left == 2)
    if within_a_round:  # after the first chunk of the steps has staged its clients' states
        calls = iter(range(100))
        monkeypatch.setattr(pace.Pace, "exchange_pays", property(lambda _: next(calls) == 5))
    moved = run(*words, callbacks=[print], **SMALL)
    assert where == (["Ray"] * 4 if within_a_round else ["this process"] * 2 + ["Ray"] * 2)
    assert_same(moved, run(words[0], **SMALL))


TEMPERATURE = {"now": 1.0}


class Tempered(nn.Linear):
    def forward(self, x):
        return super().forward(x) / TEMPERATURE["now"]


@pytest.mark.parametrize("first", [1, pytest.param(3, marks=pytest.mark.ray)])
@pytest.mark.slow
def test_a_callback_that_changes_a_global_keeps_the_run_here_or_brings_it_back(monkeypatch, first):
    def annealed(*words):
        def anneal(record):
            TEMPERATURE["now"] *= 0.7 if record["round"] >= first else 1

        TEMPERATURE["now"] = 1.0
        objects = {"model": lambda: Tempered(5, 30000), "train": SMALL["train"][:4]}
        return run("rounds=5 execution.chunk_size=2", *words, callbacks=[anneal], **objects)

    monkeypatch.setattr(pace.Pace, "rounds_pay", lambda _, left: left == 3)
    automatic_run = annealed(AUTO)
    assert_same(automatic_run, annealed())
    assert any("a callback changes" in each for each in automatic_run.warnings) == (first == 3)


def test_so_does_one_that_changes_what_a_hook_reads(monkeypatch):
    class Annealed(Algorithm):
        def correct(self, message, clients):
            return Correction(scale=TEMPERATURE["now"])

    where = []
    monkeypatch.setitem(TEMPERATURE, "now", 1.0)
    monkeypatch.setattr(pace.Pace, "rounds_pay", lambda _, left: True)
    monkeypatch.setattr(automatic.AutomaticBackend, "_move", lambda _: where.append("Ray"))
    for callback, expected in (
        (lambda r: TEMPERATURE.update(now=1 / (1 + r["round"])), []),
        (id, ["Ray"] * 2),
    ):
        run("execution.chunk_size=2", AUTO, algorithm=Annealed(), callbacks=[callback], **SMALL)
        assert where == expected


@pytest.mark.ray
@pytest.mark.slow
def test_a_global_that_rays_workers_dont_have_keeps_the_run_here(monkeypatch, tmp_path):
    (tmp_path / "scaled_loss.py").write_text(
        "FACTOR = 1\ndef loss(output, target):\n    return FACTOR * output.square().sum(1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("scaled_loss.FACTOR", 0.5)
    monkeypatch.setattr(pace.Pace, "rounds_pay", lambda _, left: True)
    words = f"execution.chunk_size=2 code={tmp_path} loss=scaled_loss:loss"
    result = run(words, AUTO, **SMALL)
    assert_same(result, run(words, **SMALL))
    assert "compute other results" in result.warnings[-1]


def test_a_function_that_returns_one_model_gives_each_worker_its_own():
    net, train = seeded(zoo.dropout), SMALL["train"]
    recipe = ModelRecipe(lambda: net, 0, torch.float64)
    first, second = recipe.build(), recipe.build()
    assert same_bits(first, second) and not {*first.modules()} & {*second.modules()}
    assert same_bits(run(model=lambda: net, train=train).model, run(model=net, train=train).model)


def test_a_run_that_cant_be_sent_to_ray_goes_on_here(monkeypatch):
    class Locked(Algorithm):
        lock = threading.Lock()

    where = places(monkeypatch)
    monkeypatch.setattr(pace.Pace, "rounds_pay", lambda _, left: True)
    result = run("execution.chunk_size=2", AUTO, algorithm=Locked(), callbacks=[print], **SMALL)
    assert where == ["this process"] * 3 and result.status == "finished"
    assert "stays in this process" in result.warnings[-1]


def test_no_property_of_a_workers_holds_a_lock_that_the_baton_could_meet():
    sources = (ROOT / "client").rglob("*.py")
    locking = r"^from functools import .*cached_property|@functools\.cached_property"
    assert not [file for file in sources if re.search(locking, file.read_text(), re.M)]


@pytest.mark.slow
def test_a_short_default_run_imports_only_what_it_uses(tmp_path):
    words = "run", "rounds=1", "data.augment=[RandomHorizontalFlip]", "--out", tmp_path
    command = [sys.executable, "-X", "importtime", "-m", "auxfed", *words]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in printed.stderr.splitlines()}
    assert "this process" in printed.stdout and "torch" in imported
    assert not imported & {"ray", "pandas", "sklearn", "scipy", "torchvision", "torch._dynamo"}
