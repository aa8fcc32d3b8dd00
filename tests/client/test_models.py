"""Buffers, frozen weights, targets and losses of every kind."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import zoo
from auxfed import InputError, UserCodeError
from auxfed_common import machine
from support import clients, flat, run, same_bits, seeded


def test_batch_norm_statistics_are_the_clients_weighted_mean():
    data = [
        TensorDataset(torch.tensor([[mean - 1.0], [mean + 1.0]] * n), torch.tensor([0, 1] * n))
        for mean, n in [(5, 3), (-5, 1)]
    ]
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2))
    result = run("rounds=1 local.steps=2 outer.alpha=0.3", model=model, train=data)
    # Two steps at PyTorch's momentum of 0.1, no α, and nothing from the probes.
    assert result.model[0].running_mean.item() == pytest.approx(0.19 * (0.75 * 5 - 0.25 * 5))
    assert result.model[0].num_batches_tracked.item() == 2


def test_batch_norm_variance_stays_positive_under_a_large_adam_step():
    settings = "rounds=8 outer.optimizer=adam outer.alpha=5"
    result = run(settings, model=zoo.batch_norm, train=clients([20, 30]))
    assert (result.model[1].running_var > 0).all()
    assert flat(result.model).isfinite().all()


@pytest.mark.parametrize("work", ["local.epochs=1", "local.steps=3"])
def test_clients_too_small_for_batch_norm_are_left_out_and_reported(work, caplog):
    with caplog.at_level(logging.WARNING):
        result = run(
            work, "local.batch_size=32", model=zoo.batch_norm, train=clients([0, 1, 31, 33])
        )
    assert result.history[-1]["clients"] == [2, 3]
    assert "2 clients can't train" in caplog.text and "[0, 1]" in caplog.text


def test_every_kind_of_buffer():
    def forward(m, x):
        if m.training:
            m.count = m.count + len(x)
            m.seen |= len(x) == 4
            m.scratch += 1
        return m.head(x)

    model = zoo.Lambda(
        forward,
        head=nn.Linear(5, 3),
        count=torch.tensor(2**60 + 1),
        seen=torch.tensor(False),
        mask=torch.tensor([0.1, -torch.inf]),
    ).double()
    model.register_buffer("scratch", torch.zeros(()), persistent=False)
    trained = run("rounds=2 local.steps=1", model=model, train=clients([3, 4, 7])).model
    assert trained.count.item() == 2**60 + 1 + 2 * 7
    assert trained.seen.item() is True
    assert trained.mask.equal(model.mask)
    assert trained.scratch.item() == pytest.approx(2)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_frozen_weights_never_move_and_are_never_sent(engine):
    model = seeded(zoo.frozen_and_unused)
    settings = f"local.weight_decay=0.1 algorithm.name=fedavg execution.engine={engine}"
    result = run(settings, model=model, train=clients([5, 6]))
    assert same_bits(result.model.body, model.body)
    trainable = 6 * 3 + 6 * 2 + 2
    assert result.history[0]["bytes_up"] == 2 * 8 * trainable


def test_saved_weights_load_into_the_users_model_and_start_another_run(tmp_path):
    objects = {"model": zoo.tied_embedding, "train": zoo.data_for(zoo.TOKENS, [5, 6])}
    first = run("algorithm.name=fedavg local.batch_size=full rounds=1", out=tmp_path, **objects)
    loaded = zoo.tied_embedding().double()
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert same_bits(loaded, first.model)
    settings = "algorithm.name=fedavg local.batch_size=full"
    onward = run(settings, f"rounds=2 model.weights={tmp_path}/model.safetensors", **objects)
    assert same_bits(onward.model, run(settings, **objects).model)


def test_weights_that_are_no_safetensors_file_are_refused_with_the_cause(tmp_path):
    torch.save(nn.Linear(5, 3).state_dict(), tmp_path / "model.pt")
    (tmp_path / "empty.safetensors").touch()
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    causes = {"": "a folder", "model.pt": "torch.save", "empty.safetensors": "empty", "lfs": "LFS"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"model.weights: .* is .*{cause}"):
            run(f"model.weights={tmp_path / name}", train=clients([5]))


def test_layers_whose_copies_cannot_fit_are_refused_before_they_are_made(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 8 * 2**30)  # five times the weights
    with pytest.raises(InputError, match=r"model\.args\.hidden: the 400,160,000 weights"):
        run("model.args.hidden=[20000,20000]", train=clients([30]))


def test_lazy_layers_take_their_sizes_from_the_data():
    assert run(model=lambda: nn.LazyLinear(3), train=clients([5])).model.weight.shape == (3, 5)


def test_state_outside_buffers_is_refused():
    def forward(m, x):
        m.calls += 1
        return m.head(x) * m.calls

    with pytest.raises(InputError, match=r"Lambda gives different outputs.*register_buffer"):
        run(model=zoo.Lambda(forward, head=nn.Linear(5, 3), calls=0), train=clients([5]))


def test_sequence_targets_skip_ignored_positions():
    tokens = torch.randint(7, (12, 4), generator=torch.Generator().manual_seed(0))
    targets = tokens.clone()
    targets[::2, 2:] = -100
    data = TensorDataset(tokens, targets)
    result = run("rounds=20 local.lr=1", model=lambda: nn.Embedding(7, 7), train=[data], test=data)
    each = [nn.functional.cross_entropy(result.model(x), y) for x, y in data]
    assert result.history[-1]["test_loss"] == pytest.approx(torch.stack(each).mean().item())
    assert result.history[-1]["test_accuracy"] == 1


def test_own_loss_and_metric(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def absolute(output, target): return (output[:, 0] - target).abs()\n"
        "def averaged(output, target): return absolute(output, target).mean()\n"
    )
    x = clients([40])[0].tensors[0]
    data = TensorDataset(x, x.sum(1))
    settings = f"code={tmp_path} model.name=linear evaluation.metrics=[mine:absolute]"
    result = run(settings, "loss=mine:absolute", train=data, test=data)
    expected = (result.model(x)[:, 0] - x.sum(1)).abs().mean().item()
    last = result.history[-1]
    assert (last["test_loss"], last["test_absolute"]) == pytest.approx((expected, expected))
    assert "test_accuracy" not in last
    averaged = run(settings, "loss=mine:averaged", train=data, test=data)
    torch.testing.assert_close(flat(averaged.model), flat(result.model))
    with pytest.raises(InputError, match="one value per example"):
        run(settings, "loss=mse evaluation.metrics=[mine:averaged]", train=data, test=data)


def test_a_failing_model_shows_its_traceback_client_and_round():
    def forward(m, x):
        if len(x) == 4:
            raise KeyError("four is unlucky")
        return m.head(x)

    model = zoo.Lambda(forward, head=nn.Linear(5, 3))
    with pytest.raises(UserCodeError, match=r"(?s)in forward.*unlucky.*client 1 in round 1"):
        run("execution.engine=loop", model=model, train=clients([9, 4]))


@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        ("model.name=lenet", "batched"),
        pytest.param(
            "model.name=resnet18 model.args.norm=group model.args.stem=small",
            "batched",
            marks=pytest.mark.slow,
        ),
        ("model.name=squeezenet1_1", "batched"),
    ],
)
def test_built_in_image_models_fit_the_data(settings, engine):
    data = clients([6, 6], (3, 18, 18))
    brief = "rounds=1 local.steps=1 algorithm.name=fedavg dtype=float32 execution.kernels=pytorch"
    result = run(settings, brief, train=data)
    assert result.model(data[0].tensors[0].float()).shape == (6, 3)
    assert result.experiment.execution.engine == engine
