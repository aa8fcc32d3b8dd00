"""Algorithms as people write them: with noise, queues, slips and settings of their own."""

import sys
from typing import Literal

import pytest
import torch
from torch import nn

from aux_opt import Algorithm, Correction, algorithms
from auxfed import Experiment, InputError, resume
from support import clients, flat, run, same_bits, seeded

OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([6, 9, 4])}
MODEL = flat(OBJECTS["model"])


def straight_and_resumed(words, folder):
    words += "" if "local.epochs" in words else " local.steps=1"
    run(words, "rounds=2", out=folder, **OBJECTS)
    resumed = resume(folder, ["rounds=4"], progress=False, **OBJECTS)
    return run(words, "rounds=4", **OBJECTS).model, resumed.model


@pytest.mark.parametrize("hook", ["probe_at", "broadcast", "correct", "send", "aggregate"])
def test_a_hooks_noise_is_fresh_in_each_round_and_follows_the_seed(hook, tmp_path):
    noisy = f"algorithm.name=hooks:Noisy algorithm.args.hook={hook} local.lr=1 local.steps=1"
    first = flat(run(noisy, "rounds=1", out=tmp_path, **OBJECTS).model) - MODEL
    other_seed = flat(run(noisy, "rounds=1 seed=1", **OBJECTS).model) - MODEL
    straight = run(noisy, "rounds=2", **OBJECTS).model
    second = flat(straight) - MODEL - first
    assert min((first - second).abs().min(), (first - other_seed).abs().min()) > 1e-6
    assert same_bits(straight, resume(tmp_path, ["rounds=2"], progress=False, **OBJECTS).model)


def test_each_clients_noise_is_its_own():
    words = "algorithm.name=hooks:Noisy algorithm.args.hook=send rounds=1 local.steps=1"
    data = clients([2] * 100, (50,))
    model = seeded(lambda: nn.Linear(50, 20))
    move = flat(run(words, model=model, train=data).model) - flat(model)
    assert move.std() == pytest.approx(100**-0.5, rel=0.1)  # the mean of 100 draws


def test_what_a_constructor_draws_is_the_same_on_resuming(tmp_path):
    assert same_bits(*straight_and_resumed("algorithm.name=hooks:Masked", tmp_path))


@pytest.mark.parametrize("keys", ["numpy", "pair"])
def test_a_queue_in_the_state_comes_back_in_order(keys, tmp_path):
    words = f"algorithm.name=hooks:Queue algorithm.args.keys={keys}"
    assert same_bits(*straight_and_resumed(words, tmp_path))


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("names", ["[prev,cur]", "[cur,prev]"])
def test_assignments_to_a_clients_state_are_as_written(names, engine):
    words = f"algorithm.name=hooks:Fibonacci algorithm.args.names={names} execution.engine={engine}"
    move = flat(run(words, "rounds=6 local.steps=1", **OBJECTS).model) - MODEL
    torch.testing.assert_close(move, torch.full_like(move, 0 + 0 + 1 + 2 + 4 + 7))


def test_a_built_in_key_that_shares_a_name_with_a_users_setting_is_refused():
    words = "algorithm.name=hooks:Pulled algorithm.mu=1"
    with pytest.raises(InputError, match=r"doesn't reach hooks:Pulled.*Set algorithm\.args\.mu"):
        run(words, **OBJECTS)
    own = run(words, "algorithm.args.mu=2", **OBJECTS)
    assert same_bits(own.model, run("algorithm.name=fedprox algorithm.mu=2", **OBJECTS).model)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_client_hooks_see_the_round_its_step_size_and_moves_of_their_own(engine):
    words = f"algorithm.name=hooks:Clocked execution.engine={engine} local.lr=0.3"
    move = flat(run(words, "local.schedule=linear", **OBJECTS).model) - MODEL
    torch.testing.assert_close(move, torch.full_like(move, 1 * 0.3 + 2 * 0.2 + 3 * 0.1))


