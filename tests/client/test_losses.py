"""Losses of one example, of a whole batch, and of the model's own."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import plain
from auxfed import InputError, resume
from support import clients, run, seeded

SETTINGS = "rounds=2 algorithm.a=1 local.steps=3 local.batch_size=8 execution.chunk_size=3"
WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


def with_targets(make_target, sizes=(20, 9, 5)):
    return [TensorDataset(x, make_target(x, y)) for x, y in (d.tensors for d in clients(sizes))]


def linear(outputs=3, *after):
    return partial(seeded, lambda: nn.Sequential(nn.Linear(5, outputs), *after))


@pytest.mark.parametrize(
    ("loss", "model", "target"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), linear(), lambda x, y: y),
        (
            nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1, reduction="sum"),
            linear(),
            lambda x, y: y,
        ),
        (nn.CrossEntropyLoss(reduction="none"), linear(), lambda x, y: x[:, :3].softmax(1)),
        (nn.NLLLoss(WEIGHTS), linear(3, nn.LogSoftmax(1)), lambda x, y: y),
        (nn.MultiMarginLoss(), linear(), lambda x, y: y),
        (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), linear(), lambda x, y: (x[:, :3] > 0).double()),
        (nn.BCELoss(), linear(1, nn.Sigmoid()), lambda x, y: (x[:, :1] > 0).double()),
        (nn.MSELoss(), linear(1, nn.Flatten(0)), lambda x, y: x.sum(1)),
        (nn.L1Loss(reduction="none"), linear(), lambda x, y: x[:, :3]),
        (nn.HuberLoss(delta=0.3), linear(), lambda x, y: x[:, :3]),
        (nn.PoissonNLLLoss(), linear(1), lambda x, y: y[:, None].double()),
        (
            nn.KLDivLoss(reduction="batchmean"),
            linear(3, nn.LogSoftmax(1)),
            lambda x, y: x[:, :3].softmax(1),
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_torchs_loss_objects(loss, model, target):
    data, (test,) = with_targets(target), with_targets(target, [5000])
    result = run(
        SETTINGS, "execution.engine=batched", model=model, train=data, test=test, loss=loss
    )
    plain.assert_matches(result, model, data, plain.usual(loss))
    whole = plain.usual(loss)(result.model, test.tensors).item()
    assert result.history[-1]["test_loss"] == pytest.approx(whole, rel=1e-12)


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.BCEWithLogitsLoss(pos_weight=WEIGHTS[:1])])
def test_one_output_never_broadcasts_against_the_batchs_targets(loss):
    data = with_targets(lambda x, y: y % 2)
    result = run(SETTINGS, model=linear(1), train=data, loss=loss)
    paired = plain.usual(lambda output, target: loss(output[:, 0], target.double()))
    plain.assert_matches(result, linear(1), data, paired)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_a_batch_with_no_target_to_count_is_no_divergence(engine):
    data, loss = clients([20, 9]), nn.CrossEntropyLoss(ignore_index=1)
    data[1].tensors[1].fill_(1)
    result = run(SETTINGS, f"execution.engine={engine}", model=linear(), train=data, loss=loss)
    plain.assert_matches(result, linear(), data, plain.usual(loss))


def test_a_loss_of_the_whole_batch_is_scored_once_on_the_whole_split():
    def one_minus_correlation(output, target):
        return 1 - torch.corrcoef(torch.stack([output[:, 0], target]))[0, 1]

    data, (test,) = (with_targets(lambda x, y: x[:, 0].exp(), s) for s in ([20, 9], [9000]))
    result = run(SETTINGS, model=linear(1), train=data, test=test, loss=one_minus_correlation)
    batch_loss = plain.usual(one_minus_correlation)
    plain.assert_matches(result, linear(1), data, batch_loss)
    whole = batch_loss(result.model, test.tensors).item()
    assert result.history[-1]["test_loss"] == pytest.approx(whole, rel=1e-12)


def test_the_gradients_norm_takes_each_clients_loss_whole():
    data, loss = clients([20, 9]), nn.CrossEntropyLoss(WEIGHTS)
    result = run("evaluation.metrics=[grad_norm]", model=linear(), train=data, loss=loss)
    f = sum(len(own) / 29 * plain.usual(loss)(result.model, own.tensors) for own in data)
    gradient = nn.utils.parameters_to_vector(torch.autograd.grad(f, [*result.model.parameters()]))
    assert result.history[-1]["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-12)


def test_weights_for_examples_need_a_loss_for_each():
    words = "helper.kind=coreset helper.method=kmeans"
    with pytest.raises(InputError, match="needs a loss with one value per example"):
        run(words, model=linear(), train=clients([40]), loss=nn.CrossEntropyLoss())


def test_a_resumed_run_notices_other_class_weights(tmp_path):
    objects = {"model": linear(), "train": clients([9])}
    run("rounds=1", out=tmp_path, loss=nn.CrossEntropyLoss(WEIGHTS), **objects)
    with pytest.raises(InputError, match="Changed since this run began: the loss"):
        resume(tmp_path, {"rounds": 2}, loss=nn.CrossEntropyLoss(1 / WEIGHTS), **objects)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (linear(1), lambda x, y: (x[:, 0] > 0).long()),
        (linear(1, nn.Flatten(0)), lambda x, y: (x[:, 0] > 0).double()),
        (linear(1), lambda x, y: x[:, 0].sign().long()),
        (linear(3), lambda x, y: x[:, :3] > 0),
    ],
)
def test_binary_cross_entropy(model, target):
    def reference(output, target):
        target = (target > 0).double().view_as(output)
        return functional.binary_cross_entropy_with_logits(output, target)

    data = with_targets(target)
    result = run(SETTINGS, "loss=binary_cross_entropy", model=model, train=data, test=data[0])
    plain.assert_matches(result, model, data, plain.usual(reference))
    x, y = data[0].tensors
    right = (result.model(x).view_as(y) > 0) == (y > 0)
    assert result.history[-1]["test_accuracy"] == pytest.approx(right.double().mean().item())


def test_mse_takes_outputs_and_targets_without_a_second_axis():
    model, data = linear(1, nn.Flatten(0)), with_targets(lambda x, y: x.sum(1))
    result = run(SETTINGS, "loss=mse", model=model, train=data)
    plain.assert_matches(result, model, data, plain.usual(functional.mse_loss))


@pytest.mark.parametrize(
    ("words", "model", "target", "message"),
    [
        ("", linear(1), lambda x, y: y % 2, "For one logit set loss: binary_cross_entropy"),
        ("", linear(1, nn.Flatten(0)), lambda x, y: x[:, 0], "For regression, set loss: mse"),
        ("", linear(3), lambda x, y: y + 5 * (x[:, 0] > 0), "label 5, and the model scores only 3"),
        ("loss=torch.nn:NLLLoss", linear(3), lambda x, y: y + 1, "have the label 3"),
        ("loss=binary_cross_entropy", linear(1), lambda x, y: y, "and one is 2"),
        ("loss=model", linear(3), lambda x, y: y, "loss: model"),
    ],
)
def test_a_loss_that_doesnt_fit_says_what_would(words, model, target, message):
    with pytest.raises(InputError, match=message):
        run(words, model=model, train=with_targets(target))


def masks():
    """Images whose brightest channel is each pixel's class. The top row is void."""
    images = clients([12], (3, 4, 5))[0].tensors[0]
    labels = images.argmax(1).to(torch.uint8)
    labels[:, 0] = 255
    return TensorDataset(images, labels)


