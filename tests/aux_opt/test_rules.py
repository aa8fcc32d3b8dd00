import math

import numpy as np
import pytest
import torch

from aux_opt import pipeline
from aux_opt.pipeline import rules
from aux_opt.pipeline.attacks import ALIE
from aux_opt.pipeline.privacy import AdaptiveClip
from aux_opt.rows import DenseRows

ROBUST = [name for name in pipeline.RULES if name != "mean"]


def combine(name, rows, f=1, before=None):
    rows = torch.as_tensor(rows, dtype=None if torch.is_tensor(rows) else torch.float64)
    rows = rows.reshape(len(rows), -1)
    defence = rules.Defence(getattr(rules, pipeline.RULES[name])(), f, before)
    return defence.combine(rows, torch.zeros_like(rows[0]), torch.Generator().manual_seed(0))


def test_known_values():
    rows = [0, 1, 3, 7, 20]
    assert combine("krum", rows) == 1 and combine("multi_krum", rows) == 2.75
    assert combine("trimmed_mean", rows).item() == pytest.approx(11 / 3)
    assert combine("mean", rows, before="nnm").item() == pytest.approx((4 * 2.75 + 7.75) / 5)
    assert combine("trimmed_mean", [0.5, 1, 2, 100]) == 1.5  # from Flower's tests
    assert combine("median", [0, 1, 3, 7]) == 2
    assert combine("centered_clip", rows).item() == pytest.approx(4 / 5)


def test_the_geometric_median_converges_even_to_a_row():
    fermat = combine("geometric_median", [[-1, 0], [1, 0], [0, 5]])
    np.testing.assert_allclose(fermat, [0, 3**-0.5], atol=1e-12)
    obtuse = combine("geometric_median", [[-3, 1], [3, 1], [0.5, 0.5]])
    np.testing.assert_allclose(obtuse, [0.5, 0.5], atol=1e-12)
    assert combine("geometric_median", [[2, 1]] * 3 + [[9, 9], [0, 7]]).tolist() == [2, 1]


@pytest.mark.parametrize("before", [None, "nnm", "bucketing"])
@pytest.mark.parametrize("name", ROBUST)
def test_no_row_breaks_a_rule(name, before):
    for dtype in (torch.float32, torch.float64):
        largest = torch.finfo(dtype).max
        for bad in (0, math.nan, math.inf, -math.inf, largest, -largest, largest**0.5):
            rows = 0.2 + 0.01 * torch.randn(14, 6, generator=torch.Generator().manual_seed(1))
            rows = rows.to(dtype)
            rows[0], rows[5, 2] = bad, bad
            assert (combine(name, rows, 2, before) - 0.2).abs().max() < 0.3


def test_too_few_finite_rows_give_nothing():
    assert combine("median", [math.nan] * 3) is None
    assert combine("krum", [1, 2, math.nan, math.nan, math.inf]) is None


def test_no_row_breaks_clipping():
    rows = torch.tensor([[0, 0], [0.3, 0.4], [6, 8], [math.nan, 1], [-math.inf, 1], [3e37, -4e37]])
    clipped, within = DenseRows(rows).clipped(1)
    expected = [[0, 0], [0.3, 0.4], [0.6, 0.8], [0, 0], [0, 0], [0.6, -0.8]]
    np.testing.assert_allclose(clipped.dense(), expected, rtol=1e-6)
    assert within.tolist() == [True, True, False, False, False, False]


def test_the_adaptive_clip_follows_tensorflow_privacys_case():
    adaptive, clips = AdaptiveClip(quantile=0, rate=math.log(2), deviation=0), [16]
    for _ in range(5):
        clips.append(adaptive.next_clip(clips[-1], np.mean(np.abs([5, -2.5]) <= clips[-1])))
    assert clips[1:] == pytest.approx([8, 4, 2 * 2**0.5, 2, 2])


def test_alies_default_scale():
    assert ALIE.unnoticed(50, 24) == pytest.approx(1.43, abs=0.005)  # Φ⁻¹(24/26)
    assert all(math.isfinite(ALIE.unnoticed(n, f)) for n in range(2, 9) for f in range(1, n))
