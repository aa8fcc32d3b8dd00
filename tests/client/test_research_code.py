"""Models and losses that a check on a few examples would misjudge, against plain PyTorch."""

import logging
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import plain
from auxfed import InputError, resume
from paths import slow, traced_run
from support import clients, run, same_bits, seeded
from zoo import Lambda, batch_norm

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)
SETTINGS = "rounds=2 algorithm.a=1 local.steps=2 local.batch_size=8 execution.chunk_size=4"


def check(make, data, *overrides, loss=None, engine="batched"):
    """`auto` must choose `engine`, and it must give plain PyTorch's weights."""
    model, batch_loss = partial(seeded, make), plain.usual(loss or functional.cross_entropy)
    result, taken = traced_run(SETTINGS, *overrides, model=model, train=data, loss=loss)
    assert result.experiment.execution.engine == engine
    assert taken["graph" if engine == "batched" else "loop"]
    plain.assert_matches(result, model, data, batch_loss)


def linear():
    return nn.Linear(5, 3)


def around(forward):
    return lambda: Lambda(forward, net=nn.Linear(5, 3))


def weighted(output, target):
    losses = functional.cross_entropy(output, target, CLASS_WEIGHTS, reduction="none")
    return losses / CLASS_WEIGHTS[target].mean()


def test_class_weights_when_the_first_client_has_one_class():
    data = clients([30, 12, 9])
    data[0].tensors[1].zero_()
    check(linear, data, loss=weighted)


def test_coxs_loss_never_pools_hospitals():
    def cox(output, target):
        risk, (time, event) = output[:, 0], target.unbind(1)
        at_risk = (time[None] >= time[:, None]).double()
        return -(risk - (at_risk @ risk.exp()).log()) * event

    data = []
    for x, _ in (dataset.tensors for dataset in clients([40, 25, 11])):
        events = torch.arange(len(x)) % 10 == 9
        data.append(TensorDataset(x, torch.stack([x[:, 0].exp(), events.double()], 1)))
    check(lambda: nn.Linear(5, 1), data, loss=cox)


def doubled_when_huge(output, target):
    return functional.cross_entropy(output, target, reduction="none") * (1 + (len(target) > 5000))


@pytest.mark.parametrize(
    ("loss", "passes"), [(weighted, [6000]), (doubled_when_huge, [6000]), (None, [4096, 1904])]
)
def test_a_huge_batch_is_cut_only_where_that_is_exact(loss, passes):
    def forward(m, x):
        if m.training:
            sizes.append(len(x))
        return m.net(x)

    x, y = clients([6000])[0].tensors
    data, sizes, model = [TensorDataset(x, y.sort().values)], [], partial(seeded, around(forward))
    words = "rounds=1 local.steps=1 local.batch_size=full algorithm.name=fedavg"
    result = run(words, model=model, train=data, loss=loss)
    assert sizes[-len(passes) :] == passes
    batch_loss = plain.usual(loss or functional.cross_entropy)
    plain.assert_matches(result, model, data, batch_loss)
    first_loss = batch_loss(model(), data[0].tensors).item()
    assert result.history[0]["local_loss"] == pytest.approx(first_loss)


def flipping(output, target):
    flipped = torch.rand(len(target)) < 0.05
    target = torch.where(flipped, torch.randint(3, target.shape), target)
    return functional.cross_entropy(output, target, reduction="none")


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_a_loss_that_draws_resumes_bit_for_bit(engine, tmp_path):
    objects = {"model": linear, "train": clients([30, 12, 40]), "loss": flipping}
    straight = run(f"rounds=4 execution.engine={engine}", **objects)
    run(f"rounds=2 execution.engine={engine}", out=tmp_path, **objects)
    assert same_bits(
        resume(tmp_path, {"rounds": 4}, progress=False, **objects).model, straight.model
    )


def test_a_loss_that_draws_gets_each_clients_own_numbers():
    check(linear, clients([30, 12, 40]), loss=flipping)


def test_a_model_that_cuts_its_own_batch():
    model = around(lambda m, x: torch.cat([m.net(part) for part in x.split(64)]))
    check(model, clients([150, 70, 70, 5]), "local.batch_size=100")


def test_a_branch_on_the_batchs_size():
    model = around(lambda m, x: m.net((x - x.mean(0)) / x.std(0) if len(x) >= 8 else x))
    check(model, clients([20, 7, 8, 3]))


def test_a_smaller_batch_isnt_padded_to_a_size_that_scales_each_example():
    check(around(lambda m, x: m.net(x) / len(x)), clients([20, 8, 7]))
    check(around(lambda m, x: m.net(x).tanh() if len(x) < 8 else m.net(x)), clients([20, 8, 7]))


def test_a_mask_that_seldom_hides_a_row():
    def forward(m, x):
        keep, out = x[:, 0] < 50, x.new_zeros(len(x), 3)
        out[keep] = m.net(x[keep])
        return out

    data = clients([30, 6])
    data[1].tensors[0][2, 0] = 99
    check(around(forward), data, engine="loop")


