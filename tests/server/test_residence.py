"""Clients that have a worker each: their states stay there, and the workers add up and save."""

import os
import random
import re
import signal
from collections import Counter
from functools import reduce
from operator import add

import psutil
import pytest
import torch
from torch import nn

from auxfed import load, resume
from auxfed.backends import residence, sums
from auxfed.backends.collective import Held
from auxfed.backends.exchange import Exchange, ResidentExchange
from auxfed.backends.ray_backend import RayBackend
from auxfed.backends.residence import Residence, ResidentState
from auxfed.backends.shelf import Shelf
from auxfed.network import dispatch
from auxfed.preparation import setup
from auxfed.state.store import ClientStore
from auxfed.storage import checkpoints
from auxfed_client.aggregators.base import added
from auxfed_client.exchange.answering import answer
from support import clients, run, same_bits, untimed, weights

KEEPING = "local.optimizer=adamw local.state=keep local.lr=0.001 local.steps=2 local.batch_size=4"
KEEPING += " execution.chunk_size=1 algorithm.form=per_client"
RAY = "execution.backend=ray execution.workers=3"


def wide():
    """Just over 1 MiB in float64, in a number of weights that three workers can't share evenly."""
    return nn.Sequential(nn.Linear(5, 361), nn.Dropout(), nn.Linear(361, 360), nn.Linear(360, 3))


OBJECTS = {"model": wide, "train": clients([9, 12, 7])}


@pytest.fixture
def calls(monkeypatch):
    """Counts the ways that tensors take on the coordinator."""
    found = Counter()

    def counted(name, original):
        return lambda *args, **kwargs: found.update([name]) or original(*args, **kwargs)

    for name, (owner, method) in {
        "resident": (ResidentExchange, "total"),
        "reduced": (Residence, "reduce"),
        "fetched": (ResidentState, "fetch"),
        "moved": (ResidentState, "exported"),
        "shards": (RayBackend, "with_states"),
        "preflight": (RayBackend, "try_out"),
    }.items():
        monkeypatch.setattr(owner, method, counted(name, getattr(owner, method)))
    return found


def actors():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "ray::Actor" in " ".join(child.cmdline())]


def assert_as_inline(result, *words, **objects):
    expected = run(*words, **(objects or OBJECTS))
    assert same_bits(result.weights(), expected.weights())
    assert untimed(result.history) == untimed(expected.history)
    return expected


@pytest.mark.ray
@pytest.mark.slow
def test_states_stay_on_the_workers_and_a_killed_one_changes_nothing(calls, tmp_path, caplog):
    def kill(record):
        if record["round"] == 2:
            listening = (c for a in actors() for c in a.net_connections() if c.status == "LISTEN")
            assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}
            os.kill(actors()[0].pid, signal.SIGKILL)

    result = run(KEEPING, RAY, "rounds=4", out=tmp_path, callbacks=[kill], **OBJECTS)
    assert "Replaying from round 0" in caplog.text
    assert calls["reduced"] >= 2 * (4 + 2) and calls["shards"] == 1
    assert not (calls["fetched"] or calls["moved"])
    assert len([*tmp_path.glob("checkpoint/clients-*4-*.safetensors")]) == 3
    assert_as_inline(result, KEEPING, "rounds=4")
    extended = resume(tmp_path, ["rounds=5", "execution.backend=inline"], progress=False, **OBJECTS)
    assert_as_inline(extended, KEEPING, "rounds=5")


@pytest.mark.ray
@pytest.mark.slow
def test_workers_that_die_together_after_the_last_round_cost_one_retry(tmp_path):
    def kill(record):
        for actor in actors() if record["round"] == 3 else ():
            actor.kill()

    words = KEEPING, "model.personal=3.* algorithm.name=fedavg execution.retries=1"
    result = run(*words, RAY, out=tmp_path, callbacks=[kill], **OBJECTS)
    expected = run(*words, **OBJECTS)
    for found in (result, load(tmp_path)):
        assert found.status == "finished" and same_bits(found.weights(2), expected.weights(2))
    assert not [*tmp_path.glob("checkpoint/*.partial")]


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_worker_that_is_lost_as_they_add_up_changes_nothing(
    number, calls, monkeypatch, tmp_path, caplog
):
    def dying(self, totals):
        if calls["reduced"] == 2 and not calls["killed"]:
            calls["killed"] += 1
            os.kill(actors()[-1].pid, number)
        return original(self, totals)

    original, words = Residence.reduce, (KEEPING, "algorithm.name=fedavg rounds=4")
    monkeypatch.setattr(Residence, "reduce", dying)
    monkeypatch.setattr("auxfed.backends.scheduler._LEAST_SECONDS", 5)
    result = run(*words, RAY, "checkpoint.every_seconds=0", out=tmp_path, **OBJECTS)
    assert calls["killed"] and "Replaying from round 2" in caplog.text
    assert_as_inline(result, *words)


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "cohort.size=2 rounds=5 algorithm.name=scaffold compression.update=sign",
        "algorithm.name=ditto data.validation_fraction=0.3 evaluation.select=loss",
        "algorithm.name=heterofl",
        "asynchrony.buffer=2 asynchrony.concurrency=3 algorithm.name=fedavg rounds=4",
    ],
)
def test_other_rounds_give_the_same_bits(calls, tmp_path, words):
    result = run(KEEPING, RAY, words, out=tmp_path, **OBJECTS)
    expected = assert_as_inline(result, KEEPING, words)
    assert calls["resident"] and calls["reduced"] and calls["shards"]
    for found in (result, load(tmp_path)):
        assert all(
            same_bits(found.weights(client), expected.weights(client)) for client in range(3)
        )


