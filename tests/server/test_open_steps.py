"""What hooks can ask for: their context, an oracle, and descents of their own."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

from aux_opt import Algorithm
from auxfed import InputError, UserCodeError
from support import ROOT, clients, flat, run, seeded

DATA = clients([6, 9, 4])
MLP = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
OBJECTS = {"model": MLP, "train": DATA}
FULL = "rounds=1 local.steps=1 local.batch_size=full execution.chunk_size=2"
SHARES = torch.tensor([6, 9, 4]).double() / 19
LOSSES = torch.stack(
    [cross_entropy(MLP(each.tensors[0]), each.tensors[1]) for each in DATA]
).detach()


def algorithm(**hooks):
    return type("Own", (Algorithm,), hooks)()


def stepping(function, **more):
    return algorithm(take_steps=lambda self, message, clients, local: function(local), **more)


def example(name, *words):
    own = f"code={ROOT}/examples/own_algorithm algorithm.name=methods:{name}"
    return run(own, *words, **OBJECTS)


def gradient(weights, dataset):
    model = copy.deepcopy(MLP)
    nn.utils.vector_to_parameters(weights, model.parameters())
    loss = cross_entropy(model(dataset.tensors[0]), dataset.tensors[1])
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])


def test_hooks_see_the_losses_and_add_to_the_record():
    result = example("Fair", FULL)
    moves = torch.stack([-0.05 * gradient(flat(MLP), dataset) for dataset in DATA])
    expected = (SHARES * LOSSES) @ moves / (SHARES @ LOSSES)
    torch.testing.assert_close(flat(result.model) - flat(MLP), expected)
    assert result.history[0]["worst_loss"] == pytest.approx(LOSSES.max().item())
    assert result.history[0]["move_length"] == pytest.approx((SHARES @ moves.norm(dim=1)).item())


def test_the_guided_example_probes_ahead():
    x, move = flat(MLP), 0
    for _ in range(2):
        g_f = [SHARES @ torch.stack([gradient(at, d) for d in DATA]) for at in (x, x + move)]
        x = x + (move := -0.05 * (g_f[0] + g_f[1]) / 2)
    torch.testing.assert_close(flat(example("Guided", FULL, "rounds=2").model), x)


def test_a_clients_draws_and_descents_follow_neither_the_engine_nor_the_chunks():
    uneven = "local.epochs=1 local.batch_size=3"
    each = "engine=loop", "chunk_size=3", "kernels=256-bit"
    first, *others = (flat(example("Shaken", uneven, f"execution.{w}").model) for w in each)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=1e-9)


@pytest.mark.parametrize("kernels", ["pytorch", "256-bit"])
def test_a_descent_starts_elsewhere_moves_a_part_and_is_followed_by_another(kernels):
    def steps(local):
        local.descend(start=2 * local.x, only=["0.bias", "2.weight"])
        return local.descend(penalty=lambda y, batch: y.square().sum(1))

    result = run(FULL, f"execution.kernels={kernels}", algorithm=stepping(steps), **OBJECTS)
    moved, ends = torch.tensor([0] * 20 + [1] * 16 + [0] * 3).double(), []
    for dataset in DATA:
        y = 2 * flat(MLP) - 0.05 * moved * gradient(2 * flat(MLP), dataset)
        ends.append(y - 0.05 * (gradient(y, dataset) + 2 * y))
    torch.testing.assert_close(flat(result.model), SHARES @ torch.stack(ends), rtol=0, atol=1e-12)


def test_the_context_has_the_round_the_layout_and_fresh_seeded_draws():
    def note(self, hook, vector):
        context = self.context
        assert context.layout.names("personal") == ["0.weight", "0.bias"]
        assert {n: v.shape for n, v in context.layout.views(vector).items()} == shapes
        context.record(hook, context.round + torch.rand((), generator=context.generator))

    def broadcast(self, state, x, target):
        note(self, "coordinator", x)
        return state, {}

    def take_steps(self, message, clients, local):
        note(self, "client", local.x)
        self.context.record("at_x", next(local.batches()).loss(local.x))
        return local.descend()

    shapes = {"2.weight": (3, 4), "2.bias": (3,)}
    own = algorithm(broadcast=broadcast, take_steps=take_steps)
    words = f"{FULL} rounds=2 model.personal=0.*"
    first, again, other = (run(words, f"seed={s}", algorithm=own, **OBJECTS).frame() for s in "001")
    assert first["at_x"][0] == pytest.approx((SHARES @ LOSSES).item())
    for name in ("coordinator", "client"):
        assert first[name].astype(int).tolist() == [1, 2] and first[name].diff()[1] != 1
        assert first[name].equals(again[name]) and not first[name].equals(other[name])


@pytest.mark.parametrize("engine", [pytest.param("loop", marks=pytest.mark.slow), "batched"])
def test_moon_on_a_named_layer_with_batchnorm_is_plain_pytorchs(engine):
    layers = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 3)
    server, last = nn.Sequential(*layers).double(), {}
    words = "algorithm.name=moon algorithm.layer='1' local.steps=2 local.batch_size=full"
    result = run(words, f"execution.engine={engine}", model=server, train=DATA)
    for _ in range(3):
        for client, (x, y) in enumerate(each.tensors for each in DATA):
            others = [copy.deepcopy(m)[:2](x).detach() for m in (server, last.get(client, server))]
            last[client] = model = copy.deepcopy(server)
            for _ in range(2):
                model.zero_grad()
                z = model[:2](x)
                alike = torch.stack([cosine_similarity(z, other) for other in others], 1) / 0.5
                (cross_entropy(model[2:](z.clone()), y) + cross_entropy(alike, 0 * y)).backward()
                torch.optim.SGD(model.parameters(), 0.05).step()
        for name, value in server.state_dict().items():
            each = torch.stack([model.state_dict()[name] for model in last.values()]).double()
            value.copy_(torch.tensordot(SHARES, each, 1) if value.ndim else each[0])
    torch.testing.assert_close(result.model.state_dict(), server.state_dict(), rtol=0, atol=1e-9)


def test_an_oracle_repeats_the_steps_dropout_and_changes_no_buffer():
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout()))
    objects = {"model": model, "train": DATA}
    sam, usual = (
        run(f"algorithm.name={n} algorithm.rho=0 local.steps=2", **objects)
        for n in ("fedsam", "fedavg")
    )
    torch.testing.assert_close(sam.model.state_dict(), usual.model.state_dict(), rtol=0, atol=1e-12)


def recording(name, value):
    return algorithm(
        aggregate=lambda s, state, r: s.context.record(name, value) or (state, r["delta"])
    )


PRIVATE = "privacy.clip=1 privacy.noise_multiplier=1"


@pytest.mark.parametrize(
    ("own", "words", "message"),
    [
        (stepping(lambda local: None), "", "must return what descend did"),
        (stepping(lambda local: local.descend(only=["0.bais"])), "", "Did you mean '0.bias'"),
        (
            stepping(lambda local: local.descend(start=local.x[1:])),
            "",
            r"shape \[39\] or \[1, 39\], not \[38\]",
        ),
        (stepping(lambda local: local.descend(own_model=True)), "", "keeps_own_model"),
        (
            stepping(lambda local: local.descend(penalty=lambda y, _: y.sum())),
            "",
            "`penalty`.* must",
        ),
        (
            stepping(lambda local: next(local.batches()).outputs(local.x, "9")),
            "",
            "no layer is '9'",
        ),
        (
            stepping(lambda local: [local.descend() for _ in "12"]),
            "local.state=keep local.momentum=0.5",
            "descents",
        ),
        (recording("test_loss", 1), "", "auxfed's own records"),
        (recording("pair", torch.ones(2)), "", "one number"),
        (algorithm(aggregate=lambda self, *_: self.context.losses), PRIVATE, "no noise covers"),
        (algorithm(send=lambda *a: a[-1].loss), f"{PRIVATE} privacy.level=example", "steps.loss"),
    ],
)
def test_a_slip_is_named(own, words, message):
    with pytest.raises((InputError, UserCodeError), match=message):
        run(words, algorithm=own, **OBJECTS)


def test_moons_default_layer_is_the_last_that_is_called():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(4, 3), nn.Sequential(nn.Linear(5, 4), nn.Tanh())

        def forward(self, x):
            return self.head(self.body(x))

    objects = {"model": seeded(Backwards), "train": clients([6, 9])}
    default, named = (
        flat(run("algorithm.name=moon rounds=2 local.steps=2", layer, **objects).model)
        for layer in ("", "algorithm.layer=body")
    )
    assert torch.equal(default, named)
