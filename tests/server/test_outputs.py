"""Scores under losses that read outputs and targets in their own way: right, absent or refused."""

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy_with_logits as with_logits
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset

from auxfed import InputError
from auxfed_client.evaluation import gathering
from auxfed_client.model.info import ModelInfo
from auxfed_common import machine
from support import run

STILL = "rounds=1 algorithm.name=fedavg local.steps=1 local.lr=1e-30 execution.engine=loop"


class Fixed(nn.Module):
    """Gives a function of its inputs, which training doesn't change."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.unused, self.function = nn.Parameter(torch.zeros(())), function

    def forward(self, x):
        return self.function(x + 0 * self.unused)


class WithLoss(Fixed):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"logits": logits} | ({} if labels is None else {"loss": self.loss(logits, labels)})


def scores(x, y, words="", ending=lambda x: x, **objects):
    """Returns the last record's test scores, for a model whose outputs are `ending(x)`."""
    data = TensorDataset(x.double(), y)
    objects = {"model": Fixed(ending), **objects}
    last = run(STILL, words, train=[data], test=data, **objects).history[-1]
    return {name[5:]: value for name, value in last.items() if name.startswith("test_")}


def dice(chances, truth):
    axes = tuple(range(2, chances.ndim))
    return 1 - (2 * (chances * truth).sum(axes) / ((chances + truth).sum(axes) + 1e-6)).mean()


def channels(mask, classes=3):
    return one_hot(mask.long(), classes).movedim(-1, 1).double()


def softmax(x):
    return x.softmax(1)


@pytest.fixture(autouse=True)
def same_examples():
    torch.manual_seed(0)


def test_a_sigmoid_under_dice_asks_what_its_outputs_are_and_then_scores_them():
    mask = (torch.rand(6, 1, 4, 4) > 0.5).double()
    mask[0] = 0  # for which Dice has no gradient
    arguments = {"x": 8 * mask - 4, "y": mask, "ending": torch.sigmoid, "loss": dice}
    words = "evaluation.metrics=[f1,iou,accuracy,torchmetrics.classification:BinaryRecall]"
    with pytest.raises(InputError, match=r"Set evaluation\.outputs.*gives probabilities"):
        scores(words=words, **arguments)
    with pytest.raises(InputError, match="aren't logits"):
        scores(words=f"{words} evaluation.outputs=logits", **arguments)
    found = scores(words=f"{words} evaluation.outputs=probabilities", **arguments)
    assert found["f1"] == found["iou"] == found["accuracy"] == found["BinaryRecall"] == 1
    assert scores(words="evaluation.metrics=[auroc]", **arguments).keys() == {"loss", "auroc"}


@pytest.mark.parametrize(
    ("words", "ending", "loss"),
    [
        ("", torch.sigmoid, nn.BCELoss()),
        ("", torch.sigmoid, functional.binary_cross_entropy),
        ("", lambda x: x[:, None], lambda z, y: with_logits(z[:, 0], y)),
        ("", lambda x: x, lambda z, y: functional.binary_cross_entropy(z.sigmoid(), y)),
        ("evaluation.outputs=probabilities loss=binary_cross_entropy", torch.sigmoid, None),
        ("evaluation.outputs=probabilities loss=mse", lambda x: x + 0.5, None),
        (
            "evaluation.outputs=log_probabilities",
            functional.logsigmoid,
            lambda output, y: (output.exp() - y).square().mean(),
        ),
    ],
)
def test_accuracy_of_one_output_divides_where_the_probability_is_a_half(words, ending, loss):
    x = torch.randn(50)
    y = (x + torch.randn(50) > 0).double()
    found = scores(x, y, words, ending, loss=loss)
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(y, x > 0))


def test_a_built_in_loss_on_a_model_that_ends_in_an_activation_leaves_its_outputs_in_doubt():
    x, y = 3 * torch.randn(60, 3), torch.randint(3, (60,))
    assert "accuracy" not in scores(x[:, 0], y % 2, "loss=binary_cross_entropy", torch.sigmoid)
    for metric in ("auroc", "perplexity"):
        with pytest.raises(InputError, match=r"evaluation\.outputs"):
            scores(x, y, f"evaluation.metrics=[{metric}]", softmax)
    words = "evaluation.metrics=[auroc,perplexity] evaluation.outputs=probabilities"
    found, chances = scores(x, y, words, softmax), softmax(x.double())
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(y, chances, multi_class="ovr"))
    assert found["perplexity"] == pytest.approx(cross_entropy(x, y).exp().item())


