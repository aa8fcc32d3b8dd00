import math

import pytest
import torch

from aux_opt import bounds

RISKS = torch.tensor([[4.0, 1.0], [9.0, 0.25]], dtype=torch.float64)


def test_theorem_2():
    found = bounds.theorem_2(RISKS, n=10, b=2, alpha=0.5, lr=0.25, L=2)
    assert found.l1 == pytest.approx(0.1 * 0.25 * 2 * (2 + 1 + 3 + 0.5))
    assert found.l2_squared == pytest.approx(8 * (1 / 20 + 4 / 100) * 14.25 / 16)


def test_theorem_5():
    found = bounds.theorem_5(RISKS, n=10, b=2, alpha=0.5, lr=0.5, L=2, mu=2)
    assert found.l1 == pytest.approx(0.2 * 0.5 * (0.75 * (2 / 2 + 1) + (3 / 2 + 0.5)))
    assert found.l2_squared == pytest.approx((2 / 20 + 16 / 200) * (4 / 2 + 1 + 9 / 2 + 0.25))


def test_corollary_4_has_two_regimes():
    assert bounds.corollary_4(n=400, b=5, k=10, L=1, optimal_risk=1) == (0.25, 10, 8)
    assert bounds.corollary_4(n=400, b=5, k=10, L=1, optimal_risk=0) == (0.5, 10, 40)


def test_theorem_6_meets_theorem_5s_condition():
    lr, k, rounds = bounds.theorem_6(n=100, b=1, alpha=0.125, L=2, mu=1)
    assert (lr, k, rounds) == (1 / 16, 32, math.ceil(math.log(100) * 8 / 0.75))
    assert lr >= 2 * math.log(2) / k


@pytest.mark.parametrize(
    "call",
    [
        lambda: bounds.theorem_2(RISKS, n=10, b=2, alpha=0.5, lr=0.6, L=2),
        lambda: bounds.theorem_2(RISKS, n=10, b=2, alpha=1.5, lr=0.1, L=2),
        lambda: bounds.theorem_5(RISKS, n=10, b=2, alpha=0.5, lr=0.3, L=2, mu=2),
        lambda: bounds.corollary_4(n=400, b=11, k=10, L=1, optimal_risk=1),
        lambda: bounds.theorem_6(n=100, b=1, alpha=0.2, L=2, mu=1),
    ],
)
def test_settings_outside_a_theorem_are_refused(call):
    with pytest.raises(ValueError, match="it needs"):
        call()
