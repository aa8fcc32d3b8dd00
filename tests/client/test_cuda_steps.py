"""What a local step costs on the stand-in for a GPU, and that its rules for CUDA are right."""

import json
import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from scipy import stats
from torch import nn

import zoo
from aux_opt import Algorithm
from auxfed.studies.check.jobs import MODELS
from auxfed_client import counted_draws
from auxfed_client.capture import counted_masks, gpu_rules, step
from auxfed_client.engines.flat import FlatEngine
from auxfed_client.engines.weights import Gradient
from auxfed_client.privacy.gradients import clip_factors
from paths import slow
from standin import operations
from support import clients, flat, run, seeded

aten = torch.ops.aten
CUDA = "execution.device=cuda"
PICTURES, ROWS = (1, 28, 28), (4, 5)
BY_EXAMPLE = "privacy.level=example privacy.clip=1 privacy.noise_multiplier=1"
CROPS = {"data.augment": [{"RandomCrop": {"size": 28, "padding": 2}}, "RandomHorizontalFlip"]}


def recurrent(kind, **options):
    def make():
        rnn = kind(5, 4, batch_first=True, **options)
        head = nn.Linear(4 * (1 + rnn.bidirectional), 3)
        return zoo.Lambda(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=head)

    return make


def residual(norm):
    def make():
        body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), norm(4), nn.ReLU())
        stem, head = nn.Sequential(nn.Conv2d(2, 4, 3), norm(4)), nn.Linear(4, 3)

        def forward(m, x):
            x = m.stem(x)
            return m.head(nn.functional.adaptive_avg_pool2d(x + m.body(x), 1).flatten(1))

        return zoo.Lambda(forward, stem=stem, body=body, head=head)

    return make


def tokens(**options):
    def make():
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        table = nn.Embedding(7, 4, **options)
        return nn.Sequential(table, layer, nn.RMSNorm(4), nn.Flatten(), nn.Linear(16, 3))

    return make


def every_dropout():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.Dropout2d(), nn.Flatten(), nn.Dropout(0.2, inplace=True)),
        *(nn.Linear(144, 8), nn.Dropout(), nn.Linear(8, 3)),
    )


def activations_in_place():
    kinds = nn.Hardswish, nn.LeakyReLU, nn.ELU, nn.Hardsigmoid, nn.ReLU6, nn.SiLU, nn.Mish
    layers = (layer for kind in kinds for layer in (nn.Linear(5, 5), kind(inplace=True)))
    return nn.Sequential(*layers, nn.Linear(5, 3))


def group_norm(channels):
    return nn.GroupNorm(2, channels)


def cost_of_a_step(gpu, monkeypatch, count, make, shape, words="", settings=None):
    """Returns the operations, the waits and the transfers of the second step."""

    def marked(steps):
        for each in steps:
            marks.append((counts.operations.copy(), counts.waits.total(), len(counts.to_device)))
            yield each

    marks, train = [], FlatEngine.train
    with gpu() as counts, monkeypatch.context() as patch:
        patch.setattr(FlatEngine, "train", lambda e, t: train(e, replace(t, steps=marked(t.steps))))
        base = "algorithm.name=fedavg rounds=1 local.steps=3 local.batch_size=4 dtype=float32"
        data = zoo.data_for(shape, [4] * count)
        run(
            CUDA, base, words, "execution.engine=batched", settings=settings, model=make, train=data
        )
    assert len(marks) == 3
    return [after - before for before, after in zip(*marks[-2:], strict=True)]


STEPS = [
    (MODELS["mlp"], PICTURES),
    (MODELS["cnn"], PICTURES, "", CROPS),
    (residual(nn.BatchNorm2d), (2, 8, 8), "local.momentum=0.9 local.weight_decay=0.1"),
    (residual(group_norm), (2, 8, 8), "algorithm.name=auxmom"),
    (MODELS["transformer"], PICTURES, "local.optimizer=adamw local.clip=1"),
    (tokens(padding_idx=0), zoo.TOKENS),
    (zoo.lstm, ROWS),
    (recurrent(nn.GRU, num_layers=2, dropout=0.5), ROWS),
    (every_dropout, (2, 8, 8)),
    (zoo.norms, (2, 8, 8)),
    (residual(group_norm), (2, 8, 8), BY_EXAMPLE),
    (zoo.dropout, (5,), f"{BY_EXAMPLE} algorithm.name=mime privacy.probe_clip=1"),
]


@pytest.mark.parametrize("case", STEPS)
def test_a_step_costs_the_same_for_more_clients_and_never_waits(gpu, monkeypatch, case):
    few, many = (cost_of_a_step(gpu, monkeypatch, count, *case) for count in (2, 8))
    assert few == many and few[0].total() and few[1] == 0


