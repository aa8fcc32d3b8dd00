import math

import numpy as np
import pytest
import torch

import reference
from aux_opt.pipeline.compressors import EDEN, QSGD, RandK, Sign, TopK
from auxfed_client.aggregators.compression import Compression

V = torch.randn(700, generator=torch.Generator().manual_seed(0), dtype=torch.float64) ** 3
ALL = [TopK(0.1), RandK(0.1), QSGD(2), QSGD(6), EDEN(1), EDEN(4), Sign()]


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_each_is_its_equation():
    v, uniform = V.numpy(), torch.rand(1024, generator=rng(), dtype=V.dtype).numpy()
    signs = 2 * torch.randint(2, (1024,), generator=rng()).numpy() - 1
    for compressor, expected in [
        (TopK(0.07), reference.topk(v, 49)),
        (RandK(0.1), reference.randk(v, torch.randperm(700, generator=rng())[:70].numpy())),
        (QSGD(3), reference.qsgd(v, 3, uniform)),
        (EDEN(3), reference.eden(v, EDEN(3).levels.numpy(), signs)),
        (Sign(), reference.sign(v)),
    ]:
        np.testing.assert_allclose(compressor.compress(V, rng()), expected, atol=1e-12)


def test_known_values():
    assert TopK(0.5).compress(vector(1, -2, 1, -1), rng()).tolist() == [1, -2, 0, 0]
    assert Sign().compress(vector(0, -3, 3), rng()).tolist() == [2, -2, 2]
    torch.testing.assert_close(EDEN(1).quantise(vector(1, -2, 3)), vector(1, -1, 1) * 7 / 3)
    # Each of these is the mean of the normal values that are nearest to it.
    np.testing.assert_allclose(EDEN(3).levels[4:], [0.2451, 0.7560, 1.344, 2.152], atol=1e-3)
    errors = [EDEN(bits).variance(1) for bits in (1, 2, 4, 8)]
    assert errors == pytest.approx([0.571, 0.133, 0.0096, 4.12e-5], rel=5e-3)


@pytest.mark.parametrize(
    "compressor, bits",
    [
        (TopK(0.07), 49 * (32 + 10)),
        (RandK(0.07), 49 * 32),
        (QSGD(3), 700 * 3 + 2 * 32),
        (EDEN(3), 1024 * 3 + 32),
        (Sign(), 700 + 32),
    ],
)
def test_encoded_sizes(compressor, bits):
    assert Compression(compressor, False).bytes(700, torch.float32) == math.ceil(bits / 8)


@pytest.mark.parametrize("compressor", [RandK(0.1), QSGD(2), QSGD(6), EDEN(1), EDEN(4)])
def test_unbiased_ones_keep_to_their_variance(compressor):
    errors = torch.stack([compressor.compress(V, rng(seed)) - V for seed in range(300)]) / V.norm()
    variance = errors.square().sum(1).mean()
    assert variance <= 1.15 * compressor.variance(len(V))
    assert errors.mean(0).square().sum() < 3 * variance / 300


def test_error_feedback_sends_what_was_left_out():
    compression, residual = Compression(TopK(0.5), True), vector(0, 0)
    sent = [compression(vector(3, 2), residual, 0, round).tolist() for round in (1, 2, 3)]
    assert sent == [[3, 0], [0, 4], [6, 0]]


def test_error_feedback_makes_an_unbiased_one_a_contraction():
    compression, residual = Compression(RandK(0.1), True), torch.zeros_like(V)
    sent = compression(V, residual, 0, 1)
    torch.testing.assert_close(sent[sent != 0], V[sent != 0])
    total = sent + sum(compression(V, residual, 0, round) for round in range(2, 201))
    torch.testing.assert_close(total + residual, 200 * V)
    assert residual.norm() < 40 * V.norm()


@pytest.mark.parametrize("compressor", ALL)
def test_zeros_stay_zeros_and_nothing_raises(compressor):
    for size in (1, 2, 513):
        assert not compressor.compress(torch.zeros(size), rng()).any()
    assert not compressor.compress(vector(1, math.nan, math.inf), rng()).isfinite().all() or (
        isinstance(compressor, RandK)
    )
