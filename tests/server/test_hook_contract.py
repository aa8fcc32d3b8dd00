"""A hook that the user writes takes effect as written, or the run is refused."""

import itertools
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from aux_opt import Algorithm, Channel, Correction, Costs, Probe
from aux_opt.algorithms.auxmom import SharedAuxMOM
from aux_opt.algorithms.feddyn import FedDyn
from aux_opt.algorithms.fednova import FedNova
from aux_opt.algorithms.scaffold import Scaffold
from auxfed import InputError
from support import ROOT, clients, flat, run, same_bits, seeded

MODEL, DATA = seeded(lambda: nn.Linear(5, 3)), clients([6, 9, 4, 12])
OBJECTS = {"model": MODEL, "train": DATA}
X, SHARES = flat(MODEL), torch.tensor([6, 9, 4, 12]).double() / 31
ONE_STEP = "rounds=1 local.steps=1 local.batch_size=full"
PRIVATE = "privacy.clip=100 privacy.noise_multiplier=0"


def loss_and_move(dataset):
    loss = cross_entropy(MODEL(dataset.tensors[0]), dataset.tensors[1])
    gradient = torch.autograd.grad(loss, [*MODEL.parameters()])
    return loss.detach(), -0.05 * torch.cat([part.flatten() for part in gradient])


LOSSES, MOVES = map(torch.stack, zip(*map(loss_and_move, DATA), strict=True))


def algorithm(base=Algorithm, **members):
    return type("Own", (base,), members)()


def move(own, *words):
    return flat(run(ONE_STEP, *words, algorithm=own, **OBJECTS).model) - X


def test_send_is_called_without_channels():
    own = algorithm(send=lambda self, message, clients, steps: {"delta": -3 * steps.delta()})
    torch.testing.assert_close(move(own), -3 * SHARES @ MOVES)


@pytest.mark.parametrize("chunks", ["engine=loop", "chunk_size=2", "chunk_size=4"])
def test_collected_rows_come_in_the_order_of_the_ids(chunks):
    def rows(self, message, clients, steps):
        return {"moves": steps.delta(), "loss": steps.loss}

    def aggregate(self, state, received):
        torch.testing.assert_close((received["moves"], received["loss"]), (MOVES, LOSSES))
        assert list(self.context.losses.values()) == received["loss"].tolist()
        return state, received["moves"][1]

    channels = {"moves": Channel(), "loss": Channel("number")}
    members = {"send": rows, "aggregate": aggregate, "channels": channels}
    own = algorithm(collected=("moves", "loss"), **members)
    torch.testing.assert_close(move(own, f"execution.{chunks}"), MOVES[1])


def median():
    return algorithm(
        collected=("delta",),
        aggregate=lambda self, state, received: (state, received["delta"].median(0).values),
    )


def test_collected_rows_are_attacked_and_compressed():
    words = "compression.update=sign attack.kind=sign_flip attack.clients=[2]"
    sent = MOVES.sign() * MOVES.abs().mean(1, keepdim=True) * torch.tensor([[1], [1], [-1], [1]])
    torch.testing.assert_close(move(median(), words), sent.median(0).values)


def returning(hook, result, **members):
    return algorithm(**{hook: lambda self, *arguments: result}, **members)


@pytest.mark.parametrize(
    ("own", "said"),
    [
        (returning("aggregate", ({}, X.sum())), r"Δ must be a tensor of shape \[18\], not \[\]"),
        (returning("aggregate", ({}, X[:1])), r"Δ must be .* not \[1\]"),
        (returning("aggregate", ({}, X[None])), r"Δ must be .* not \[1, 18\]"),
        (returning("aggregate", ({}, 0.0)), "Δ must be .* not float"),
        (returning("aggregate", (X, {})), "the new state.* must be a dictionary"),
        (returning("start", None), "first state must be a dictionary"),
        (returning("probe_at", {"x": X.sum()}, probe=Probe()), "point 'x' must be"),
        (returning("probe_at", {"y": X}, probe=Probe(with_update=True)), 'point named "x"'),
        (returning("correct", Correction(offset=X.sum())), "offset must be"),
        (returning("correct", Correction(first=X[:1])), "first must be"),
        (
            returning("send", {"moves": MOVES}),
            "Declare what it gives in the algorithm's `channels`",
        ),
        (returning("send", {"delta": X}), "a row for each client"),
        (algorithm(broadcast=lambda self, state, x, g: (state, {"x": x.mul_(2)})), "write to x"),
        (algorithm(take_steps=lambda s, m, c, at: at.descend(start=at.x.mul_(2))), "to local.x"),
    ],
)
def test_a_result_that_would_broadcast_or_get_lost_is_refused(own, said):
    with pytest.raises(InputError, match=said):
        move(own)


def unused(self, *arguments):
    raise AssertionError


