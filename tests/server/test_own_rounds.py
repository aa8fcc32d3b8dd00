"""Rounds that are programs of exchanges, against plain PyTorch and bytes counted by hand."""

import runpy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from aux_opt import Algorithm, Channel, Correction, Probe
from auxfed import InputError, resume
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

MODEL, SIZES = seeded(lambda: nn.Linear(5, 3)), [6, 9, 4, 12, 5]
DATA, X, VECTOR = clients(SIZES), flat(MODEL), 18 * 8
OBJECTS = {"model": MODEL, "train": DATA}
FULL = "local.steps=2 local.batch_size=full"
PRIVATE = "privacy.clip=1 privacy.noise_multiplier=1"
EXAMPLES = runpy.run_path(ROOT / "examples/own_algorithm/rounds.py")


def loss(w, inputs, targets):
    return cross_entropy(inputs @ w[:15].view(3, 5).T + w[15:], targets)


def gradient(w, client):
    return torch.func.grad(loss)(w, *DATA[client].tensors)


def trained(w, client, rates=(0.05, 0.05), offset=0):
    for lr in rates:
        w = w - lr * (gradient(w, client) + offset)
    return w


def mean(values):
    return sum(SIZES[i] * value for i, value in values.items()) / sum(SIZES[i] for i in values)


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def bill(record):
    return record["exchanges"], record["bytes_down"] / VECTOR, record["bytes_up"] / VECTOR


def algorithm(**members):
    return type("Own", (Algorithm,), members)()


class Probed(Algorithm):
    probe = Probe()

    def round(self, state, net):
        cohort = net.sample()
        g_f = net.exchange(self.gradient, cohort, x=state.x).mean("probe")
        replies = net.exchange(self.train, cohort, x=state.x, g_f=g_f)
        return state.step(replies.mean("delta"))

    def correct(self, message, clients):
        return Correction(offset=message["g_f"])


def test_a_probe_and_steps_pay_for_x_once():
    result, x = run(FULL, "cohort.size=3", algorithm=Probed(), **OBJECTS), X
    for record in result.history:
        g_f = mean({i: gradient(x, i) for i in record["clients"]})
        x = mean({i: trained(x, i, offset=g_f) for i in record["clients"]})
        assert bill(record) == (2, 2 * 3, 2 * 3)
    close(flat(result.model), x)


def test_such_a_round_is_accounted_as_the_hooks_are():
    words = FULL, PRIVATE, "privacy.probe_clip=1 cohort.size=2"
    own = run(*words, algorithm=Probed(), **OBJECTS)
    auxmom = run(*words, "algorithm.form=per_client", **OBJECTS)
    assert own.history[-1]["epsilon"] == auxmom.history[-1]["epsilon"]


@pytest.mark.parametrize("words", ["execution.engine=loop", "system.late_dropout=0.3"])
def test_a_ring_mixes_neighbours_and_is_billed_for_them(words):
    result = run(FULL, words, "rounds=4", algorithm=EXAMPLES["Ring"](), test=DATA, **OBJECTS)
    models = [X] * 5
    for record in result.history:
        mixed = [(models[i - 1] + models[i] + models[(i + 1) % 5]) / 3 for i in range(5)]
        assert bill(record) == (1, 2 * 5, len(record["clients"]))
        for i in record["clients"]:
            models[i] = trained(mixed[i], i)
    close([flat(result.client_model(i)) for i in range(5)], models)
    close(flat(result.model), sum(models) / 5)


class Hierarchy(Algorithm):
    """The even and the odd clients each take two rounds among themselves."""

    def round(self, state, net):
        models = {}
        for group in ([0, 2, 4], [1, 3]):
            x = state.x
            for _ in range(2):
                replies = net.exchange(self.train, group, x=x)
                x = x + replies.mean("delta")
            models[replies.share] = x
        return state.step(sum(share * x for share, x in models.items()) - state.x)


def test_a_hierarchy_takes_several_exchanges():
    result, x = run(FULL, algorithm=Hierarchy(), **OBJECTS), X
    for record in result.history:
        ends = {}
        for group in ([0, 2, 4], [1, 3]):
            middle = mean({i: trained(x, i) for i in group})
            ends |= {i: trained(middle, i) for i in group}
        x = mean(ends)
        assert bill(record) == (4, 10, 10) and record["h_calls"] == 20
    close(flat(result.model), x)