@pytest.mark.parametrize(
    ("words", "loss"),
    [
        ("evaluation.outputs=probabilities loss=binary_cross_entropy", None),
        ("evaluation.outputs=log_probabilities", nn.BCEWithLogitsLoss()),
        ("evaluation.outputs=probabilities", lambda z, y: (z.sigmoid() - y).square().mean()),
        ("evaluation.outputs=logits loss=mse", None),
    ],
)
def test_a_key_that_contradicts_the_model_or_the_loss_is_refused(words, loss):
    with pytest.raises(InputError, match=r"evaluation\.outputs: the outputs aren't"):
        scores(torch.randn(20), torch.arange(20.0) % 2, words, loss=loss)


def test_a_built_in_model_gives_logits_unless_its_loss_fits_it_to_0_and_1():
    x = torch.randn(40, 2).double()
    data = TensorDataset(x, (x[:, 0] > 0).double())
    objects, words = {"train": [data], "test": data}, "model.name=linear evaluation.metrics=[f1]"
    result = run(STILL, words, loss=lambda z, y: (z[:, 0].sigmoid() - y).square(), **objects)
    expected = sk.f1_score(data.tensors[1], result.model(x) > 0)
    assert result.history[-1]["test_f1"] == pytest.approx(expected)
    with pytest.raises(InputError, match=r"evaluation\.outputs"):
        run(STILL, words, loss=lambda z, y: (z[:, 0] - y).square(), **objects)


def by_token(output, labels):
    return cross_entropy(output.mT, labels, reduction="none")


def contrastive(output, labels):
    distances = (output[:, None] - output).square().sum(2)
    return distances.where(labels[:, None] == labels, (1 - distances).relu()).mean()


def cumulative(output, labels, weights=None):
    return with_logits(output, (labels[:, None] >= torch.arange(4)).double(), weights)