@pytest.mark.parametrize("as_instance", [False, True])
def test_a_parameters_hook(as_instance):
    def make():
        model = seeded(linear)
        model.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return model

    data = clients([20, 7, 8])
    for engine in ("batched", "loop"):
        words = SETTINGS, f"execution.engine={engine}"
        result = run(*words, model=make() if as_instance else make, train=data)
        plain.assert_matches(result, make, data, plain.usual(functional.cross_entropy))


def test_a_faint_time_major_branch_under_adam():
    def make():
        def forward(m, x):
            return m.net(x.mean(1)) + 1e-4 * m.side(x.transpose(0, 1)).tanh().mean(0)

        return Lambda(forward, net=nn.Linear(5, 3), side=nn.Linear(5, 3))

    check(
        make,
        clients([16, 12, 8], (4, 5)),
        "local.optimizer=adam local.lr=0.01 algorithm.form=per_client",
    )


def tokens(sizes, kinds=7, dtype=torch.int64):
    pairs = (dataset.tensors for dataset in clients(sizes, (4,)))
    return [TensorDataset((x.mul(9).long() % kinds).to(dtype), y) for x, y in pairs]


def bag(table):
    return nn.Sequential(table, nn.Flatten(), nn.Linear(16, 3))


def test_an_embedding_that_rewrites_its_own_weights():
    model = lambda: bag(nn.Embedding(7, 4, max_norm=1))  # noqa: E731
    check(model, tokens([20, 7]), "algorithm.name=fedavg", engine="loop")


def test_category_codes_in_a_float_column():
    def make():
        def forward(m, x):
            return m.net(x) + m.table(x[:, 0].long())

        return Lambda(forward, net=nn.Linear(5, 3), table=nn.Embedding(3, 3))

    data = clients([20, 7, 9])
    for x, y in (dataset.tensors for dataset in data):
        x[:, 0] = y.flip(0)
    check(make, data)


def test_bytes_that_are_looked_up_are_ids():
    model = partial(seeded, lambda: bag(nn.Embedding(200, 4)))
    result = run(SETTINGS, model=model, train=tokens([20, 7], 200, torch.uint8))
    plain.assert_matches(result, model, tokens([20, 7], 200), plain.usual(functional.cross_entropy))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    def make():
        def forward(m, x):
            return checkpoint(m.rest, m.first(x), use_reentrant=reentrant)

        rest = nn.Sequential(nn.Tanh(), nn.Dropout(), nn.Linear(6, 3))
        return Lambda(forward, first=nn.Linear(5, 6), rest=rest)

    check(make, clients([20, 7]), engine="loop")


def test_an_unused_head():
    make = lambda: Lambda(lambda m, x: m.net(x), net=linear(), spare=linear())  # noqa: E731
    check(make, clients([20, 7]), "local.weight_decay=0.1")


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (nn.LSTM, "float32"),
        slow(nn.LSTM, "float64"),
        *(slow(kind, dtype) for kind in (nn.GRU, nn.RNN) for dtype in ("float32", "float64")),
    ],
)
def test_recurrent_layers_are_batched(kind, dtype):
    def make():
        rnn = kind(5, 4, num_layers=2, bidirectional=True, dropout=0.2, batch_first=True)
        return Lambda(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=nn.Linear(8, 3))

    check_in(dtype, make, clients([16, 12], (4, 5)))


@pytest.mark.parametrize(
    ("dropout", "dtype"),
    [(0, "float32"), slow(0.1, "float32"), slow(0, "float64"), slow(0.1, "float64")],
)
def test_a_whole_transformer_is_batched(dropout, dtype):
    def make():
        def forward(m, x):
            x, order = x + m.position, nn.Transformer.generate_square_subsequent_mask(4)
            hidden = torch.cat([x.new_zeros(len(x), 1, dtype=torch.bool), x[:, 1:, 0] > 1], 1)
            y = m.body(x, x, tgt_mask=order.to(x.dtype), memory_key_padding_mask=hidden)
            return m.head(y.mean(1))

        body = nn.Transformer(6, 2, 1, 1, 8, dropout, batch_first=True)
        position = nn.Parameter(torch.randn(4, 6))
        return Lambda(forward, body=body, position=position, head=nn.Linear(6, 3))

    check_in(dtype, make, clients([16, 12], (4, 6)))


def check_in(dtype, make, data, loss=None):
    """In float32, PyTorch has other kernels for these layers."""
    if dtype == "float64":
        return check(make, data, loss=loss)
    model = lambda: seeded(make).float()  # noqa: E731
    data = [TensorDataset(x.float(), y) for x, y in (dataset.tensors for dataset in data)]
    words = "dtype=float32 execution.engine=batched"
    result = run(SETTINGS, words, model=model, train=data, loss=loss)
    batch_loss = plain.usual(loss or functional.cross_entropy)
    return plain.assert_matches(result, model, data, batch_loss, tolerance=1e-5)


