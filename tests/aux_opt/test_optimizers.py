import copy
import io
import itertools
import pickle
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


@pytest.mark.slow
def test_the_package_needs_only_torch():
    check = "import sys; from aux_opt import *; "
    check += "print({'auxfed', 'ray', 'pydantic', 'grpc'} & set(sys.modules))"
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


def zero(dtype=torch.float64):
    return torch.zeros(1, dtype=dtype, requires_grad=True)


def push(optimizer, steps):
    """Take steps with a gradient of −1 on every trainable parameter."""
    for _ in range(steps):
        for w in (w for group in optimizer.param_groups for w in group["params"]):
            w.grad = -torch.ones_like(w) if w.requires_grad else None
        optimizer.step()


def values(optimizer):
    return [w.item() for group in optimizer.param_groups for w in group["params"]]


class Counting(torch.optim.Optimizer):
    """Moves by 1, 2, 3, …, counting under `name` in its groups, as Prodigy does under "k".

    The count first appears in its "defaults", its "groups" or its "step".
    """

    def __init__(self, params, name, where):
        defaults = {"name": name, "where": where}
        super().__init__(params, defaults | ({name: 0} if where == "defaults" else {}))

    def add_param_group(self, group):
        super().add_param_group(group)
        if group["where"] == "groups":
            group[group["name"]] = 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            name = group["name"]
            group[name] = 1 + (group.get(name, 0) if group["where"] == "step" else group[name])
            for w in group["params"]:
                w -= group[name] * w.grad


def counting(name="k", where="defaults", k=3):
    return Lookahead(Counting([zero()], name, where), k=k, alpha=0.5, average=True)


def reloaded(optimizer, fresh):
    for old, new in zip(optimizer.param_groups, fresh.param_groups, strict=True):
        new["params"][0].data.copy_(old["params"][0])
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize("where", ["defaults", "groups", "step"])
@pytest.mark.parametrize(
    ("name", "spare", "setting"),
    [("k", "outer_k", 3), ("outer_alpha", "lookahead_alpha", 0.5), ("average", "outer_average", 1)],
)
@pytest.mark.parametrize("pause", [0, 4])
@pytest.mark.parametrize("through", ["state_dict", "pickle", "the base's state_dict"])
def test_a_base_keeps_the_names_that_it_uses(where, name, spare, setting, pause, through):
    optimizer = counting(name, where)
    push(optimizer, pause)
    if through == "state_dict":
        optimizer = reloaded(optimizer, counting(name, where))
    else:
        optimizer = pickle.loads(pickle.dumps(optimizer))
    if through == "the base's state_dict":
        optimizer.base.load_state_dict(optimizer.base.state_dict())
    push(optimizer, 7 - pause)
    assert values(optimizer) == [(1 + 2 + 3) / 2 + (4 + 5 + 6) / 2 + 7]
    with optimizer.averaged_weights():
        assert values(optimizer) == pytest.approx([(0 + 1 + 3 + 3 + 7 + 12 + 10.5) / 7])
    optimizer.add_param_group({"params": [zero()]})
    push(optimizer, 2)
    assert values(optimizer) == [sum(range(10)) / 2, (1 + 2) / 2]
    assert [(g[name], g[spare]) for g in optimizer.param_groups] == [(9, setting), (2, setting)]
    assert optimizer.param_groups is optimizer.base.param_groups


@pytest.mark.parametrize("where", ["defaults", "groups", "step"])
def test_a_bases_k_survives_its_own_checkpoint_and_a_second_wrapping(where):
    alone, optimizer = Counting([zero()], "k", where), counting(where=where, k=2)
    push(alone, 10)
    optimizer.base.load_state_dict(alone.state_dict())
    push(optimizer, 2)
    assert values(optimizer) == [(11 + 12) / 2]
    optimizer = Lookahead(optimizer.base, k=1, alpha=0.25)
    push(optimizer, 1)
    assert values(optimizer) == [(11 + 12) / 2 + 13 / 4]


def test_an_earlier_state_loads_after_the_base_has_taken_a_name():
    optimizer = counting(where="step")
    start = copy.deepcopy(optimizer.state_dict())
    push(optimizer, 1)
    optimizer.load_state_dict(start)
    push(optimizer, 3)
    assert values(optimizer) == [1 + (1 + 2 + 3) / 2]


@pytest.mark.parametrize("where", ["groups", "step"])
def test_a_base_that_takes_a_spare_key_is_refused(where):
    with pytest.raises(ValueError, match="'outer_k', which Lookahead reserves"):
        push(counting("outer_k", where), 1)


def test_a_base_may_declare_a_spare_key_that_is_not_needed():
    optimizer = reloaded(counting("outer_k"), counting("outer_k"))
    push(optimizer, 3)
    assert values(optimizer) == [(1 + 2 + 3) / 2]


def test_the_settings_stay_in_the_groups_for_a_closure_and_after_an_error():
    optimizer = Lookahead(torch.optim.SGD([zero()], lr=1), k=5)
    (group,) = optimizer.param_groups

    def closure():
        group["k"] -= 3
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure)
    assert (group["k"], group["outer_alpha"], group["average"]) == (2, 0.5, False)
    assert optimizer.step(lambda: group["k"]) == 2