MISREAD = {
    "shift": ((12, 5, 4), lambda y: y, lambda z, y: by_token(z[:, :-1], y[:, 1:]).mean()),
    "mask": ((12, 5, 4), lambda y: y, lambda z, y: by_token(z, y)[y > 0].mean()),
    "masked examples": ((30, 4), lambda y: y, lambda z, y: cross_entropy(z[y > 0], y[y > 0])),
    "offset": ((30, 4), lambda y: y % 3 + 1, lambda z, y: cross_entropy(z, y - 1)),
    "signs": ((30, 2), lambda y: 2 * y - 1, lambda z, y: cross_entropy(z, (y + 1) // 2)),
    "two heads": ((30, 4), lambda y: y % 3, lambda z, y: cross_entropy(z[:, :3], y) + z[0, 3]),
    "cumulative": ((30, 4), lambda y: y, cumulative),
    "weighted levels": ((30, 4), lambda y: y, lambda z, y: cumulative(z, y, torch.arange(1, 5))),
    "unused output": ((30, 2), lambda y: y, lambda z, y: with_logits(z[:, 1], y.double())),
    "embeddings": ((30, 4), lambda y: y, contrastive),
}


@pytest.mark.parametrize("inside", [False, True], ids=["loss", "model"])
@pytest.mark.parametrize("case", MISREAD)
def test_classes_that_the_loss_reads_otherwise_are_left_out_or_refused(case, inside):
    shape, relabel, loss = MISREAD[case]
    x, y = torch.randn(shape), relabel(torch.randint(shape[-1], shape[:-1]))
    words = "local.batch_size=16" + " loss=model" * inside
    objects = {"model": WithLoss(loss)} if inside else {"loss": loss}
    if inside and case == "signs":
        y, objects = y.clamp(min=0), {"model": WithLoss(lambda z, y: cross_entropy(z, 1 - y))}
    assert scores(x, y, words, **objects).keys() == {"loss"}
    words += " evaluation.metrics=[accuracy]"
    if inside and case == "shift":
        expected = sk.accuracy_score(y[:, 1:].flatten(), x[:, :-1].argmax(2).flatten())
        assert scores(x, y, words, **objects)["accuracy"] == pytest.approx(expected)
    else:
        with pytest.raises(InputError, match=r"accuracy doesn't fit.*(module:function|ignore_in)"):
            scores(x, y, words, **objects)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: cross_entropy(z + torch.tensor([0.0, 1, -1, 2]), y, label_smoothing=0.2),
        lambda z, y: cross_entropy(z, y, reduction="none").topk(len(y) // 3).values.mean(),
        lambda z, y: (z.softmax(1) @ torch.arange(4.0).double() - y).square(),
        lambda z, y: cross_entropy(z.sub_(3 * one_hot(y, 4)), y),
        nn.MultiMarginLoss(),
        lambda z, y: cross_entropy(z, y, reduction="none").sort().values[: len(y) * 4 // 5].mean(),
        lambda z, y: with_logits(z, 0.7 ** (y[:, None] - torch.arange(4.0).double()).abs()),
    ],
    ids=["adjusted", "hardest", "ordinal", "margin in place", "hinge", "easiest", "neighbours"],
)
def test_other_losses_of_classes_keep_their_accuracy(loss):
    x, y = torch.randn(30, 4), torch.randint(4, (30,))
    assert scores(x, y, loss=loss)["accuracy"] == pytest.approx(sk.accuracy_score(y, x.argmax(1)))


def test_deep_supervision_and_signed_targets_are_sent_to_a_metric_of_the_users_own():
    x, y, words = torch.randn(9, 3), torch.arange(9) % 3, "evaluation.metrics=[f1]"
    deep = {
        "ending": lambda x: (x, 2 * x),
        "loss": lambda z, y: sum(cross_entropy(p, y) for p in z),
    }
    assert scores(x, y, **deep).keys() == {"loss"}
    with pytest.raises(InputError, match=r"a tuple.*module:function"):
        scores(x, y, words, **deep)
    with pytest.raises(InputError, match=r"0 and 1.*module:function"):
        scores(x[:, 0], x[:, 1].sign(), words, loss=lambda z, y: (1 - z * y).relu())


@pytest.mark.parametrize(
    ("loss", "fits"),
    [
        (lambda z, y: (z - y.log()).square(), False),
        (lambda z, y: (z - (y - 2) / 3).abs(), False),
        (lambda z, y: (z - y).square()[y > 2].mean(), False),
        (nn.PoissonNLLLoss(), False),
        (lambda z, y: (z.log() - y.log()).square(), True),
        (lambda z, y: torch.maximum(0.9 * (y - z), 0.1 * (z - y)) + 1e-4 * z.square(), True),
        (lambda z, y: (z - y).square().sort().values[: len(y) * 4 // 5].mean(), True),
    ],
    ids=["log", "standardised", "mask", "poisson", "log of both", "quantile", "trimmed"],
)
def test_regression_metrics_need_outputs_that_estimate_the_targets(loss, fits):
    x, y = 1 + 3 * torch.rand(2, 20).double()
    if fits:
        found = scores(x, y, "evaluation.metrics=[mae]", loss=loss)["mae"]
        assert found == pytest.approx(sk.mean_absolute_error(y, x))
    else:
        for metric in ("mae", "torchmetrics:MeanSquaredError"):
            with pytest.raises(InputError, match=r"doesn't fit.*module:function"):
                scores(x, y, f"evaluation.metrics=[{metric}]", loss=loss)


class SoftmaxDice(nn.Module):
    """A loss as MONAI and segmentation_models_pytorch write theirs."""

    def forward(self, output, mask):
        truth = mask if mask.shape == output.shape else channels(mask.squeeze(1))
        return dice(output.softmax(1)[:, 1:], truth[:, 1:])


@pytest.mark.parametrize(
    ("sides", "form", "loss"),
    [
        ((4, 5), lambda mask: mask[:, None].double(), SoftmaxDice()),
        ((3, 3, 3), lambda mask: mask[:, None].byte(), SoftmaxDice()),
        ((2, 4, 5), channels, SoftmaxDice()),
        ((4, 5), lambda mask: mask[:, None].double(), None),
        ((4, 5), lambda mask: mask[:, None], nn.CrossEntropyLoss()),
        ((4, 5), channels, lambda output, truth: cross_entropy(output, truth)),
    ],
)
def test_masks_of_every_form_are_scored_by_the_likeliest_class(sides, form, loss):
    mask = torch.randint(3, (5, *sides))
    mask[0] = 0
    x = 2 * channels(mask) + torch.randn(5, 3, *sides) + 5  # a softmax takes no notice of the 5
    found = scores(x, form(mask), "evaluation.metrics=[f1,iou]", loss=loss)
    pair = mask.flatten(), x.argmax(1).flatten()
    assert found["f1"] == pytest.approx(sk.f1_score(*pair, average="macro"))
    assert found["iou"] == pytest.approx(sk.jaccard_score(*pair, average="macro"))


def test_a_mask_that_was_scaled_is_refused():
    with pytest.raises(InputError, match="Don't scale a mask"):
        scores(torch.randn(4, 3, 4, 5), torch.randint(3, (4, 1, 4, 5)) / 255)


@pytest.mark.parametrize("ignored", [None, 255])
def test_a_loss_objects_ignore_index_may_be_none_or_mark_single_labels(ignored):
    class Masked(nn.Module):
        ignore_index = ignored

        def forward(self, output, mask):
            return dice(output.sigmoid() * (mask != 255), mask * (mask != 255))

    x, y = torch.randn(5, 2, 4, 4), torch.randint(2, (5, 2, 4, 4))
    y[:, 0, 0] = ignored or 0
    found = scores(x, y, "evaluation.metrics=[f1] evaluation.outputs=logits", loss=Masked())
    each = [sk.f1_score(y[:, c][y[:, c] < 2], x[:, c][y[:, c] < 2] > 0) for c in range(2)]
    assert found["f1"] == pytest.approx(sum(each) / 2)


def test_torchmetrics_of_whole_examples_and_wrappers_get_probabilities():
    x, y = torch.randn(12, 4, 3), torch.randint(3, (12, 4))
    y[:6] = x[:6].argmax(2)
    right = (x.argmax(2) == y).double()
    found = scores(x, y, "evaluation.metrics=[own_metrics:exact,own_metrics:by_sample]")
    assert found["exact"] == pytest.approx(right.prod(1).mean().item())
    assert found["by_sample"] == pytest.approx(right.mean().item())
    words = "loss=binary_cross_entropy evaluation.metrics=[own_metrics:error_rate]"
    small = torch.tensor([0.1, 0.2, 0.3, 0.4])  # logits that look like probabilities
    assert scores(small, torch.tensor([1, 1, 1, 0]), words)["error_rate"] == 0.25


def in_a_row(batch):
    return tuple(map(torch.cat, zip(*batch, strict=True)))


def uneven():
    """Two clients, with one wrong target in one example and nine right ones in two others."""
    logits = torch.tensor([[2.0, 0.0]]).double()
    return [
        [(logits.repeat(size, 1), torch.full((size,), label)) for size, label in own]
        for own in ([(1, 1), (6, 0)], [(3, 0)])
    ]


@pytest.mark.parametrize(
    "objects",
    [
        {"collate": in_a_row},
        {"collate": in_a_row, "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]))},
        {"loss": lambda z, y: cross_entropy(z.mT, y)},
        {"loss": lambda z, y: (by_token(z, y).sum(1) / (y >= 0).sum(1)).mean()},
    ],
    ids=["graphs", "weighted graphs", "sequences", "mean of sequences"],
)
def test_every_target_counts_once_however_many_its_example_has(objects):
    data = uneven()
    if "collate" not in objects:
        data = [2 * own for own in data]
    result = run(STILL, model=Fixed, train=data, test=data, **objects)
    last = result.history[-1]
    assert last["test_accuracy"] == last["personal_accuracy"] == 0.9
    assert last["personal_loss"] == pytest.approx(last["test_loss"])
    assert result.clients()["test_accuracy"].tolist() == pytest.approx([6 / 7, 1])


def test_the_final_accuracy_of_each_client_counts_every_target_once():
    data, words = [4 * own for own in uneven()], "data.test_fraction=0.9"
    result = run(STILL, words, model=Fixed, train=data, collate=in_a_row)
    held = result.clients()
    # Client 0 holds out up to four examples of one wrong target, and four of six right ones.
    count = held["test_examples"][0]
    possible = [6 * (count - a) / (6 * (count - a) + a) for a in range(count - 4, 5)]
    assert any(held["test_accuracy"][0] == pytest.approx(each) for each in possible)


def test_a_split_too_large_to_join_is_taken_in_parts_only_if_its_loss_adds_up(monkeypatch):
    def whole_dice(output, truth):
        return 1 - 2 * (output.sigmoid() * truth).sum() / (output.sigmoid() + truth).sum()

    monkeypatch.setattr(gathering, "_USUAL_BYTES", 500)
    monkeypatch.setattr(ModelInfo, "examples_at_once", lambda _: 4)
    x, y = torch.randn(30, 6).double(), (torch.rand(30, 6) < torch.rand(30, 1)).double()
    for loss in (whole_dice, nn.BCEWithLogitsLoss()):
        assert scores(x, y, loss=loss)["loss"] == pytest.approx(loss(x, y).item(), rel=1e-12)
    monkeypatch.setattr(machine, "memory", lambda: 50_000)
    wide = {"x": x, "y": y.repeat(1, 10).bool(), "ending": lambda x: x.repeat(1, 10)}
    with pytest.raises(InputError, match="it compares examples"):
        scores(loss=whole_dice, **wide)
