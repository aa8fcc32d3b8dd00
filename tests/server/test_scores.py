"""Metrics, held to scikit-learn's on a whole split and on each client."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from auxfed import InputError
from support import clients, run, seeded

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")

SIZES = 2500, 40, 9  # the first is more than one task


def scored(metrics, outputs, label, *words, **objects):
    """Gives the records' and the clients' scores, each beside its outputs and its targets."""
    inputs = [each.tensors[0] for each in clients(SIZES)]
    data = [TensorDataset(x, label(x + torch.randn_like(x))) for x in inputs]
    model = seeded(lambda: nn.Linear(5, outputs))
    words = f"rounds=1 evaluation.metrics=[{metrics}]", *words
    result = run(*words, model=model, train=data, test=data, **objects)
    pairs = [(result.model(x).detach(), y) for x, y in (each.tensors for each in data)]
    last, whole = result.history[-1], [torch.cat(parts) for parts in zip(*pairs, strict=True)]
    for prefix in ("test_", "personal_"):
        yield {n.removeprefix(prefix): v for n, v in last.items() if n.startswith(prefix)}, *whole
    for row, pair in zip(result.clients().to_dict("records"), pairs, strict=True):
        yield {name.removeprefix("test_"): value for name, value in row.items()}, *pair


def assert_scores(found, **expected):
    assert {name: found[name] for name in expected} == pytest.approx(
        expected, abs=1e-9, nan_ok=True
    )


@pytest.fixture(autouse=True)
def same_labels():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", ["one logit", "two", "weighted", "function"])
def test_two_classes(kind):
    def focal(output, y):
        return -(1 - (p := (output[:, 0] * (2 * y - 1)).sigmoid())) * p.log()

    weighted = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(4.0))
    loss = {"loss": {"weighted": weighted, "function": focal}.get(kind)}
    words = "loss=binary_cross_entropy" if kind == "one logit" else "evaluation.outputs=logits"
    names = "auroc,average_precision,f1,balanced_accuracy,own_metrics:area"
    outputs = 2 if kind == "two" else 1
    for found, z, y in scored(names, outputs, lambda x: (x[:, 0] > 0.5).long(), words, **loss):
        z = (z.diff() if kind == "two" else z)[:, 0]
        area = sk.roc_auc_score(y, z) if 0 < y.sum() < len(y) else math.nan
        assert found["area"] == pytest.approx(area, abs=1e-6, nan_ok=True)
        assert_scores(
            found,
            auroc=area,
            average_precision=sk.average_precision_score(y, z) if y.any() else math.nan,
            f1=sk.f1_score(y, z > 0, zero_division=np.nan),
            balanced_accuracy=sk.balanced_accuracy_score(y, z > 0),
        )


def test_several_classes():
    names = "auroc,average_precision,f1,balanced_accuracy,iou,own_metrics:kappa"
    for found, z, y in scored(names, 3, lambda x: x[:, :3].argmax(1)):
        p, guess, present = z.softmax(1), z.argmax(1), y.unique()
        assert found["kappa"] == pytest.approx(sk.cohen_kappa_score(y, guess), abs=1e-6)
        assert_scores(
            found,
            auroc=np.mean([sk.roc_auc_score(y == k, p[:, k]) for k in present]),
            average_precision=np.mean(
                [sk.average_precision_score(y == k, p[:, k]) for k in present]
            ),
            f1=sk.f1_score(y, guess, average="macro"),
            balanced_accuracy=sk.balanced_accuracy_score(y, guess),
            iou=sk.jaccard_score(y, guess, average="macro"),
        )


def test_several_labels():
    each = scored("auroc,f1,iou", 2, lambda x: (x[:, :2] > 0).double(), "loss=binary_cross_entropy")
    found, z, y = next(each)
    f1, iou = (score(y, z > 0, average="macro") for score in (sk.f1_score, sk.jaccard_score))
    assert_scores(found, auroc=sk.roc_auc_score(y, z), f1=f1, iou=iou)


@pytest.mark.parametrize("scale", [1, 1e-5])
def test_regression(scale):
    names = (
        "mae,r2,own_metrics:WorstError,torchmetrics:PearsonCorrCoef,torchmetrics:MeanSquaredError"
    )
    for found, z, y in scored(names, 1, lambda x: scale * x[:, 0], "loss=mse"):
        assert found["r2"] == pytest.approx(sk.r2_score(y, z), rel=1e-9)
        assert found["MeanSquaredError"] == pytest.approx(sk.mean_squared_error(y, z), rel=1e-6)
        assert_scores(found, mae=sk.mean_absolute_error(y, z), WorstError=sk.max_error(y, z))
        if scale == 1:
            assert found["PearsonCorrCoef"] == pytest.approx(pearsonr(z[:, 0], y)[0], abs=1e-5)


class Passing(nn.Module):
    """Gives its inputs as its outputs."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + 0 * self.unused