def test_a_task_that_is_asked_for_again_draws_other_batches():
    def round(self, state, net):
        first, second = (net.exchange(self.train, [3], x=state.x).mean("delta") for _ in "12")
        return state.step(first - second)

    result = run("rounds=1 local.batch_size=2", algorithm=algorithm(round=round), **OBJECTS)
    assert (flat(result.model) - X).norm() > 1e-3


def test_clients_vote_with_their_validation_examples():
    held = {}

    class Seen(EXAMPLES["Voted"]):
        def vote(self, message, clients, local):
            for i, own, rest in zip(clients.ids, clients.validation, clients.train, strict=True):
                held[i] = (own.inputs, own.targets), (rest.inputs, rest.targets)
            return super().vote(message, clients, local)

    words = "rounds=1 local.steps=1 local.batch_size=full local.lr=2 cohort.weighting=uniform"
    words += " data.validation_fraction=0.3 evaluation.by_client=true"
    result = run(words, algorithm=Seen(), test=DATA, **OBJECTS)
    assert [len(held[i][0][1]) + len(held[i][1][1]) for i in range(5)] == SIZES
    delta = -2 * sum(torch.func.grad(loss)(X, *rest) for _, rest in held.values()) / 5
    tried = [X + length * delta for length in (0.5, 1, 2)]
    best = min(tried, key=lambda w: sum(loss(w, *own) for own, _ in held.values()))
    close(flat(result.model), best)
    record = result.history[0]
    assert bill(record) == (2, 10, 5 * (18 + 3) / 18)
    assert record["loss_examples"] == 3 * sum(len(own[1]) for own, _ in held.values())


class Streamed(Algorithm):
    """Each round averages a third of the weights. The clients keep the rest."""

    channels = {"part": Channel(size=6)}

    def start(self, x):
        self.client_state = {"y": x}
        return {}

    def round(self, state, net):
        old, new = (slice(6 * (r % 3), 6 * (r % 3) + 6) for r in self.rounds())
        state.x[new] = net.exchange(self.train, net.sample(), part=state.x[old]).mean("part")
        return state

    def rounds(self):
        return self.context.round - 1, self.context.round

    def train(self, message, clients, local):
        y, (old, new) = clients.state["y"], self.rounds()
        y.view(-1, 3, 6)[:, old % 3] = message["part"]
        y = clients.state["y"] = local.descend(x=y).weights()
        return {"part": y.view(-1, 3, 6)[:, new % 3]}


@pytest.mark.parametrize(
    "words", ["", pytest.param("execution.backend=ray", marks=[pytest.mark.ray, pytest.mark.slow])]
)
def test_a_fragment_is_billed_at_its_size_and_resumes(words, tmp_path):
    run(FULL, words, "rounds=2", algorithm=Streamed(), out=tmp_path, **OBJECTS)
    result = resume(tmp_path, ["rounds=4"], algorithm=Streamed(), progress=False, **OBJECTS)
    x, models = X.clone().view(3, 6), {i: X.clone() for i in range(5)}
    for round in range(1, 5):
        for i in models:
            models[i].view(3, 6)[(round - 1) % 3] = x[(round - 1) % 3]
            models[i] = trained(models[i], i)
        x[round % 3] = mean(models).view(3, 6)[round % 3]
    close(flat(result.model), x.flatten())
    assert {bill(record) for record in result.history} == {(1, 5 / 3, 5 / 3)}
    straight = run(FULL, "rounds=4", algorithm=Streamed(), **OBJECTS)
    assert same_bits(result.model, straight.model)
    assert untimed(result.history) == untimed(straight.history)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_each_client_may_get_its_own_weights_and_step_sizes(engine):
    def round(self, state, net):
        x = {i: state.x * i for i in net.sample()}
        return state.step(net.exchange(self.train, x, x=x).mean("delta"))

    def take_steps(self, message, clients, local):
        return local.descend(lr=torch.tensor([[i / 8, 0.25] for i in clients.ids]))

    words = FULL, f"rounds=1 execution.engine={engine}"
    plain = run(*words, algorithm=algorithm(round=round), **OBJECTS)
    close(flat(plain.model), X + mean({i: trained(X * i, i) - X * i for i in range(5)}))
    paced = run(*words, algorithm=algorithm(take_steps=take_steps), **OBJECTS)
    close(flat(paced.model), mean({i: trained(X, i, (i / 8, 0.25)) for i in range(5)}))


