"""ResNet-20, milestones, local Nesterov and RMSprop, MixUp and CutMix, against PyTorch's own."""

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import plain
from aux_opt import Algorithm
from auxfed import InputError
from auxfed_client.data.batches import Batch
from auxfed_client.data.mixing import Mixing
from auxfed_client.model.built_in import BuiltIn
from paths import covering, slow, traced_run
from support import clients, flat, run, seeded

DP_SGD = {"level": "example", "clip": 1, "epsilon": 1}
ENGINES = ["execution.engine=loop", "execution.engine=batched", "execution.kernels=256-bit"]
LOSS = plain.usual(nn.CrossEntropyLoss())


def small():
    return seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 3)))


@pytest.mark.parametrize(
    ("optimizer", "engine"),
    covering(
        [
            "local.momentum=0.9 local.nesterov=true",
            "local.optimizer=rmsprop local.lr=0.01 local.eps=1e-4",
            "local.optimizer=rmsprop local.lr=0.01 local.alpha=0.8 local.momentum=0.5",
        ],
        ENGINES,
    ),
)
def test_the_local_optimizer_is_torchs(optimizer, engine):
    data, words = clients([20, 14, 30], (1, 4, 4)), "algorithm.name=fedavg local.weight_decay=0.1"
    result, taken = traced_run(
        words, optimizer, engine, "local.batch_size=8", model=small(), train=data
    )
    plain.assert_matches(result, small, data, LOSS)
    assert bool(taken["optimizer"]) == ("kernels" in engine)


@pytest.mark.parametrize(("unit", "per_round"), [("round", 1), ("step", 2)])
def test_milestones_are_those_of_multi_step_lr(unit, per_round):
    (data,), model = clients([12], (1, 4, 4)), small()
    words = "algorithm.name=fedavg rounds=6 local.steps=2 local.batch_size=full"
    schedule = {"local.schedule": {"milestones": [2, 5], "unit": unit}}
    result = run(words, settings=schedule, model=small(), train=[data])
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    for step in range(1, 13):
        optimizer.zero_grad()
        LOSS(model, data.tensors).backward()
        optimizer.step()
        if step * per_round % 2 == 0:
            scheduler.step()
    torch.testing.assert_close(flat(result.model), flat(model), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("name", "args", "weights"),
    [
        ("resnet20", {}, 269_722),
        ("resnet20", {"shortcut": "conv"}, 272_474),
        ("resnet56", {}, 853_018),
    ],
)
def test_a_resnet_has_its_published_number_of_weights(name, args, weights):
    model = BuiltIn(name, (3, 32, 32), 10, args)()
    assert sum(p.numel() for p in model.parameters()) == weights
    assert model(torch.zeros(2, 3, 7, 9)).shape == (2, 10)


@pytest.mark.parametrize(
    ("args", "engine"),
    [
        slow({}, ENGINES[1]),
        ({}, ENGINES[2]),
        slow({"norm": "group", "shortcut": "conv"}, ENGINES[2]),
    ],
)
def test_resnet20_trains_as_in_plain_pytorch(args, engine):
    data = clients([6, 6], (3, 8, 8))

    def make():
        return seeded(BuiltIn("resnet20", (3, 8, 8), 3, args))

    words = "algorithm.name=fedavg rounds=2 local.steps=1 local.lr=0.01"
    result, taken = traced_run(words, engine, model=make(), train=data)
    plain.assert_matches(result, make, data, LOSS, tolerance=1e-8)
    assert not taken["loop"]


def mixed(alphas, seed):
    """Mixes four flat images, each of which has its label as its value."""
    images = torch.arange(4.0).double().view(4, 1, 1, 1).expand(4, 3, 12, 10).clone()
    return Mixing(alphas, 4)(Batch(images, torch.arange(4), torch.ones(4), seed))


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_a_mixed_target_says_how_much_of_each_image_there_is(name):
    for seed in range(50):
        batch = mixed({name: 1.0}, seed)
        share = batch.targets[0, 0]
        assert batch.targets.allclose(
            torch.eye(4).double().roll(1, 0).lerp(torch.eye(4).double(), share)
        )
        assert batch.inputs.mean((1, 2, 3)).allclose(batch.targets @ torch.arange(4.0).double())
        pasted = batch.inputs[1, 0] != 1
        assert pasted.equal(pasted.any(1)[:, None] & pasted.any(0))  # a box, or all of it