def test_large_logits_keep_their_order_and_a_score_that_is_undefined_is_null(tmp_path):
    scores = torch.tensor([[800.0], [900], [1000], [0.5], [-3]])
    mixed, benign = (TensorDataset(scores, torch.tensor(y)) for y in ([0, 1, 1, 0, 0], [0] * 5))
    words = "rounds=1 loss=binary_cross_entropy evaluation.metrics=[auroc,own_metrics:area]"
    data = {"model": Passing, "train": [mixed] * 2, "test": [mixed, benign]}
    assert run(words, out=tmp_path, **data).clients()["test_area"].isna().tolist() == [False, True]
    assert '"test_auroc": [1.0, null]' in (tmp_path / "clients.jsonl").read_text()


def test_segmentation_skips_void_pixels():
    x, y = torch.randn(6, 3, 4, 4), torch.randint(3, (6, 4, 4))
    y[:, 0] = 255
    data, loss = TensorDataset(x, y), nn.CrossEntropyLoss(ignore_index=255)
    result = run(
        "rounds=1 evaluation.metrics=[iou]", model=Passing, train=[data], test=data, loss=loss
    )
    expected = sk.jaccard_score(y[y < 3], x.argmax(1)[y < 3], average="macro")
    assert result.history[0]["test_iou"] == pytest.approx(expected)