def test_an_update_takes_as_many_operations_for_any_model(gpu, monkeypatch):
    def deep(layers):
        return lambda: nn.Sequential(*(nn.Linear(5, 5) for _ in range(layers)))

    def extra(layers):
        costs = (
            cost_of_a_step(gpu, monkeypatch, 2, deep(layers), (5,), words)[0]
            for words in ("", "local.optimizer=adamw local.clip=1 local.weight_decay=0.1")
        )
        plain, adam = costs
        return plain["sub_"], plain["cat"], plain["copy_"], adam - plain

    assert extra(2) == extra(6) and extra(2)[:3] == (1, 1, 2)


def test_planted_faults_are_counted(gpu, monkeypatch):
    def growth(*case):
        few, many = (cost_of_a_step(gpu, monkeypatch, count, *case) for count in (2, 8))
        return many[0].total() - few[0].total(), few[1]

    with monkeypatch.context() as patch:
        patch.setattr(gpu_rules, "mapped", lambda node: None)
        assert growth(residual(group_norm), (2, 8, 8))[0] >= 4 * 6
    with monkeypatch.context() as patch:
        patch.setattr(step, "unfused", lambda device: nullcontext())
        assert growth(residual(nn.BatchNorm2d), (2, 8, 8))[0] >= 4 * 6
        with pytest.raises(ValueError, match="batched can't run this model"):
            growth(zoo.lstm, ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(counted_masks, "sent_to", lambda tensor, device: tensor.to(device))
        assert growth(zoo.dropout, (5,)) == (0, 1)
    formed = Gradient.formed
    monkeypatch.setattr(Gradient, "formed", lambda g: formed(g) * (formed(g).sum().item() != 1))
    assert growth(lambda: nn.Linear(5, 3), (5,)) == (0, 2)


RULES = [
    (zoo.lstm, ROWS),
    (recurrent(nn.GRU), ROWS),
    (tokens(padding_idx=2), zoo.TOKENS),
    (zoo.norms, (2, 8, 8)),
    (activations_in_place, (5,)),
    (recurrent(nn.LSTM, num_layers=2, bidirectional=True, bias=False), ROWS),
    (recurrent(nn.GRU, bidirectional=True, bias=False), ROWS),
    (recurrent(nn.RNN), ROWS),
    (tokens(scale_grad_by_freq=True), zoo.TOKENS),
    (residual(nn.BatchNorm2d), (2, 8, 8)),
    (residual(group_norm), (2, 8, 8)),
    *((make, shape) for make, shape, batched in zoo.ZOO if batched and make is not zoo.dropout),
]


@pytest.mark.parametrize("case", [*RULES[:5], *map(slow, RULES[5:])])
def test_the_rules_give_the_weights_of_a_cpus_loop(any_gpu, case, tmp_path):
    objects = {"model": seeded(case[0]), "train": zoo.data_for(case[1], [8, 8, 7, 5])}
    words = "rounds=1 local.epochs=1 local.batch_size=4 execution.deterministic=false"
    with any_gpu():
        found = run(words, CUDA, "execution.engine=batched", out=tmp_path, **objects)
    expected = run(words, "execution.engine=loop", **objects)
    torch.testing.assert_close(found.weights(), expected.weights(), rtol=0, atol=1e-10)
    assert json.loads((tmp_path / "run.json").read_text())["batched_share"] == 1


def test_a_token_out_of_range_never_reads_another_clients_table():
    indices = torch.tensor([[0, 7], [-1, 6]])
    assert gpu_rules._in_joined_tables(indices, 7).tolist() == [[0, -1], [-1, 13]]


def drawn(*shapes):
    rng = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=rng, dtype=torch.float64) for shape in shapes]


def test_the_stand_ins_cells_have_the_gradients_that_torch_defines_for_cudas():
    *gates, state, of_hidden, of_cell = drawn((3, 8), (3, 8), (3, 2), (3, 2), (3, 2))
    biases = drawn(8, 8)
    _, cell, workspace = operations.lstm_cell(*gates, state, *biases)
    found = operations.lstm_cell_backward(of_hidden, of_cell, state, cell, workspace, True)
    defined = aten._thnn_differentiable_lstm_cell_backward(
        of_hidden, of_cell, *gates, *biases, state, cell
    )
    torch.testing.assert_close(found, (defined[0], defined[2], defined[3]))
    gates, biases = drawn((3, 6), (3, 6)), drawn(6, 6)
    found = operations.gru_cell_backward(
        of_hidden, operations.gru_cell(*gates, state, *biases)[1], True
    )
    defined = aten._thnn_differentiable_gru_cell_backward(of_hidden, *gates, state, *biases)
    torch.testing.assert_close(found, defined)