@pytest.mark.parametrize("way", ["clear", "delete", "replace before", "replace after"])
def test_a_hook_may_collect_features_within_a_pass(way, caplog):
    class Collecting(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.features = nn.Sequential(linear(), nn.Tanh()), []
            self.net[0].register_forward_hook(lambda *args: self.features.append(args[2]))

        def forward(self, x):
            if way == "clear":
                self.features.clear()
            elif way == "delete":
                del self.features[:]
            elif way == "replace before":
                self.features = []
            output = self.net(x) + self.features[0]
            if way == "replace after":
                self.features = []
            return output

    check(Collecting, clients([20, 7]))
    assert not caplog.text


def low_rank():
    def forward(m, x):
        return functional.linear(x, m.net.weight + m.up @ m.down)

    up, down = (nn.Parameter(torch.randn(shape)) for shape in [(3, 2), (2, 5)])
    return Lambda(forward, net=linear(), up=up, down=down)


def memory_bank():
    def forward(m, x):
        output = m.net(x) + m.net(m.older.clone())
        if m.training:
            m.older.copy_(m.newer)
            m.newer.copy_(x[:1])
        return output

    return Lambda(forward, net=linear(), newer=torch.randn(1, 5), older=torch.randn(1, 5))


@pytest.mark.parametrize("make", [low_rank, memory_bank])
def test_a_step_reads_the_weights_and_buffers_from_before_it(make):
    check(make, clients([20, 7, 9]))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.gt_(0) + x,
        lambda x: x.pow_(2),
        lambda x: x[:, 1:].normal_().repeat(1, 2)[:, :5],
    ],
)
def test_writes_in_place_at_a_size_that_the_trial_never_sees(change):
    model = around(lambda m, x: m.net(change(x.clone()) if len(x) < 8 else x))
    check(model, clients([20, 7, 7]))


def test_a_gradient_that_is_the_same_for_every_client():
    def loss(output, target):
        return functional.cross_entropy(output, target) + functional.gelu(output).sum() / 99

    check_in("float32", linear, clients([20, 20, 7]), loss)


def test_buffers_that_a_pass_makes_one_tensor():
    def forward(m, x):
        if m.training and m.steps == 0:
            m.fast = m.slow = x.mean(0)
        elif m.training:
            m.fast, m.slow = m.fast.lerp(x.mean(0), 0.9), m.slow.lerp(x.mean(0), 0.1)
        m.steps = m.steps + m.training
        return m.net(x - m.fast + m.slow)

    def make():
        buffers = {"fast": torch.zeros(5), "slow": torch.zeros(5), "steps": torch.tensor(0)}
        return Lambda(forward, net=linear(), **buffers)

    check(make, clients([20, 7]), engine="loop")


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda m: m.net.bias.detach(), "is a view of a parameter"),
        (lambda m: m.kept / 2, "a float"),
    ],
)
def test_a_buffer_that_couldnt_be_kept_is_refused(new, message):
    def forward(m, x):
        m.kept = new(m) if m.training else m.kept
        return m.net(x)

    kept = torch.zeros(3, dtype=torch.float64 if "view" in message else torch.int64)
    with pytest.raises(InputError, match=f"buffer kept .*{message}"):
        run(model=Lambda(forward, net=linear(), kept=kept), train=clients([5]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model():
    check(lambda: torch.jit.script(batch_norm()), clients([20, 7]))


def test_a_buffer_that_first_changes_late_takes_the_run_from_the_batched_engine(caplog):
    def forward(m, x):
        if m.training and len(x) == 3:
            m.gain.mul_(0.5)
        return m.net(x) * m.gain.clone()

    def make():
        return Lambda(forward, net=linear(), gain=torch.ones(3))

    data, model = clients([20, 8, 3]), partial(seeded, make)
    result = run(SETTINGS, model=model, train=data)
    plain.assert_matches(result, model, data, plain.usual(functional.cross_entropy))
    assert "The loop engine takes over" in caplog.text
    with pytest.raises(InputError, match="batched can't run this model, because a buffer"):
        run(SETTINGS, "execution.engine=batched", model=model, train=data)


def test_the_run_says_why_it_is_on_the_loop_engine(tmp_path, caplog):
    model = around(lambda m, x: m.net(x) if x.sum() > 0 else -m.net(x))
    with caplog.at_level(logging.WARNING):
        run(model=model, train=clients([5]), out=tmp_path)
    assert "depend on a tensor's values" in (tmp_path / "run.json").read_text()
    assert not caplog.text


def test_only_the_commonest_sizes_of_batch_get_graphs():
    data, model = clients(range(2, 30)), partial(seeded, around(lambda m, x: m.net(x - x.mean(0))))
    words = "local.steps=1 local.batch_size=full algorithm.name=fedavg execution.chunk_size=20"
    result, taken = traced_run(SETTINGS, words, model=model, train=data)
    plain.assert_matches(result, model, data, plain.usual(functional.cross_entropy))
    assert (taken["graph"], taken["loop"]) == (24, 4)
