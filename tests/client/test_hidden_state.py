"""State that a model or a loss keeps outside its buffers, and that may first move in any round."""

import itertools
import re
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import plain
from auxfed import InputError
from paths import covering
from support import clients, run, seeded
from zoo import Lambda

ONE_ROUND = "rounds=1 algorithm.name=fedavg local.steps=1 local.batch_size=full"
ONE_ROUND += " data.normalize=false execution.chunk_size=1"
PASSES, LOG = 0, []


def with_an_outlier():
    """The last client has a huge value, and is too small to be the preflight's."""
    data = clients([12, 9, 9, 4])
    data[3].tensors[0][1, 0] = 99
    return data


def model(forward, **attributes):
    """Returns a maker of a linear layer `net`, whose attributes aren't buffers."""

    def make():
        made = Lambda(forward, net=nn.Linear(5, 3))
        vars(made).update({name: first() for name, first in attributes.items()})
        return made

    return partial(seeded, make)


def peak(x):
    return x.abs().max().item()


def running_maximum(m, x):
    m.peak = max(m.peak, peak(x))
    return m.net(x / m.peak)


def maximum_in_place(m, x):
    m.peak.copy_(m.peak.maximum(x.abs().max()))
    return m.net(x / m.peak)


def maximum_for_evaluation(m, x):
    if m.training:
        m.peak = max(m.peak, peak(x))
    return m.net(x) / (1 if m.training else m.peak)


def count_of_outliers(m, x):
    if peak(x) > 50:
        m.seen += 1
    return m.net(x) * (2 if m.seen > 40 else 1)


def flag_for_a_small_batch(m, x):
    """No value is read, so the larger batches have graphs."""
    output = m.net(x) * (2 if m.flags else 1)
    if len(x) == 4:
        m.flags.add("small")
    return output


def late_buffer(m, x):
    if peak(x) > 50:
        m.register_buffer("shift", x.mean(0))
    return m.net(x - getattr(m, "shift", 0))


def count_of_evaluations(m, x):
    m.seen += not m.training
    return m.net(x) * (2 if m.seen > 40 else 1)


def global_count(m, x):
    global PASSES
    PASSES += 1
    return m.net(x) * (2 if PASSES > 10**6 else 1)


def count_on_a_function(m, x):
    count_on_a_function.calls = getattr(count_on_a_function, "calls", 0) + 1
    return m.net(x) * min(1, count_on_a_function.calls / 1e-9)


def count_in_a_closure():
    count = 0

    def forward(m, x):
        nonlocal count
        count += 1
        return m.net(x) * (2 if count > 40 else 1)

    return model(forward)()


def maximum_on_a_class():
    class Scaled(nn.Linear):
        def forward(self, x):
            if peak(x) > 50:
                Scaled.peak = peak(x)
            return super().forward(x / getattr(self, "peak", 50))

    return Scaled(5, 3)


class ScaledLoss:
    peak = 50

    def __call__(self, output, target):
        self.peak = max(self.peak, 9 * peak(output))
        return functional.cross_entropy(output, target) / self.peak


class CountingLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("t", torch.zeros(()))

    def forward(self, output, target):
        self.t += 1
        return functional.cross_entropy(output, target) + (self.t > 20) * output.square().mean()


class Thawing:
    __slots__ = ("t",)

    def __call__(self, gradient):
        self.t += 1
        return gradient * (self.t > 20)


def with_a_counting_hook():
    layer, hook = nn.Linear(5, 3), Thawing()
    hook.t = 0
    layer.weight.register_hook(hook)
    return layer


def counting_behind_autograds_back(m, x):
    m.clock.data.add_(1)
    return m.net(x) * (1 + (m.clock > 20))


def scheduled(m, x):
    return m.net(x) * next(m.gains)