def test_the_stand_ins_norms_are_torchs_decompositions():
    from torch._decomp import decomposition_table as defined

    x, gradient, weight = drawn((3, 2, 4), (3, 2, 4), 4)
    found = operations.rms_norm(x, [4], weight, 1e-5)
    torch.testing.assert_close(found, defined[aten._fused_rms_norm.default](x, [4], weight, 1e-5))
    arguments = gradient, x, [4], found[1], weight, [True, True]
    expected = defined[aten._fused_rms_norm_backward.default](*arguments)
    torch.testing.assert_close(operations.rms_norm_backward(*arguments), expected)


def test_a_stream_is_splitmix64():
    """The first outputs of Vigna's splitmix64.c, from the seed 1234567."""
    found = counted_draws.words(torch.tensor([[1234567]]), 0, 3)[0].tolist()
    assert [n % 2**64 for n in found] == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]
    assert counted_draws.words(torch.tensor([[5], [1234567]]), 2, 1)[1].item() == found[2]


def test_counted_draws_have_their_laws_and_are_independent():
    keys, count = torch.tensor([[1, 1], [1, 2], [2, 1]]), 100_000
    noise = counted_draws.normal(keys, 0, count)
    assert all(stats.kstest(row, "norm").pvalue > 0.001 for row in noise)
    masks = counted_draws.bernoulli(keys[1:, :1], 0, count + 1, 0.3).double()
    assert (masks.mean(1) - 0.3).abs().max() < 4 * math.sqrt(0.21 / count)
    rows = torch.cat([noise, noise.roll(1, 1), masks[:, 1:], masks[:, :-1]])
    unlike = (rows.corrcoef() - torch.eye(len(rows))).abs()
    assert unlike.max() < 4.5 / math.sqrt(count)
    assert counted_draws.bernoulli(keys, 0, 9, 1).all()
    assert not counted_draws.bernoulli(keys, 0, 9, 0).any()


def test_dropout_keeps_its_share_and_its_mean_with_new_masks_in_each_step(any_gpu):
    """The loss is linear in the weights, so each weight's move counts the masks that kept it."""
    model = zoo.Lambda(lambda m, x: m.drop(m.w.expand(len(x), -1)).sum(1), drop=nn.Dropout(0.25))
    model.w = nn.Parameter(torch.zeros(20_000))
    words = "algorithm.name=fedavg rounds=1 local.steps=2 local.lr=1 local.batch_size=2"
    with any_gpu():
        found = run(CUDA, words, model=model, train=clients([2, 2]), loss=lambda out, _: out)
    kept = (-flat(found.model) * 4 * 0.75).round().long()
    expected = stats.binom.pmf(range(9), 8, 0.75) * len(kept)
    assert (abs(kept.bincount(minlength=9).numpy() - expected) < 4 * expected**0.5 + 2).all()


class ComparesPasses(Algorithm):
    def take_steps(self, message, clients, local):
        def gradient(y, g, batch):
            each = zip(batch.outputs(y), batch.targets, strict=True)
            losses = torch.stack([nn.functional.cross_entropy(*pair) for pair in each])
            torch.testing.assert_close(losses, batch.loss(y))
            return g

        return local.descend(gradient=gradient)


def test_a_hooks_outputs_have_the_steps_masks(any_gpu):
    objects = {"algorithm": ComparesPasses(), "train": clients([4, 4], (2, 8, 8))}
    with any_gpu():
        found = run(CUDA, "rounds=1 execution.engine=batched", model=every_dropout, **objects)
    assert found.status == "finished"


def test_each_clients_noise_is_new_in_each_step_and_has_its_deviation(any_gpu):
    model = zoo.Lambda(lambda m, x: 0 * m.w.sum() + x.sum(1), w=nn.Parameter(torch.zeros(40_000)))
    words = "algorithm.name=fedavg rounds=2 local.steps=3 local.lr=1 local.batch_size=2"
    words += " privacy.level=example privacy.clip=0.5 privacy.noise_multiplier=3"
    with any_gpu():
        found = run(CUDA, words, model=model, train=clients([4] * 4), loss=lambda out, _: out)
    assert flat(found.model).std() == pytest.approx(3 * 0.5 / 2 * math.sqrt(6 / 4), rel=0.02)


@pytest.mark.parametrize("clip", [1e-6, 1.0])
def test_no_example_is_longer_than_the_clip_after_its_factor(clip):
    scales = torch.tensor([0, 1e-30, 1e-7, 1, 1e20, 3e37, torch.inf, torch.nan])
    rows = scales[:, None] * drawn((len(scales), 1000))[0].float()
    factors, within = clip_factors(rows, clip)
    lengths = (factors[:, None] * rows.nan_to_num(0, 0, 0)).double().norm(dim=1)
    assert lengths.max() <= clip * (1 + 1e-6) and lengths[4] == pytest.approx(clip)
    assert within.tolist() == [True, True, clip == 1, *[False] * 5] and (factors[within] == 1).all()
