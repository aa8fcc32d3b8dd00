"""The engines against each other, and against torch.optim."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import plain
import zoo
from auxfed import InputError
from auxfed_client.capture import layer_rules
from auxfed_client.capture.products import add_product, multiply, product
from paths import covering, onednn_log, slow, traced_run
from support import clients, flat, run, same_bits, seeded, untimed

BATCHABLE = [(make, shape) for make, shape, batched in zoo.ZOO if batched]
UNEVEN = "local.epochs=2 local.batch_size=3 algorithm.probe_batch_size=4 execution.chunk_size=3"


def linear():
    return nn.Linear(5, 3)


def assert_engines_agree(*overrides, **objects):
    """Returns the paths that the batched engine took."""
    loop = run("rounds=2", *overrides, "execution.engine=loop", **objects)
    batched, taken = traced_run("rounds=2", *overrides, "execution.engine=batched", **objects)
    torch.testing.assert_close(flat(batched.model), flat(loop.model), rtol=0, atol=1e-10)
    torch.testing.assert_close(untimed(batched.history), untimed(loop.history))
    assert taken["graph"] and not taken["loop"]
    return taken


@pytest.mark.parametrize(
    ("model", "extra", "vectorised"),
    covering(
        BATCHABLE,
        ["algorithm.form=shared local.weight_decay=0.1", "local.momentum=0.5"],
        [True, False],
    ),
)
def test_engines_agree_on_users_models(model, extra, vectorised, monkeypatch):
    make, shape = model
    if vectorised:  # as on a GPU
        monkeypatch.setattr(layer_rules, "WITHOUT_GROUPING", ())
    assert_engines_agree(UNEVEN, extra, model=make, train=zoo.data_for(shape, [1, 6, 4, 3]))


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=fedavg privacy.clip=0.05 privacy.noise_multiplier=0",
        "algorithm.name=fedprox local.weight_decay=0.1",
        "algorithm.name=auxmom local.weight_decay=0.1 evaluation.metrics=[drift]",
        "algorithm.form=shared",
    ],
)
def test_a_wide_layer_moves_alike_in_low_rank(settings):
    model = seeded(lambda: nn.Sequential(nn.Linear(90, 120), nn.Tanh(), nn.Linear(120, 3)))
    words = "local.steps=3 local.batch_size=2 execution.chunk_size=3", settings
    assert assert_engines_agree(*words, model=model, train=clients([4, 6, 2], (90,)))["low rank"]


def test_padded_batches_share_one_graph():
    words = "local.steps=1 local.batch_size=full algorithm.name=fedavg execution.chunk_size=3"
    assert assert_engines_agree(words, model=linear, train=clients([8, 8, 7]))["graph"] == 1


@pytest.mark.slow
@settings(max_examples=30)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    hidden=st.lists(st.sampled_from([2, 120]), max_size=2),
    words=st.tuples(
        st.sampled_from(["local.steps=1", "local.steps=3", "local.epochs=2"]),
        st.sampled_from(["local.batch_size=1", "local.batch_size=4", "local.batch_size=full"]),
        st.sampled_from(["algorithm.name=fedavg", "algorithm.a=0.5", "algorithm.form=shared"]),
        st.sampled_from(
            ["", "local.weight_decay=0.2", "local.clip=0.5", "local.optimizer=adamw local.eps=1e-3"]
        ),
        st.sampled_from(["", "local.sampling=replacement"]),
        st.integers(1, 6).map("execution.chunk_size={}".format),
    ),
)
def test_engines_agree_on_any_setting(sizes, hidden, words):
    model = f"model.args.hidden={str(hidden).replace(' ', '')} model.args.outputs=3"
    assert_engines_agree(model, *words, train=clients(sizes, (90,)))


def on_onednn(capfd):
    return onednn_log(capfd, r"exec,cpu,(matmul|inner_product)")


@pytest.mark.parametrize(
    ("form", "chunk"),
    [("per_client", 4), slow("per_client", 1), slow("shared", 4), slow("shared", 1)],
)
def test_engines_agree_on_large_float32_products(form, chunk, capfd):
    settings = f"dtype=float32 algorithm.form={form} execution.chunk_size={chunk} rounds=2"
    settings += " model.args.hidden=[500,500] local.steps=3 local.batch_size=20 local.lr=0.01"
    train = clients([40, 30, 9, 25], (500,))
    with on_onednn(capfd):
        batched = run(settings, "execution.engine=batched execution.kernels=pytorch", train=train)
    loop = run(settings, "execution.engine=loop", train=train)
    torch.testing.assert_close(flat(batched.model), flat(loop.model), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "layout",
    [lambda m: m, lambda m: m.mT.contiguous().mT, lambda m: m.repeat_interleave(2, -1)[..., ::2]],
    ids=["by rows", "by columns", "with gaps"],
)
def test_a_large_product_is_onednns_and_is_right_in_any_layout(layout, capfd):
    torch.manual_seed(0)
    rows, matrix, bias = torch.randn(3, 70, 150), torch.randn(150, 190), torch.randn(3, 1, 190)
    with on_onednn(capfd):
        found = multiply(layout(rows), layout(matrix).expand(3, -1, -1), bias)
    expected = rows.double() @ matrix.double() + bias
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4)
    total = bias.expand_as(found).flatten(0, 1)
    with on_onednn(capfd):
        add_product(total, layout(rows.flatten(0, 1)), layout(matrix))
    torch.testing.assert_close(total.double(), expected.flatten(0, 1), rtol=0, atol=1e-4)


def test_a_large_product_rounds_alike_wherever_it_lies_in_memory(capfd):
    torch.manual_seed(0)
    values = torch.randn(2, 201, 201)
    copies = [torch.empty(values.numel() + shift)[shift:].view_as(values) for shift in range(4)]
    with on_onednn(capfd):
        results = [product(*copy.copy_(values)) for copy in copies]
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], values[0] @ values[1], rtol=0, atol=1e-4)


def test_engines_agree_on_augmented_batches():
    augment = "data.augment=[RandomHorizontalFlip,RandomErasing]"
    objects = {"model": zoo.tutorial_cnn, "train": clients([5, 8, 2], (2, 8, 8))}
    assert_engines_agree(UNEVEN, augment, **objects)
    with_it, without = (run(UNEVEN, "rounds=1", words, **objects) for words in (augment, ""))
    assert not same_bits(with_it.model, without.model)


@pytest.mark.parametrize(
    ("make", "shape", "batched"),
    [slow(*each) if each[2] and each[0] is not zoo.dropout else each for each in zoo.ZOO],
)
def test_auto_runs_any_model_and_repeats(make, shape, batched):
    objects = {"model": make, "train": zoo.data_for(shape, [6, 8, 3])}
    first, second = (run(UNEVEN, "rounds=1 dtype=float32", **objects) for _ in range(2))
    assert first.experiment.execution.engine == ("batched" if batched else "loop")
    assert same_bits(first.model, second.model)
    if not batched:
        with pytest.raises(InputError, match="batched can't run this model, because"):
            run("execution.engine=batched", **objects)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (make, shape)
        if make in (zoo.batch_norm, zoo.spectral_norm, zoo.attention)
        else slow(make, shape)
        for make, shape, _ in zoo.ZOO
        if make not in (zoo.dropout, zoo.python_randomness)
    ],
)
def test_one_client_with_fedavg_is_torchs_sgd(make, shape):
    model, data = seeded(make), zoo.data_for(shape, [9])
    settings = "algorithm.name=fedavg local.steps=2 local.batch_size=full local.lr=0.1"
    result = run(settings, model=model, train=data)
    expected, (x, y) = copy.deepcopy(model), data[0].tensors
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for _ in range(3 * 2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(x.clone()), y).backward()
        optimizer.step()
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict(), rtol=0, atol=1e-10)


def test_padding_never_reaches_the_loss(tmp_path):
    (tmp_path / "picky.py").write_text(
        "import torch\n"
        "def loss(output, target):\n"
        "    assert len(output.unique(dim=0)) == len(output)\n"
        "    return torch.nn.functional.cross_entropy(output, target, reduction='none')\n"
    )
    settings = f"code={tmp_path} loss=picky:loss local.batch_size=full execution.chunk_size=2"
    data = clients([7, 2])
    plain.assert_matches(
        run(settings, "algorithm.name=fedavg", model=seeded(linear), train=data),
        lambda: seeded(linear),
        data,
        plain.usual(nn.functional.cross_entropy),
    )


def test_both_gradients_on_a_batch_share_their_dropout_masks():
    """At y = x they then cancel, so one step of the shared form is x − η·m for any batch."""
    settings = "rounds=1 local.steps=1 algorithm.form=shared"
    objects = {"model": zoo.dropout, "train": clients([20, 30])}
    small, large = (run(settings, f"local.batch_size={size}", **objects) for size in (2, 9))
    torch.testing.assert_close(flat(small.model), flat(large.model), rtol=0, atol=1e-14)