def test_a_deadline_follows_the_work_that_was_really_done():
    def take_steps(self, message, clients, local):
        local.descend()
        for client, own in zip(clients.ids, clients.train, strict=True):
            for _ in range(9 * (client == 2)):
                own.gradient(local.x)
        return local.descend(start=local.x)

    words = "rounds=1 system.examples_per_second=1 system.speed_spread=0 system.deadline_seconds=37"
    result = run(FULL, words, algorithm=algorithm(take_steps=take_steps), **OBJECTS)
    assert result.history[0]["clients"] == [
        0,
        1,
        4,
    ]  # in 24, 36 and 20 s. The others take 52 and 48
    close(flat(result.model), mean({i: trained(X, i) for i in (0, 1, 4)}))


def test_a_round_that_ends_early_leaves_no_state_on_the_clients():
    def round(self, state, net):
        count = net.exchange(self.count, net.sample()).mean("count")
        if self.context.round == 2:
            net.exchange(self.count, []).mean("count")
        state["count"] = count
        return state

    def count(self, message, clients, local):
        return {"count": clients.state["count"].add_(1)}

    members = {"channels": {"count": Channel("number")}, "client_state": {"count": 0.0}}
    result = run(algorithm=algorithm(round=round, count=count, **members), **OBJECTS)
    assert result.history[1]["clients"] == [] and result.state["count"] == pytest.approx(2)


def test_x_is_billed_again_once_it_has_been_written_to():
    def round(self, state, net):
        for _ in range(3):
            state.x += net.exchange(self.train, [0], x=state.x).mean("delta")
        return state

    assert bill(run("rounds=1", algorithm=algorithm(round=round), **OBJECTS).history[0]) == (3,) * 3


def test_a_deadline_keeps_clients_who_do_less_than_the_settings_say():
    def train_client(self, model, loader, client, message):
        client.step(client.loss(*next(iter(loader))))

    words = "rounds=1 local.steps=50 local.batch_size=2 system.examples_per_second=10"
    own = algorithm(train_client=train_client)
    result = run(words, "system.deadline_seconds=5", algorithm=own, **OBJECTS)
    assert result.history[0]["clients"] == [0, 1, 2, 3, 4]


def test_passes_through_a_layers_outputs_are_counted():
    def passes(self, message, clients, local):
        y, batch = local.x.clone().requires_grad_(), next(local.batches())
        batch.outputs(local.x)
        sum(each.sum() for each in batch.outputs(y)).backward()
        for examples in clients.train:
            examples.outputs(y).sum().backward()
        return {}

    def round(self, state, net):
        net.exchange(self.passes, [1], x=state.x)
        return state

    own = algorithm(round=round, passes=passes)
    (record,) = run("rounds=1 local.batch_size=4", algorithm=own, **OBJECTS).history
    assert (record["h_calls"], record["h_examples"], record["loss_examples"]) == (2, 4 + 9, 4)


def sending(channels, values, read, **members):
    def task(self, message, clients, local):
        return {"c": values(clients)}

    def round(self, state, net):
        state["read"] = read(net.exchange(self.task, net.sample()))
        return state

    return algorithm(channels={"c": channels}, task=task, round=round, **members)


def ids(clients):
    return torch.tensor(clients.ids).double()


def test_numbers_are_never_compressed_and_collected_rows_have_the_declared_mean():
    channel = Channel("number", size=2, weighted=False)
    own = sending(
        channel, lambda c: ids(c)[:, None].repeat(1, 2), lambda r: r.mean("c"), collected=("c",)
    )
    words = "rounds=1 compression.update.kind=topk compression.update.fraction=0.1"
    assert run(words, algorithm=own, **OBJECTS).state["read"].tolist() == [2, 2]


def test_a_key_is_found_by_its_value_and_left_out_if_a_rule_has_too_few():
    own = sending(
        Channel("number", keys=2),
        lambda clients: [{float(i > 0): i} for i in ids(clients)],
        lambda replies: torch.tensor([*replies.mean("c").items()]),
    )
    result = run("rounds=1 aggregation.rule=trimmed_mean", algorithm=own, **OBJECTS)
    assert result.state["read"].tolist() == [[1, 2.5]]