LINEAR = model(lambda m, x: m.net(x))
STATEFUL = [
    ("model.peak", model(running_maximum, peak=lambda: 50), None),
    ("model.peak", model(maximum_in_place, peak=lambda: torch.tensor(50.0)), None),
    ("model.peak", model(maximum_for_evaluation, peak=lambda: 50), None),
    ("model.seen", model(count_of_outliers, seen=int), None),
    ("model.flags", model(flag_for_a_small_batch, flags=set), None),
    ("model.shift", model(late_buffer), None),
    ("model.seen", model(count_of_evaluations, seen=int), None),
    ("model.clock", model(counting_behind_autograds_back, clock=lambda: torch.zeros(())), None),
    ("model.gains", model(scheduled, gains=lambda: itertools.cycle([1] * 40 + [2])), None),
    ("model.weight.hooks[0].t", with_a_counting_hook, None),
    ("PASSES", model(global_count), None),
    ("count_on_a_function.calls", model(count_on_a_function), None),
    ("forward.count", count_in_a_closure, None),
    ("Scaled.peak", maximum_on_a_class, None),
    ("loss.peak", LINEAR, ScaledLoss),
    ("loss.t", LINEAR, CountingLoss),
]


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize(("name", "make", "loss"), STATEFUL)
def test_state_is_refused_when_it_is_seen_even_in_the_last_pass(name, make, loss, engine):
    words = ONE_ROUND, f"execution.engine={engine}"
    with pytest.raises(InputError, match=re.escape(f"{name}: one pass changes it") + ".*buffer"):
        run(*words, model=make, train=with_an_outlier(), loss=loss)


def test_a_model_that_merges_its_adapter_for_evaluation_is_refused():
    class Merging(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(5, 3).requires_grad_(False)
            self.adapter = nn.Parameter(torch.zeros(3, 5))

        def train(self, mode=True):
            if mode != self.training:
                self.base.weight.data += -self.adapter.data if mode else self.adapter.data
            return super().train(mode)

        def forward(self, x):
            return self.base(x) + x @ self.adapter.T * self.training

    with pytest.raises(InputError, match=r"train\(\) or eval\(\) rewrites its weights"):
        run(ONE_ROUND, model=Merging, train=clients([5]))


def ramp(length):
    return torch.arange(length, dtype=torch.float64)[:, None].sin()


def table_for_each_size(m, x):
    if len(x) not in m.tables:
        m.tables[len(x)] = ramp(len(x))
    return m.net(x + m.tables[len(x)])


def table_for_the_last_size(m, x):
    if m.size != len(x):
        m.size, m.table = len(x), ramp(len(x))
    return m.net(x + m.table)


def table_that_grows(m, x):
    if len(m.table) < (length := int(peak(x)) + 1):
        m.table = ramp(length)
    return m.net(x + m.table[x[:, 0].abs().long()])


def logs_of_outliers(m, x):
    if peak(x) > 50:
        m.seen += 1
        m.recent.append(peak(x))
        m.peak = max(m.peak, peak(x))
    return m.net(x)


def weights_kept_for_evaluation(m, x):
    if not m.training and m.kept is None:
        m.kept = m.net.weight.tanh()
    m.last = None if m.training else x
    return x @ (m.net.weight.tanh() if m.training else m.kept).T


def only_written(m, x):
    m.calls += 1
    m.features = m.net(x)
    return m.features


HARMLESS = [
    model(table_for_each_size, tables=dict),
    model(table_for_the_last_size, size=int),
    model(table_that_grows, table=lambda: ramp(50)),
    model(logs_of_outliers, seen=int, recent=deque, peak=int),
    model(weights_kept_for_evaluation, kept=lambda: None),
    model(only_written, calls=int),
]


@pytest.mark.parametrize(("make", "engine"), covering(HARMLESS, ["auto", "loop"]))
def test_caches_and_logs_give_plain_pytorchs_result(make, engine, caplog):
    data, test = with_an_outlier(), clients([7], seed=1)[0]
    words = ONE_ROUND, f"rounds=2 local.steps=2 execution.engine={engine}"
    result = run(*words, model=make, train=data, test=test)
    batch_loss = plain.usual(functional.cross_entropy)
    expected = plain.train(result.experiment, make, data, batch_loss)
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict())
    test_loss = batch_loss(expected.eval(), test.tensors).item()
    assert result.history[-1]["test_loss"] == pytest.approx(test_loss)
    assert not caplog.text


def test_a_global_log_is_still_kept():
    def forward(m, x):
        global PASSES
        PASSES += 1
        LOG.append(f"pass {PASSES:03}: {len(x)}")
        return m.net(x)

    run(ONE_ROUND, "execution.engine=loop", model=model(forward), train=clients([7, 3]))
    assert [entry[10:] for entry in LOG[-3:]] == ["7", "3", "10"]  # two clients, and the score
    assert int(LOG[-1][5:8]) == int(LOG[-2][5:8]) + 1 == PASSES