@pytest.mark.ray
@pytest.mark.slow
def test_workers_that_cant_connect_or_see_the_folder_go_through_ray(
    calls, monkeypatch, tmp_path, caplog
):
    member, shard = residence.Membership, checkpoints._Shard
    monkeypatch.setattr(residence, "Membership", lambda *a: member(*a)._replace(nccl=True))
    monkeypatch.setattr(checkpoints, "_Shard", lambda path, *a: shard(path.with_name("none"), *a))
    run(KEEPING, RAY, "rounds=2", out=tmp_path, **OBJECTS)
    assert len(re.findall("sums go through Ray", caplog.text)) == 1
    assert calls["resident"] and calls["fetched"] and not calls["reduced"]
    assert not [*tmp_path.glob("checkpoint/*.partial")]
    extended = resume(tmp_path, ["rounds=3", "execution.backend=inline"], progress=False, **OBJECTS)
    assert_as_inline(extended, KEEPING)


@pytest.mark.ray
@pytest.mark.slow
def test_a_large_models_preflight_is_a_workers_and_its_sums_are_merged_there(
    calls, monkeypatch, tmp_path
):
    words = KEEPING, "model.personal=3.* evaluation.metrics=[auroc] partition.test_fraction=0.4"
    objects = {"model": wide, "train": clients([15] * 5)}
    words += ("algorithm.name=fedavg",)
    reads, read = [], Exchange._read
    with monkeypatch.context() as patch:
        patch.setattr(setup, "_LARGE_MODEL", 2**20)
        patch.setattr(checkpoints, "_SEGMENT_BYTES", 2**20)
        patch.setattr("auxfed.backends.exchange._READ_BYTES", 2**20)
        patch.setattr(Exchange, "_read", staticmethod(lambda s: reads.append(s) or read(s)))
        run(*words, RAY, "rounds=2", out=tmp_path / "a", **objects)
        assert (calls["preflight"], calls["shards"], calls["resident"]) == (1, 1, 0)
        assert sum(hasattr(each, "handle") for each in reads) == 2
        result = resume(tmp_path / "a", ["rounds=3"], progress=False, **objects)
    expected = assert_as_inline(result, *words, **objects)
    assert same_bits(result.model, expected.model)
    assert same_bits(weights(tmp_path / "a"), expected.weights())


@pytest.mark.parametrize(("count", "mapped"), [(6, 6), (7, 0)])
def test_few_large_segments_stay_in_their_files_and_many_dont(monkeypatch, tmp_path, count, mapped):
    monkeypatch.setattr(checkpoints, "_SEGMENT_BYTES", 8)
    monkeypatch.setattr(checkpoints, "_MOST_MAPPED", 6)
    run("rounds=1 checkpoint.every_seconds=0", out=tmp_path, train=clients([4] * count))
    checkpoints.Checkpoints(tmp_path / "checkpoint", store := ClientStore(1e9)).load(bool)
    files = [each.path for each in psutil.Process().open_files() if str(tmp_path) in each.path]
    assert len(files) == mapped and len(store.rounds) == count


def test_held_sums_note_the_order_in_which_tensors_would_be_added():
    def total(order, terms):
        return terms[order] if isinstance(order, int) else add(*(total(o, terms) for o in order))

    rng = random.Random(0)
    for _ in range(50):
        count = rng.randint(1, 9)
        terms = torch.randn(count, 50, generator=torch.Generator().manual_seed(count))
        senders = [n for n in range(count) if rng.random() < 0.7] or [0]
        tree = sums.of_items(range(count), [rng.randint(1, 9) for _ in range(count)])

        def along(part, value):
            if part.halves:
                return reduce(added, (along(half, value) for half in part.halves))
            return {"a": value(part.item)} if part.item in senders else {}  # noqa: B023

        held = along(tree, lambda n: Held(torch.Size([50]), torch.float32, n))["a"]
        assert total(held.order, terms).equal(along(tree, terms.__getitem__)["a"])


def test_a_resident_state_never_leaves_the_gpu(gpu, monkeypatch):
    """One shelf takes the place of the actors' here, since they don't have the stand-in."""

    def staying(worker, request, chunk, stored):
        (client,) = chunk.ids
        own = {name: shelf.states[key] for name, key in keys.get(client, {}).items()}
        resident = type(chunk)(chunk.seats, resident=True)
        answers, (changes,) = answer(worker, request, resident, [own])
        keys[client] = shelf.put(request.round, client, changes)
        shelf.keep([key for each in keys.values() for key in each.values()])
        return answers, [{}]

    def note(record):
        crossings.append([sum(n > 1000 for n in way) for way in (counts.to_device, counts.to_host)])
        counts.__init__()

    words = KEEPING, "algorithm.name=fedavg evaluation.every=1 execution.device=cuda"
    shelf, keys, crossings = Shelf(), {}, []
    with gpu() as counts:
        expected = run(*words, callbacks=[note], **OBJECTS).weights()
        monkeypatch.setattr(dispatch, "answer", staying)
        found = run(*words, callbacks=[note], **OBJECTS).weights()
    assert same_bits(found, expected) and len(shelf.states) == 3 * 3
    assert (crossings[2], crossings[5]) == ([1 + 3 * 2, 1 + 3 * 2], [1, 1])