STATEFUL = "auxmvr/per_client", "ditto", "moon", "scaffold"
NEED_MORE_LAYERS = ("fedbabu",)
ONLY_WITH = {
    "auxmom/undo": "privacy.clip=0.1 privacy.noise_multiplier=1",
    "gradient_tracking": "local.epochs=null topology=ring",
    "mtgc": "local.epochs=null topology=hierarchy topology.groups=2 topology.every=2",
}


@pytest.mark.parametrize(
    "key",
    [
        pytest.param(k, marks=() if k in STATEFUL else pytest.mark.slow)
        for k in algorithms.ALGORITHMS
        if k not in NEED_MORE_LAYERS
    ],
)
@pytest.mark.slow
def test_every_built_in_algorithm_agrees_across_engines_and_resumes(key, tmp_path, caplog):
    name, _, form = key.partition("/")
    words = f"algorithm.name={name} algorithm.form={form or 'shared'} cohort.size=2"
    words += " local.epochs=1 local.batch_size=3" + " model.personal=bias" * (name == "fedrep")
    words += " local.epochs=null" * (name == "data_parallel")
    words += " local.optimizer=adam local.state=keep" * (name == "desloc")
    words += f" {ONLY_WITH.get(key, '')}"
    straight, resumed = straight_and_resumed(words, tmp_path)
    plain = run(words, "rounds=4 execution.engine=loop", **OBJECTS).model
    assert same_bits(straight, resumed) and not caplog.text
    torch.testing.assert_close(flat(straight), flat(plain), rtol=0, atol=1e-9)


class Shifted(Algorithm):
    """Declares a key of its own, its own default for a shared one, and reads one of `local`."""

    def __init__(
        self, local_lr: float, shift: float = 2.0, mu: float = 3.0, sign: Literal[1, -1] = 1
    ):
        if shift < 0:
            raise ValueError("shift can't be negative")
        self.offset = sign * shift * mu / local_lr

    def correct(self, message, clients):
        return Correction(scale=0, offset=clients.weight.new_full((18,), self.offset))


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "aux_opt.algorithms.shifted", sys.modules[__name__])
    monkeypatch.setitem(algorithms.ALGORITHMS, "fedavg", "shifted:Shifted")


@pytest.mark.parametrize(
    ("words", "move"),
    [("", -6), ("algorithm.shift=1e0 algorithm.sign=-1 algorithm.mu=2", 2)],
)
def test_a_constructor_declares_an_algorithms_settings(words, move, registered, tmp_path):
    run("algorithm.name=fedavg local.steps=1 rounds=1", words, out=tmp_path, **OBJECTS)
    result = resume(tmp_path, ["rounds=2"], progress=False, **OBJECTS)
    torch.testing.assert_close(flat(result.model), MODEL + 2 * move)
    with pytest.raises(InputError, match=r"algorithm\.shift: a resumed run can't change it"):
        resume(tmp_path, ["algorithm.shift=7"], progress=False, **OBJECTS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algorithm.shif=1", r"algorithm\.shif: there is no such key\. Did you mean 'shift'"),
        ("algorithm.shift=far", r"algorithm\.shift: expected a valid number"),
        ("algorithm.shift=.nan", r"algorithm\.shift: expected a finite number"),
        ("algorithm.shift=-1", "algorithm: fedavg: shift can't be negative"),
        ("algorithm.local_lr=1", "no such key"),
        ("algorithm.name=hooks:Queue algorithm.keys=pair", r"Set algorithm\.args\.keys"),
        ("algorithm.name=fednova local.optimizer=adam", "only for local.optimizer: sgd"),
    ],
)
def test_a_wrong_setting_of_an_algorithm_is_named(words, message, registered):
    with pytest.raises(InputError, match=message):
        run("algorithm.name=fedavg", words, **OBJECTS)


def test_other_algorithms_ignore_a_declared_key(registered):
    assert Experiment().override(["algorithm.shift=5"]).algorithm.mu == 0.01
    assert same_bits(
        run("algorithm.name=auxmom algorithm.shift=5", **OBJECTS).model, run(**OBJECTS).model
    )
