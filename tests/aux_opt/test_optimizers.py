import copy
import io
import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from aux_opt import AuxMOM, AuxMVR, Lookahead
from auxfed_client.data.sampling import Sampler
from auxfed_client.randomness import Purpose, derive
from support import clients, flat, run, same_bits, seeded

DATA = clients([9, 14, 11])
MODEL = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
AUXILIARY = list(itertools.product([AuxMOM, AuxMVR], ["per_client", "shared"]))


def loss(model, client, rows=slice(None)):
    x, y = DATA[client][rows]
    return nn.functional.cross_entropy(model(x), y)


def batches(model, client, purpose, round):
    """The simulator's own batches of four, as losses."""
    steps = 3 if purpose == Purpose.STEPS else 1
    rows, _ = Sampler(4, steps).draw(len(DATA[client]), derive(0, purpose, round, client))
    return [partial(loss, model, client, part) for part in torch.tensor(rows).split(4)]


def one_step(model, optimizer):
    if isinstance(optimizer, Lookahead):
        optimizer.zero_grad()
        loss(model, 0).backward()
        optimizer.step()
    else:
        optimizer.step(partial(loss, model, 0), itertools.repeat(partial(loss, model, 1)))


@pytest.mark.parametrize(("kind", "form"), AUXILIARY)
def test_the_simulator_gives_the_same_weights(kind, form):
    simulated = run(
        f"rounds=4 algorithm.name={kind.__name__} algorithm.form={form} algorithm.a=0.4",
        "algorithm.probe_batch_size=4 local.batch_size=4 local.steps=3 local.lr=0.1",
        "local.weight_decay=0.05 outer.alpha=0.8 target.kind=client",
        model=MODEL,
        train=DATA,
    )
    model = copy.deepcopy(MODEL)
    optimizer = kind(model.parameters(), 0.1, 3, 0.4, alpha=0.8, form=form, weight_decay=0.05)
    purposes = [Purpose.PROBE] * (form == "per_client") + [Purpose.STEPS]
    for round in range(1, 5):
        helpers = [iter([h for p in purposes for h in batches(model, i, p, round)]) for i in (1, 2)]
        optimizer.step(batches(model, 0, Purpose.PROBE, round)[0], *helpers, weights=[14, 11])
    torch.testing.assert_close(flat(model), flat(simulated.model), rtol=0, atol=1e-12)


def test_lookahead_is_fedavg_on_one_client():
    settings = "algorithm.name=fedavg local.optimizer=adamw local.state=keep local.weight_decay=0.1"
    settings += " local.steps=4 local.batch_size=full local.lr=0.01 outer.alpha=0.3"
    simulated, model = run(settings, model=MODEL, train=DATA[:1]), copy.deepcopy(MODEL)
    optimizer = Lookahead(torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1), 4, 0.3)
    for _ in range(3 * 4 + 2):
        one_step(model, optimizer)
    fast = flat(model)
    with optimizer.slow_weights():
        torch.testing.assert_close(flat(model), flat(simulated.model), rtol=0, atol=1e-12)
    assert flat(model).equal(fast) and not fast.allclose(flat(simulated.model))


@pytest.mark.parametrize(
    "make",
    [
        lambda groups: Lookahead(torch.optim.RMSprop(groups, 0.01), k=3, average=True),
        *(partial(kind, lr=0.1, k=2, form=form, average=True) for kind, form in AUXILIARY),
    ],
)
def test_groups_schedulers_and_an_exact_round_trip(make):
    def build():
        model = copy.deepcopy(MODEL)
        optimizer = make([{"params": model[0].parameters()}])
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.0})
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(model, optimizer, scheduler):
        for _ in range(4):
            one_step(model, optimizer)
            scheduler.step()

    first, second, file = build(), build(), io.BytesIO()
    train(*first)
    torch.save([part.state_dict() for part in first], file)
    for part, saved in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    train(*first), train(*second)
    assert same_bits(first[0], second[0])
    assert same_bits(first[0][2], MODEL[2]) and not same_bits(first[0][0], MODEL[0])
    stepping = getattr(second[1], "base", second[1])
    assert stepping.param_groups[0]["lr"] == stepping.defaults["lr"] / 2**8
    with first[1].averaged_weights(), second[1].averaged_weights():
        assert same_bits(first[0], second[0])


def test_the_average_is_over_the_weights_that_steps_start_from():
    w = torch.zeros((), requires_grad=True)
    optimizer = Lookahead(torch.optim.SGD([w], lr=1), k=2, alpha=0.5, average=True)
    for _ in range(4):
        w.grad = torch.tensor(-1.0)
        optimizer.step()
    with optimizer.averaged_weights():
        assert w.item() == pytest.approx((0 + 1 + 1 + 2) / 4)
    optimizer = AuxMOM([w], lr=1, k=3, average=True)
    optimizer.step(lambda: -w, itertools.repeat(lambda: 5 * w))
    with optimizer.averaged_weights():
        assert w.item() == pytest.approx((2 + 3 + 4) / 3)


def test_both_gradients_on_a_batch_share_a_dropout_mask():
    w = torch.ones(50, requires_grad=True)
    helper = itertools.repeat(lambda: nn.functional.dropout(w).sum())
    AuxMOM([w], lr=0.25, k=2, form="shared").step(w.sum, helper)
    assert w.tolist() == [0.5] * 50


def test_a_helper_that_runs_out_leaves_the_slow_weights():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="run out"):
        AuxMOM([w], lr=0.1, k=5).step(w.sum, iter([w.sum] * 3))
    assert w.tolist() == [1, 1]


def test_the_package_needs_only_torch():
    check = "import sys, aux_opt; print({'auxfed', 'ray', 'pydantic', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_lookahead_follows_a_state_that_is_loaded_into_its_base():
    base = torch.optim.SGD(copy.deepcopy(MODEL).parameters(), lr=1)
    plain = copy.deepcopy(base.state_dict())
    Lookahead(base, k=2)
    optimizer = Lookahead(base, k=7)
    assert optimizer.param_groups[0]["k"] == 7
    base.load_state_dict(plain)
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.step()
    assert base.param_groups[0]["lr"] == 0.25