@pytest.mark.parametrize("how", ["added", "added to the base", "unfrozen", "frozen for a while"])
def test_a_parameter_joins_the_cycle_where_it_stands(how):
    late = zero().requires_grad_(how != "unfrozen")
    groups = [{"params": [zero()]}, {"params": [late]}]
    optimizer = Lookahead(torch.optim.SGD(groups[:1] if "added" in how else groups, lr=1), k=4)
    push(optimizer, 4)
    start = late.requires_grad_(False).item()
    push(optimizer, 3)
    late.requires_grad_(True)
    if "added" in how:
        (optimizer.base if "base" in how else optimizer).add_param_group(groups[1])
    push(optimizer, 1)
    assert values(optimizer) == [8 / 2, start + 1 / 2]
    push(optimizer, 4)
    assert values(optimizer) == [12 / 2, start + 5 / 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [Lookahead, AuxMOM, AuxMVR])
def test_the_average_of_16_bit_weights_is_kept_in_32(kind, dtype):
    def build():
        if kind is Lookahead:
            return Lookahead(torch.optim.SGD([zero(dtype)], lr=0), average=True)
        return kind([zero(dtype)], lr=0, k=5, average=True)

    def stay(optimizer, value, steps):
        (w,) = optimizer.param_groups[0]["params"]
        w.data.fill_(value)
        if kind is Lookahead:
            optimizer.param_groups[0]["outer_alpha"] = 1
            push(optimizer, steps)
        else:
            for _ in range(steps // 5):
                optimizer.step(w.sum, itertools.repeat(w.sum))
        return w

    optimizer = build()
    stay(optimizer, 1, 400), stay(optimizer, 2, 200)
    optimizer = reloaded(optimizer, build())  # the mean is 4/3, which 16 bits would round
    w = stay(optimizer, 2, 200)
    assert optimizer.state[w]["average"].item() == pytest.approx(1.5, abs=1e-5)
    with optimizer.averaged_weights():
        assert (w.item(), w.dtype) == (1.5, dtype)


def doubles(*rows):
    return torch.tensor(rows, dtype=torch.float64)


RELEASED = {  # after round 2: w, "helpers", "coordinator", the average. After round 4: w, average
    (AuxMOM, "per_client"): (
        (2.009765625, {"m": doubles([-6.4375], [-6.5625])}, {}, 1.0078125),
        (5.554876804351807, 2.39492130279541),
    ),
    (AuxMOM, "shared"): (
        (2.091796875, {}, {"m": doubles(-5.5625)}, 1.03515625),
        (5.966094493865967, 2.5399746894836426),
    ),
    (AuxMVR, "per_client"): (
        (1.99609375, {"m": doubles([-6.875], [-6.125])}, {"x": doubles(0.875)}, 1.0078125),
        (5.490779876708984, 2.3842201232910156),
    ),
    (AuxMVR, "shared"): (
        (1.99609375, {}, {"m": doubles(-5.125), "x": doubles(0.875)}, 1.0078125),
        (5.490779876708984, 2.3842201232910156),
    ),
}


@pytest.mark.parametrize(("kind", "form"), AUXILIARY)
def test_an_auxiliary_state_from_release_0_1_goes_on_as_it_did(kind, form):
    (start, helpers, coordinator, average), (end, last_average) = RELEASED[kind, form]
    state = {"helpers": helpers, "coordinator": coordinator, "mass": 4.0}
    group = {"lr": 0.25, "a": 0.5, "form": form, "weight_decay": 0.0, "k": 2, "outer_alpha": 0.5}
    w = doubles(start).requires_grad_()
    optimizer = kind([w], lr=1)
    optimizer.load_state_dict(
        {
            "state": {0: state | {"average": doubles(average)}},
            "param_groups": [group | {"average": True, "params": [0]}],
        }
    )
    for z in (12, 16):
        losses = itertools.repeat(lambda: (w**2).sum()), itertools.repeat(w.sum)
        optimizer.step(lambda z=z: ((w - z) ** 2).sum() / 2, *losses)
    assert w.item() == end
    with optimizer.averaged_weights():
        assert w.item() == pytest.approx(last_average, rel=1e-15)


def test_a_lookahead_state_from_release_0_1_goes_on_as_it_did():
    group = {"lr": 0.25, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "nesterov": False}
    groups = [group | {"k": 3, "outer_alpha": 0.5, "average": True, "params": [0]}]
    w = doubles(3.25).requires_grad_()
    optimizer = Lookahead(torch.optim.SGD([w], lr=1))
    optimizer.load_state_dict(
        {
            "state": {0: {"slow": doubles(0), "steps": 2, "mass": 2.0, "average": doubles(0.5)}},
            "param_groups": groups,
            "base": {"state": {0: {"momentum_buffer": doubles(-9)}}, "param_groups": groups},
        }
    )
    for z in (12, 16):
        w.grad = w.detach() - z
        optimizer.step()
    assert w.item() == 8.1171875
    with optimizer.averaged_weights():
        assert w.item() == pytest.approx(1.8828125, rel=1e-15)


@pytest.mark.parametrize("where", ["defaults", "groups"])
def test_a_k_that_release_0_1_shared_with_the_base_is_left_to_the_base(where):
    group = {"name": "k", "where": where, "k": 5, "outer_alpha": 0.5, "average": False}
    groups, optimizer = [group | {"params": [0]}], counting(where=where)
    optimizer.load_state_dict(
        {
            "state": {0: {"slow": doubles(0), "steps": 2}},
            "param_groups": groups,
            "base": {"state": {}, "param_groups": groups},
        }
    )
    push(optimizer, 2)
    assert values(optimizer) == [6 / 2 + 7]