def test_the_shares_are_distributed_as_torchvisions():
    from torchvision.transforms import v2

    torch.manual_seed(0)
    for name in ("MixUp", "CutMix"):
        theirs = getattr(v2, name)(alpha=0.4, num_classes=4)
        expected = [theirs(torch.zeros(4, 3, 12, 10), torch.arange(4))[1][0, 0] for _ in range(500)]
        found = [mixed({name: 0.4}, seed).targets[0, 0].float() for seed in range(500)]
        assert stats.ks_2samp(found, expected).pvalue > 0.01


def test_each_batch_takes_one_of_the_two():
    is_cut = [mixed({"MixUp": 1, "CutMix": 1}, s).inputs.frac().eq(0).all() for s in range(200)]
    assert 80 < sum(is_cut) < 120


class PlainSteps(Algorithm):
    def train_client(self, model, loader, client, message):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for inputs, targets in loader:
            assert targets.shape == (len(inputs), 3)
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()


@pytest.mark.parametrize("engine", [ENGINES[2], *map(slow, ENGINES[:2])])
def test_the_engines_train_on_the_mixed_batches_and_score_plain_ones(engine):
    data, words = clients([20, 14, 30], (1, 4, 4)), "local.batch_size=8 data.augment=[MixUp,CutMix]"
    objects = {"model": small(), "train": data, "test": data[0]}
    result, taken = traced_run(words, engine, "algorithm.name=fedavg", **objects)
    expected = run(words, algorithm=PlainSteps(), **objects).model
    torch.testing.assert_close(flat(result.model), flat(expected), atol=1e-10, rtol=0)
    assert bool(taken["loop"]) == (engine == ENGINES[0])
    assert result.history[-1]["test_loss"] == pytest.approx(LOSS(expected, data[0].tensors).item())
    assert not flat(expected).allclose(
        flat(run("local.batch_size=8 algorithm.name=fedavg", **objects).model)
    )


def test_a_regressions_targets_are_mixed_as_they_are():
    """The targets are linear in the inputs, and so stay so when both are mixed alike."""
    inputs, truth = torch.randn(64, 3, generator=torch.manual_seed(0)).double(), [1.0, -2.0, 3.0]
    data = [TensorDataset(inputs, inputs @ torch.tensor(truth).double())]
    words = "algorithm.name=fedavg loss=mse model.name=linear data.augment=[MixUp] local.lr=0.3"
    result = run(words, "local.steps=40", train=data)
    assert flat(result.model).tolist() == pytest.approx([*truth, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.augment": ["MixUp", "RandomHorizontalFlip"]}, "MixUp needs to be last"),
        ({"data.augment": [{"MixUp": {"alpa": 1}}]}, "data.augment.MixUp.alpa: .* 'alpha'"),
        ({"data.augment": ["CutMix"], "data.source": "synthetic"}, "CutMix needs images"),
        ({"data.augment": ["MixUp"], "privacy": DP_SGD}, "can't go with MixUp"),
        ({"data.augment": ["MixUp"], "loss": "torch.nn:NLLLoss"}, "NLLLoss can't take"),
        ({"local.nesterov": True}, "local.nesterov: it needs"),
        ({"local.alpha": 0.9}, "local.alpha: it has no effect"),
        ({"local.schedule": {"kind": "cosine", "milestones": [1]}}, "milestones: they are for"),
        ({"model.name": "resnet20", "data.source": "synthetic"}, "resnet20 needs images"),
    ],
)  # fmt: skip
def test_a_recipe_without_a_meaning_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(settings=settings)


@pytest.mark.parametrize("nesterov", [False, True])
def test_fednova_gives_a_client_no_more_say_for_more_steps(nesterov):
    """The loss is linear, so each gradient is constant, and Δ must lie along their mean."""
    data = [TensorDataset(torch.eye(2).double()[[c]], torch.zeros(1)) for c in range(2)]
    model, words = seeded(lambda: nn.Linear(2, 1, bias=False)), "algorithm.name=fednova rounds=1"
    words += f" local.steps=[1,7] local.momentum=0.8 local.nesterov={nesterov}"
    result = run(words, model=model, train=data, loss=lambda output, target: output[:, 0])
    first, second = (flat(result.model) - flat(model)).tolist()
    assert first == pytest.approx(second) and first < 0