class Causal(nn.Module):
    """A language model that shifts its own labels."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 7)

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        return {"logits": logits} | ({} if labels is None else {"loss": shifted(logits, labels)})


def shifted(output, labels):
    logits = output["logits"] if isinstance(output, dict) else output
    return cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(vocab_size=7, bos_token_id=0, eos_token_id=0, **sizes))


@pytest.mark.parametrize("kind", ["built in", "own model", "own loss", "gpt2"])
def test_perplexity_is_per_token_and_shifted_as_the_loss_is(kind):
    texts = [torch.randint(7, (length,)) for length in (3, 12, 2, 5, 9, 4)]
    shift = kind != "built in"
    data = [{"input_ids": t if shift else t[:-1], "labels": t if shift else t[1:]} for t in texts]
    words = "rounds=1 local.batch_size=4 evaluation.metrics=[perplexity,token_accuracy]"
    words += " loss=model" if kind in ("own model", "gpt2") else ""
    model, loss = gpt2 if kind == "gpt2" else Causal, shifted if kind == "own loss" else None
    result = run(words, model=model, train=[data], test=data, loss=loss)
    logits = torch.cat([result.model(input_ids=t[None, :-1])["logits"][0] for t in texts])
    following, last = torch.cat([t[1:] for t in texts]), result.history[0]
    assert last["test_perplexity"] == pytest.approx(cross_entropy(logits, following).exp().item())
    assert last["test_token_accuracy"] == pytest.approx(
        sk.accuracy_score(following, logits.argmax(1))
    )


def test_natural_clients_are_scored_at_the_end_or_in_every_round():
    data = {"train": clients([30, 40]), "model": seeded(lambda: nn.Linear(5, 3))}
    words = "data.test_fraction=0.4 evaluation.metrics=[f1]"
    last, every = run(words, **data), run(words, "evaluation.by_client=true", **data)
    assert last.clients().equals(every.clients()) and "personal_f1" not in last.history[-1]
    assert every.clients(1).equals(run(words, "rounds=1", **data).clients())
    with pytest.raises(InputError, match=r"evaluation\.by_client"):
        last.clients(1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evaluation.metrics=[aurok]", "auroc"),
        ("evaluation.metrics=[mae]", "mae doesn't fit"),
        ("evaluation.metrics=[auroc] loss=mse", "targets of 0 and 1"),
        ("evaluation.metrics=[perplexity] loss=mse", "0 calls"),
        ("evaluation.metrics=[accuracy] loss=mse", "accuracy needs"),
        ("evaluation.metrics=[f1,f1]", "taken"),
        ("evaluation.metrics=[own_metrics:recalls]", "one number"),
        ("evaluation.metrics=[f1] target.kind=client", "can't weigh"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused_before_the_run(words, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(words, out=tmp_path / "a", train=clients([9, 9]), test=clients([20])[0])
    assert not (tmp_path / "a").exists()


class Then(nn.Sequential):
    """A linear layer, and a function of its output."""

    def __init__(self, outputs, function):
        super().__init__(seeded(lambda: nn.Linear(5, outputs)))
        self.function = function

    def forward(self, x):
        return self.function(self[0](x))


def test_outputs_that_the_loss_takes_as_probabilities_are_scored_as_such():
    x = clients([300])[0].tensors[0]
    words = "rounds=1 evaluation.metrics=[f1,auroc]"
    data = TensorDataset(x, (x[:, 0] > x[:, 0].median()).double())
    model = Then(1, lambda z: z.sigmoid().flatten())
    result = run(words, model=model, train=[data], test=data, loss=functional.binary_cross_entropy)
    expected = sk.f1_score(data.tensors[1], result.model(x) > 0.5)
    assert result.history[0]["test_f1"] == pytest.approx(expected, abs=1e-9)
    data, model = TensorDataset(x, x[:, :3].argmax(1)), Then(3, lambda z: z.softmax(1))
    loss = lambda chances, labels: functional.nll_loss(chances.log(), labels)  # noqa: E731
    result = run(words, model=model, train=[data], test=data, loss=loss)
    expected = sk.roc_auc_score(data.tensors[1], result.model(x).detach(), multi_class="ovr")
    assert result.history[0]["test_auroc"] == pytest.approx(expected, abs=1e-9)


def test_perplexity_leaves_out_a_class_that_weighs_nothing_and_refuses_a_mask_by_hand():
    def perplexity(loss):
        model = seeded(lambda: nn.Embedding(4, 4))
        words = "rounds=1 evaluation.metrics=[perplexity]"
        return run(words, model=model, train=[data], test=data, loss=loss).history[0]

    def masked(scores, labels):
        return cross_entropy(scores.mT, labels, reduction="none")[labels > 0].mean()

    def marked(scores, labels):
        each = cross_entropy(scores.mT, labels, ignore_index=0, reduction="none")
        return each.sum() / (labels > 0).sum()

    data, weight = TensorDataset(*torch.randint(4, (2, 20, 6))), torch.tensor([0.0, 1, 1, 1])
    weighed = perplexity(lambda scores, labels: cross_entropy(scores.mT, labels, weight.double()))
    assert weighed["test_perplexity"] == pytest.approx(perplexity(marked)["test_perplexity"])
    with pytest.raises(InputError, match="a mask of its own"):
        perplexity(masked)


def test_torchmetrics_ratios_are_null_where_they_divide_by_zero():
    names = "BinaryRecall", "BinaryMatthewsCorrCoef", "BinarySpecificity"
    metrics = ",".join(f"torchmetrics.classification:{name}" for name in names)
    *_, (found, _, _) = scored(metrics, 2, lambda x: (x[:, 0] > 0).long() * (len(x) > 9))
    assert [math.isnan(found[name]) for name in names] == [True, True, False]