@pytest.mark.parametrize(
    ("own", "words", "said"),
    [
        (algorithm(aggregrate=unused), "", "has aggregrate.*Did you mean aggregate"),
        (algorithm(Scaffold, corect=unused), "", "has corect.*Did you mean correct"),
        (algorithm(client_states=("m",)), "", "Did you mean client_state"),
        (algorithm(cost=Costs(gradients_per_step=2)), "", "Did you mean costs"),
        (algorithm(send=unused, train=unused), "", "send, which its own train never calls"),
        (algorithm(probe_at=unused), "", "called only for a probe"),
        (algorithm(keeps_own_model=True), "", "nothing would train"),
        (algorithm(channels=3), "", "channels must be a dictionary"),
        (algorithm(collected=("moves",)), "", "isn't one of its channels"),
        (
            median(),
            "aggregation.rule=krum aggregation.tolerate=0",
            "to combine the rows of every channel itself",
        ),
        (median(), PRIVATE, "noise covers only their sum"),
    ],
)
def test_a_hook_that_would_have_no_effect_is_refused(own, words, said):
    with pytest.raises(InputError, match=said):
        move(own, words)


def test_a_helper_method_may_have_a_name_close_to_a_hooks():
    class Own(Algorithm):
        def sends(self, steps):
            return steps.moves.scaled(2)

        def send(self, message, clients, steps):
            return {name: self.sends(steps) for name in ["delta"]}

    torch.testing.assert_close(move(Own()), 2 * SHARES @ MOVES)


class SharesItsMean(Algorithm):
    def aggregate(self, state, received):
        return state, received["share"] * received["delta"]


@pytest.mark.parametrize("own", [Scaffold(), FedDyn(0.1), SharesItsMean()])
def test_a_mean_over_the_population_is_refused_with_a_draw_by_size(own):
    with pytest.raises(InputError, match=r"cohort\.sampling: .* mean over all the clients'"):
        move(own, "cohort.size=2 cohort.sampling=by_size")


def test_a_built_in_algorithm_given_as_an_object_is_the_one_of_that_name():
    words = "asynchrony.concurrency=2 asynchrony.buffer=2 local.steps=2"
    given = run(words, algorithm=SharedAuxMOM(0.7, probe_batch_size=256), **OBJECTS)
    assert same_bits(given.model, run(words, "algorithm.form=shared", **OBJECTS).model)
    with pytest.raises(InputError, match=r"local\.momentum"):
        move(FedNova("sgd", 0.0), "local.momentum=0.9")


class Draws(Algorithm):
    """Adds noise to the clients' moves, from one kind of generator in one place."""

    def __init__(self, place):
        self.place = place

    def _noise(self, place, clients):
        shape = len(clients.ids), 18
        draws = {
            "numpy": lambda: torch.tensor(np.random.normal(size=shape)),
            "python": lambda: torch.full(shape, random.random()),
            "context": lambda: torch.randn(shape, generator=self.context.generator),
        }
        drawn = draws.get(place, lambda: torch.randn(shape)) if place == self.place else None
        return drawn().double() if drawn else torch.zeros(shape).double()

    def correct(self, message, clients):
        return Correction(offset=self._noise("correct", clients))

    def take_steps(self, message, clients, local):
        def noisy(y, g, batch):
            return batch.gradient(y) + self._noise("gradient", clients)

        moved = local.x + local.descend(gradient=noisy).delta()
        return local.descend(start=moved + self._noise("between descents", clients))

    def send(self, message, clients, steps):
        noise = sum(self._noise(place, clients) for place in ("numpy", "python", "context"))
        return {"delta": steps.delta() + noise}


@pytest.mark.parametrize(
    "place", ["correct", "gradient", "between descents", "numpy", "python", "context"]
)
def test_a_client_hooks_draws_follow_neither_the_engine_nor_the_chunks(place):
    model = seeded(lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(5, 3)))
    loop, batched, quiet = (
        flat(run("rounds=1 local.steps=2", words, algorithm=own, model=model, train=DATA[:2]).model)
        for words, own in [
            ("execution.engine=loop", Draws(place)),
            ("execution.engine=batched execution.chunk_size=2", Draws(place)),
            ("execution.engine=loop", Draws(None)),
        ]
    )
    torch.testing.assert_close(batched, loop, rtol=0, atol=1e-12)
    assert (loop - quiet).norm() > 1e-2


@pytest.mark.parametrize(("words", "together"), [("", 4), (PRIVATE, 1)])
def test_hooks_that_draw_nothing_see_a_whole_chunk_unless_clients_are_private(words, together):
    def take_steps(self, message, clients, local):
        self.context.record("together", len(clients.ids))
        return local.descend(gradient=lambda y, g, batch: batch.gradient(y))

    objects = {"model": seeded(lambda: nn.Sequential(nn.Dropout(), MODEL)), "train": DATA}
    own = algorithm(take_steps=take_steps)
    result = run(ONE_STEP, words, "execution.chunk_size=4", algorithm=own, **objects)
    assert result.history[0]["together"] == pytest.approx(together)