def test_a_round_that_nobody_answers_ends_before_its_steps_are_read():
    def round(self, state, net):
        replies = net.exchange(self.train, [0] * (self.context.round > 1), x=state.x)
        return state.step(1 / self.context.steps * replies.mean("delta"))

    history = run("rounds=2", algorithm=algorithm(round=round), **OBJECTS).history
    assert [record["clients"] for record in history] == [[], [0]]


def test_a_hook_cant_change_its_weight_in_a_private_sum():
    def correct(self, message, clients):
        clients.weight *= 100
        return Correction()

    words = FULL, "rounds=1 privacy.clip=0.01 privacy.noise_multiplier=0"
    result = run(*words, algorithm=algorithm(correct=correct), **OBJECTS)
    assert (flat(result.model) - X).norm() <= 0.0101


def test_a_private_gradient_isnt_taken_again_elsewhere_with_the_same_noise():
    def round(self, state, net):
        net.exchange(self.gradient, net.probed(), x=state.x)
        return state.step(net.exchange(self.train, net.sample(), x=2 * state.x).mean("delta"))

    own = algorithm(round=round, probe=Probe(helpers=True))
    with pytest.raises(InputError, match="only after a probe, at its points"):
        run(PRIVATE, "privacy.level=example privacy.probe_clip=1", algorithm=own, **OBJECTS)


def test_private_clients_give_up_no_examples_as_public():
    with pytest.raises(InputError, match="belong to the clients"):
        run(PRIVATE, algorithm=algorithm(public_fraction=0.1), **OBJECTS)


def doing(step):
    def round(self, state, net):
        return step(self, state, net) or state

    def extra(self, message, clients, local):
        return {"delta": local.x}

    return algorithm(round=round, extra=extra)


def steps(self, state, net, **more):
    return net.exchange(self.train, net.sample(), x=state.x, **more)


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (lambda *a: 3, "round, .* must return the state"),
        (lambda s, state, net: state.update(n=3), "round, .*'n' is a int"),
        (lambda s, state, net: state.step(state.x[:1]), r"round, .*Δ must be .* not \[1\]"),
        (lambda *a: steps(*a, lr=0.1), "round, .*'lr' in the message is a float"),
        (lambda *a: steps(*a, own={0: X}), "round, .*has nothing for 1"),
        (lambda *a: steps(*a).mean("deltas"), r"round, .*sent only \['delta'\]"),
        (lambda *a: steps(*a).rows("delta"), "round, .*list that in `collected`"),
        (lambda s, state, net: net.exchange(s.train, [7], x=state.x), "client 7 isn't one"),
        (lambda s, state, net: net.exchange(s.train, [1, 1], x=state.x), "at most once"),
        (lambda s, state, net: net.exchange(s.train, 1, x=state.x), r"such as \[1\]"),
        (lambda s, state, net: net.exchange(print, [1]), "one of the algorithm's methods"),
        (lambda s, state, net: net.exchange(s.train, [1]), "take_steps, .* Pass x=state.x"),
        (lambda s, state, net: net.exchange(s.extra, [1], x=state.x), "extra, .*a row for each"),
    ],
)
def test_a_slip_is_refused_and_named(step, said):
    with pytest.raises(InputError, match=said):
        run(algorithm=doing(step), **OBJECTS)


WITHOUT_WAITING = "asynchrony.concurrency=3 asynchrony.buffer=2"


@pytest.mark.parametrize(
    ("words", "step", "said"),
    [
        (PRIVATE, lambda s, state, net: len(net.sample()), "the sample is secret"),
        (PRIVATE, lambda s, state, net: net.exchange(s.train, [0], x=state.x), "sample is secret"),
        (PRIVATE, lambda *a: steps(*a).clients, "who answered"),
        (PRIVATE, lambda *a: steps(*a).weights(), "who answered"),
        (PRIVATE, lambda *a: [steps(*a), steps(*a)], "'delta' once a round"),
        (f"{PRIVATE} privacy.level=example", lambda *a: [steps(*a), steps(*a)], "one exchange"),
        (WITHOUT_WAITING, lambda *a: [steps(*a), steps(*a)], "a round is one exchange"),
        (WITHOUT_WAITING, lambda s, state, net: [*net.sample()], "whoever arrives"),
    ],
)
def test_a_round_that_the_accounts_or_the_clock_cant_cover_is_refused(words, step, said):
    with pytest.raises(InputError, match=said):
        run(words, algorithm=doing(step), **OBJECTS)