def perfect_segmenter():
    model = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(model.weight)
    return model


def test_a_void_label_is_named_before_the_run():
    with pytest.raises(InputError, match=r"label 255.*CrossEntropyLoss\(ignore_index=255\)"):
        run(model=perfect_segmenter, train=[masks()])


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(ignore_index=255),
        nn.CrossEntropyLoss(ignore_index=255, reduction="none"),
        lambda o, t: functional.cross_entropy(o, t.long(), ignore_index=255),
    ],
)
def test_scores_leave_void_pixels_out(loss):
    result = run("local.lr=1e-9", model=perfect_segmenter, train=[masks()], test=masks(), loss=loss)
    images, labels = masks().tensors
    expected = functional.cross_entropy(images[:, :, 1:], labels[:, 1:].long()).item()
    assert result.history[-1]["test_loss"] == pytest.approx(expected)
    assert result.history[-1]["test_accuracy"] == 1


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(5, 4), nn.Linear(2, 5)

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - log_variance).mean()
        return {"error": functional.mse_loss(self.decode(code), x), "divergence": divergence}


def test_a_model_may_return_its_losses_and_need_no_target():
    data = [[{"x": x} for x, _ in own] for own in clients([20, 9, 5])]
    model = partial(seeded, Autoencoder)
    for train in (data, clients([20, 9, 5])):  # the second has labels, which it doesn't take
        result = run(SETTINGS, "loss=model execution.engine=batched", model=model, train=train)
        plain.assert_matches(result, model, data, lambda m, batch: sum(m(**batch).values()))


class Tagger(nn.Embedding):
    def forward(self, ids, labels):
        return functional.cross_entropy(super().forward(ids).transpose(1, 2), labels)


def test_a_models_own_loss_is_scored_by_its_targets():
    ids = torch.randint(7, (30, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.flip(1).masked_fill(torch.arange(6) > torch.arange(30)[:, None] // 5, -100)
    data = TensorDataset(ids, labels)
    result = run(SETTINGS, "loss=model", model=lambda: Tagger(7, 7), train=[data], test=data)
    whole = result.model(ids, labels).item()
    assert result.history[-1]["test_loss"] == pytest.approx(whole, rel=1e-12)


def detector():
    from torchvision.models.detection import FasterRCNN, faster_rcnn, rpn
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Conv2d(3, 4, 4, stride=4)
    backbone.out_channels = 4
    return FasterRCNN(
        backbone,
        min_size=16,
        max_size=24,
        rpn_anchor_generator=rpn.AnchorGenerator(((8,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
    )


def test_torchvisions_detector_trains_as_in_its_tutorial():
    def collate(batch):
        return tuple(zip(*batch, strict=True))

    def example(image, count):
        boxes = torch.tensor([[1.0, 2, 9, 11], [5, 4, 14, 12], [0, 0, 6, 7]])[: count + 1]
        return image[:, : 16 + count].float(), {
            "boxes": boxes,
            "labels": 1 + boxes[:, 0].long() % 2,
        }

    data = [[example(x, int(y)) for x, y in own] for own in clients([5, 3], (3, 18, 16))]
    model = lambda: seeded(detector).float()  # noqa: E731
    words = "loss=model dtype=float32 local.batch_size=2 local.steps=2 local.lr=0.01 rounds=1"
    result = run(SETTINGS, words, model=model, train=data, test=data[1], collate=collate)
    batch_loss = lambda m, batch: sum(m(*map(list, batch)).values())  # noqa: E731
    plain.assert_matches(result, model, data, batch_loss, collate, tolerance=1e-5)
    assert result.history[-1]["test_loss"] > 0