class Momentum(Algorithm):
    def __init__(self):
        self.v = torch.zeros(18).double()

    def aggregate(self, state, received):
        return state, self.v.mul_(0.9).add_(received["delta"])


class OwnGenerator(Algorithm):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def correct(self, message, clients):
        return Correction(scale=self.rng.random())


class TellsCoordinator(Algorithm):
    def __init__(self):
        self.losses = []

    def send(self, message, clients, steps):
        self.losses += steps.loss.tolist()
        return {"delta": steps.moves}

    def aggregate(self, state, received):
        return state, received["delta"] * len(self.losses)


@pytest.mark.parametrize(
    ("kind", "name"), [(Momentum, "v"), (OwnGenerator, "rng"), (TellsCoordinator, "losses")]
)
def test_a_result_that_depends_on_what_a_hook_left_on_self_is_refused(kind, name):
    with pytest.raises(InputError, match=rf"depends on what a hook left in self\.{name}"):
        move(kind(), "rounds=2")


@pytest.mark.parametrize(
    "backend", ["inline", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.slow])]
)
def test_a_value_that_reaches_the_clients_through_self_is_refused(backend):
    words = f"code={ROOT}/tests algorithm.name=hooks:TellsClients execution.backend={backend}"
    with pytest.raises(InputError, match=r"self\.pull"):
        run(words, "local.steps=2", **OBJECTS)


def test_state_in_a_class_attribute_is_refused_and_a_log_there_is_kept_once():
    class Averaged(Algorithm):
        history = []

        def aggregate(self, state, received):
            self.history.append(received["delta"])
            return state, sum(self.history) / len(self.history)

    class Logged(Algorithm):
        history = []

        def aggregate(self, state, received):
            self.history.append(received["delta"].norm().item())
            return state, received["delta"]

    with pytest.raises(InputError, match=r"what a hook left in Averaged\.history"):
        run(algorithm=Averaged(), train=clients([4, 5]))
    run(algorithm=Logged(), train=clients([4, 5]))
    assert len(Logged.history) == 3


@pytest.mark.parametrize("count", [SimpleNamespace(calls=0), itertools.count()])
def test_state_in_a_helper_object_is_refused(count):
    class Counting(Algorithm):
        def aggregate(self, state, received):
            if isinstance(self.count, SimpleNamespace):
                self.count.calls += 1
            calls = (
                self.count.calls if isinstance(self.count, SimpleNamespace) else next(self.count)
            )
            return state, received["delta"] / (1 + calls)

    algorithm = Counting()
    algorithm.count = count
    with pytest.raises(InputError, match=r"what a hook left in self\.count"):
        run(algorithm=algorithm, train=clients([4, 5]))


TURNS = []


def in_turn(candidates):
    TURNS.append(candidates.round)
    return [len(TURNS) % 2]


def logged(candidates):
    TURNS.append(candidates.round)
    return [candidates.losses(candidates.clients).argmax()]


def test_a_selector_may_keep_a_global_log_and_may_not_depend_on_it(monkeypatch):
    for selector in (in_turn, logged):
        monkeypatch.setattr(sys.modules["__main__"], selector.__name__, selector, raising=False)
    with pytest.raises(InputError, match=r"cohort\.sampling: .* left in .*TURNS"):
        run("cohort.size=1 cohort.sampling=__main__:in_turn", train=clients([4, 5]))
    TURNS.clear()
    result = run("cohort.size=1 cohort.sampling=__main__:logged", train=clients([4, 5]))
    assert TURNS == [1, 2, 3] and result.history[0]["loss_queries"] == 2


def test_a_log_or_a_cache_on_self_is_harmless():
    class Own(Algorithm):
        def __init__(self):
            self.seen, self.ones, self.calls = [], None, 0

        def broadcast(self, state, x, target):
            self.x = x
            return state, {}

        def send(self, message, clients, steps):
            self.calls += 1
            self.ones = torch.ones(18) if self.ones is None else self.ones
            return {"delta": steps.delta() * self.ones}

        def aggregate(self, state, received):
            self.seen.append(self.context.round)
            return state, received["delta"] + 0 * self.x

    own = Own()
    fedavg = flat(run(ONE_STEP, "rounds=3 algorithm.name=fedavg", **OBJECTS).model)
    torch.testing.assert_close(X + move(own, "rounds=3"), fedavg)
    assert own.seen == [1, 2, 3]


def test_writing_to_a_message_reaches_no_other_client():
    own = algorithm(
        broadcast=lambda self, state, x, target: (state, {"g": torch.ones_like(x)}),
        correct=lambda self, message, clients: Correction(offset=message["g"].mul_(2)),
    )
    torch.testing.assert_close(move(own, "execution.engine=loop"), SHARES @ MOVES - 0.05 * 2)
