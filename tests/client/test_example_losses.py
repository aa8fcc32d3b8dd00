"""Example-level privacy with losses that give one value for a batch, and its preflight."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from auxfed import InputError
from support import clients, flat, run, seeded

ONE_STEP = "rounds=1 algorithm.name=fedavg local.steps=1 local.batch_size=full local.lr=0.1"
PRIVATE = "privacy.level=example privacy.clip=0.3 privacy.noise_multiplier=0 data.normalize=false"
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


class WithLoss(nn.Linear):
    def __init__(self, loss=functional.cross_entropy):
        super().__init__(5, 3)
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(super().forward(x), labels)


def over_tokens(scores, labels):
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


def sentences():
    """Returns examples of one to four tokens."""
    x = clients([9], (4, 5))[0].tensors[0]
    padding = torch.arange(4) > torch.arange(9)[:, None] % 4
    return TensorDataset(x, x.argmax(2).remainder(3).masked_fill(padding, -100))


def binary():
    x, y = clients([9], classes=2)[0].tensors
    return TensorDataset(x, y.double()[:, None])


def chances():
    return nn.Sequential(nn.Linear(5, 1), nn.Sigmoid())


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(
    ("make", "loss", "data"),
    [
        (chances, nn.BCELoss(), binary()),
        (lambda: nn.Linear(5, 3), nn.CrossEntropyLoss(reduction="sum"), clients([9])[0]),
        (WithLoss, None, clients([9])[0]),
        (lambda: WithLoss(over_tokens), None, sentences()),
    ],
)
def test_each_example_is_clipped_as_a_batch_of_one(make, loss, data, engine):
    words = ONE_STEP, PRIVATE, f"execution.engine={engine}", "" if loss else "loss=model"
    result = run(*words, model=seeded(make), train=[data], loss=loss)
    model, clipped = seeded(make), []
    for x, y in zip(*(tensor.split(1) for tensor in data.tensors), strict=True):
        value = loss(model(x), y) if loss else model(x, y)
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(value, model.parameters())])
        clipped.append(gradient * min(1, 0.3 / gradient.norm()))
    expected = flat(model) - 0.1 * torch.stack(clipped).mean(0)
    torch.testing.assert_close(flat(result.model), expected, rtol=0, atol=1e-9)


def noisy(scores, labels):
    return functional.cross_entropy(scores + torch.randn_like(scores), labels)


def over_weighted_classes(scores, labels, reduction="mean"):
    return functional.cross_entropy(scores, labels, CLASS_WEIGHTS.to(scores), reduction=reduction)


def weighted_by_hand(scores, labels):
    return over_weighted_classes(scores, labels, "sum") / CLASS_WEIGHTS[labels].sum()


@pytest.mark.parametrize("loss", [noisy, lambda o, y: over_weighted_classes(o, y, "sum")])
def test_a_random_loss_or_a_weighted_sum_is_accepted(loss):
    model = seeded(lambda: WithLoss(loss))
    result = run(ONE_STEP, PRIVATE, "loss=model dtype=float32", model=model, train=clients([30]))
    assert 0 < (flat(result.model) - flat(model)).norm() < 0.1 * 0.3


@pytest.mark.parametrize(
    "loss", [over_weighted_classes, weighted_by_hand, nn.CrossEntropyLoss(CLASS_WEIGHTS)]
)
@pytest.mark.parametrize("padded", [False, True])
def test_a_mean_weighted_by_class_is_refused(loss, padded):
    model, data = seeded(lambda: nn.Linear(5, 3)), clients([30])[0]
    if padded:
        model = seeded(lambda: nn.EmbeddingBag(5, 3))
        data = [(torch.arange(1 + n % 4), n % 3) for n in range(30)]
    with pytest.raises(InputError, match="weights cancel in a batch of one"):
        run(ONE_STEP, PRIVATE, model=model, train=[data], loss=loss)


def cox(risks, targets, reduce=torch.mean):
    events, times = targets if isinstance(targets, tuple | list) else targets.T
    at_risk = risks[:, 0].expand(len(risks), -1).masked_fill(times < times[:, None], -torch.inf)
    return reduce((at_risk.logsumexp(1) - risks[:, 0]) * events)


def triplets(points, targets):
    distances, same = (points[:, None] - points).square().sum(2), targets[:, :1] == targets[:, 0]
    valid = (same & ~torch.eye(len(same), dtype=torch.bool))[:, :, None] & ~same[:, None]
    return ((distances[:, :, None] - distances[:, None] + 1).relu() * valid).sum()


@pytest.mark.parametrize(
    ("loss", "join"),
    [
        (cox, torch.tensor),
        (cox, tuple),
        (lambda risks, targets: cox(risks, targets, torch.clone), torch.tensor),
        (triplets, torch.tensor),
    ],
)
def test_a_comparison_that_needs_a_rare_example_is_refused(loss, join):
    inputs = clients([60])[0].tensors[0]
    data = [(x, join([float(n == 7), n + 1.0])) for n, x in enumerate(inputs)]
    with pytest.raises(InputError, match="depends on the others in its batch"):
        run(ONE_STEP, PRIVATE, model=seeded(lambda: nn.Linear(5, 1)), train=[data], loss=loss)


def normal(means, targets):
    return -torch.distributions.Normal(means, 1.0).log_prob(targets).mean()


@pytest.mark.parametrize("level", ["client", "example"])
@pytest.mark.parametrize(
    ("loss", "engine"), [(nn.BCELoss(), "batched"), (nn.BCELoss(), "loop"), (normal, "auto")]
)
def test_a_value_that_the_loss_rejects_adds_nothing_and_ends_no_run(loss, engine, level):
    def moved(other):
        words = ONE_STEP, PRIVATE, f"privacy.level={level} execution.engine={engine}"
        result = run(
            *words,
            model=seeded(chances),
            train=[binary(), other, binary()],
            test=binary(),
            loss=loss,
        )
        return flat(result.model) - flat(seeded(chances))

    x, y = binary()[:1]
    alike, unreadable = moved(binary()), moved(TensorDataset(x * torch.nan, y))
    torch.testing.assert_close(unreadable / unreadable.norm(), alike / alike.norm())
    with pytest.raises(ValueError, match="constraint"):
        normal(x * torch.nan, y)


def contrastive(scores, labels):
    return functional.cross_entropy(scores @ scores.T, torch.arange(len(scores)))


def with_spread(scores, labels):
    return functional.cross_entropy(scores, labels) + 0.05 * scores.var(0, correction=0).sum()


def hardest(scores, labels):
    return functional.cross_entropy(scores, labels, reduction="none").max()


@pytest.mark.parametrize(
    "loss",
    [contrastive, with_spread, hardest, lambda o, y: contrastive(o + torch.randn_like(o), y)],
)
def test_a_loss_that_compares_examples_is_refused(loss):
    with pytest.raises(InputError, match="depends on the others in its batch"):
        run(ONE_STEP, PRIVATE, model=seeded(lambda: nn.Linear(5, 3)), train=clients([9]), loss=loss)


@pytest.mark.parametrize("level", ["example", "client"])
@pytest.mark.parametrize("trainable", [True, False])
def test_the_trials_tokens_cant_be_read_from_a_renormalised_table(level, trainable):
    def make():
        table = nn.Embedding(9, 4, max_norm=0.5).requires_grad_(trainable)
        return nn.Sequential(table, nn.Flatten(), nn.Linear(8, 3))

    data = TensorDataset(torch.arange(12).view(6, 2) % 5, torch.arange(6) % 3)
    words = f"privacy.level={level} privacy.clip=1e-9 evaluation.metrics=[f1]"
    result = run(ONE_STEP, PRIVATE, words, model=seeded(make), train=[data] * 2, test=data)
    torch.testing.assert_close(flat(result.model), flat(seeded(make)), rtol=0, atol=1e-8)
