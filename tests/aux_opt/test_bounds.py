"""The bounds, held to their proofs' steps, to changes of units, and to problems solved exactly."""

import itertools
import math

import pytest
import torch
from pytest import approx

from aux_opt import bounds

RISKS = torch.tensor([[4, 1, 2, 7], [9, 0.25, 5, 3], [6, 8, 0.5, 1.5]], dtype=torch.float64)
CONVEX = {"n": 11, "b": 3, "alpha": 0.7, "lr": 0.3, "L": 2.9}
STRONG = CONVEX | {"mu": 1.3}
THEOREMS = [(bounds.theorem_2, CONVEX), (bounds.theorem_5, STRONG)]


def unrolled(kicks, alpha, contraction, kept):
    """Return the twins' final distance, if step j of round t parts them by at most kicks[t, j].

    A step shrinks what its round has added by `contraction`, and the k steps together leave
    `kept` of the distance that the round began with.
    """
    slow = 0.0
    for round in kicks.tolist():
        added = 0.0
        for kick in round:
            added = contraction * added + kick
        slow = (1 - alpha) * slow + alpha * (kept * slow + added)
    return slow


def influences(alpha, contraction):
    """Return how much of a unit kick at each step reaches the end, if no round forgets any."""
    units = torch.eye(RISKS.numel()).view(-1, *RISKS.shape)
    found = [unrolled(unit, alpha, contraction, kept=1) for unit in units]
    return torch.tensor(found, dtype=torch.float64).view_as(RISKS)


def kick_moments(n, b, lr, L, **_):
    """Return bounds on a kick's mean, its variance, and the mean square of its expected part.

    A kick is η·(A/b)·C. The batch draws the replaced example A ~ Binomial(b, 1/n) times, and C is
    the distance between two gradients, each with ‖∇f‖² ≤ 2L·f.
    """
    draws = sum(a * math.comb(b, a) * n**-a * (1 - 1 / n) ** (b - a) for a in range(b + 1))
    gradient = (2 * L * RISKS).sqrt()
    kick_per_draw = lr / b * (gradient + gradient)
    mean = draws * kick_per_draw
    return mean, draws * kick_per_draw**2, mean**2  # Var A ≤ E A


def test_theorem_2_is_its_recursion_unrolled():
    found, alpha = bounds.theorem_2(RISKS, **CONVEX), CONVEX["alpha"]
    mean, variance, mean_square = kick_moments(**CONVEX)
    assert found.l1 == approx(unrolled(mean, alpha, contraction=1, kept=1))
    weight = influences(alpha, contraction=1)
    noise = (weight**2 * variance).sum()  # the batches are independent
    drift = weight.sum() * (weight * mean_square).sum()  # Cauchy-Schwarz
    assert found.l2_squared == approx(2 * (noise + drift).item())  # (p + q)² ≤ 2p² + 2q²


def test_theorem_5_is_its_recursion_unrolled():
    found, alpha = bounds.theorem_5(RISKS, **STRONG), STRONG["alpha"]
    mean, variance, mean_square = kick_moments(**STRONG)
    contraction = 1 - STRONG["lr"] * STRONG["mu"] / 2  # Lemma 8
    assert contraction ** RISKS.shape[1] <= 1 / 2  # (A.24)
    assert found.l1 == approx(unrolled(mean, alpha, contraction, kept=1 / 2))
    weight = influences(alpha, contraction)
    noise = (weight.max() * weight * variance).sum()
    endless_rounds = unrolled(torch.ones(len(RISKS), 500), alpha, contraction, kept=1)  # (A.28)
    drift = endless_rounds * (weight * mean_square).sum()
    assert found.l2_squared == approx(2 * (noise + drift).item())


def in_other_units(settings, loss, length):
    """Return the settings after every loss is multiplied by `loss`, and every weight `length`."""
    curvature = loss / length**2
    factors = {"L": curvature, "mu": curvature, "lr": 1 / curvature}
    return {name: value * factors.get(name, 1) for name, value in settings.items()}


@pytest.mark.parametrize(("theorem", "settings"), THEOREMS)
@pytest.mark.parametrize(("loss", "length"), [(7, 1), (1, 5)])
def test_a_bound_is_a_length_whatever_the_units(theorem, settings, loss, length):
    l1, l2_squared = theorem(RISKS, **settings)
    found = theorem(loss * RISKS, **in_other_units(settings, loss, length))
    assert found == approx((length * l1, length**2 * l2_squared))


def exact_stability(rounds, k, *, n, b, alpha, lr, L):
    """Return the risks and the true stability for f(w; z) = L/2·(w − z)², z = ±1, from w = 0.

    It runs every training set, replacement and sequence of batches. The examples are
    exchangeable, so only the first needs replacing.
    """
    z = torch.tensor([*itertools.product([-1, 1], repeat=n + 1)], dtype=torch.float64)
    twins = torch.stack([z[:, :n], z[:, [n, *range(1, n)]]])
    draws = torch.cartesian_prod(*[torch.arange(n)] * (rounds * k * b)).view(-1, rounds, k, b)
    slow, risks = z.new_zeros(2, len(z), len(draws)), z.new_zeros(rounds, k)
    for t in range(rounds):
        fast = slow
        for j in range(k):
            risks[t, j] = L / 2 * (fast[0, :, :, None] - twins[0, :, None]).square().mean()
            fast = fast - lr * L * (fast - twins[:, :, draws[:, t, j]].mean(-1))
        slow = slow + alpha * (fast - slow)
    distance = (slow[0] - slow[1]).abs()
    return risks, (distance.mean().item(), distance.square().mean().item())


@pytest.mark.parametrize(("rounds", "k", "n", "b"), [(2, 2, 4, 1), (1, 3, 3, 2), (3, 2, 3, 1)])
@pytest.mark.parametrize("alpha", [0.3, 1])
def test_theorem_2_is_within_a_small_factor_of_the_truth(rounds, k, n, b, alpha):
    """Under small steps, the slack is that half the replacements change nothing: C is 0 or 2L."""
    settings = {"n": n, "b": b, "alpha": alpha, "lr": 1e-4, "L": 3}
    risks, (l1, l2_squared) = exact_stability(rounds, k, **settings)
    found = bounds.theorem_2(risks, **settings)
    assert found.l1 / l1 == approx(2, rel=0.01)
    assert 4 <= found.l2_squared / l2_squared <= 5


@pytest.mark.parametrize(("rounds", "k", "n", "b"), [(2, 3, 3, 1), (1, 3, 3, 2), (1, 4, 4, 1)])
@pytest.mark.parametrize("alpha", [0.3, 1])
def test_both_theorems_hold_under_large_steps_and_theorem_5_is_near(rounds, k, n, b, alpha):
    settings = {"n": n, "b": b, "alpha": alpha, "lr": 1 / 6, "L": 3}
    risks, (l1, l2_squared) = exact_stability(rounds, k, **settings)
    strong, convex = bounds.theorem_5(risks, mu=3, **settings), bounds.theorem_2(risks, **settings)
    assert l1 <= strong.l1 <= min(4 * l1, convex.l1)
    assert l2_squared <= strong.l2_squared <= 40 * l2_squared
    assert l2_squared <= convex.l2_squared


def test_corollary_4_balances_noise_against_progress():
    """Theorem 3 has the terms η·F*/b and 1/(η·steps), and both must be of order √(F*/n)."""
    n, risk = 3600, 0.3
    for b in (1, 2, 5):
        lr, k, rounds = bounds.corollary_4(n=n, b=b, k=6, L=1.7, optimal_risk=risk)
        assert k == 6
        assert lr * risk / b == approx(math.sqrt(risk / n))
        assert 1 / (lr * k * rounds) == approx(math.sqrt(risk / n))


@pytest.mark.parametrize(("risk", "examples_per_step"), [(0.99e-2, 1), (1e-2, 3), (0, 1)])
def test_corollary_4_saves_steps_by_batching_only_from_a_risk_of_1_over_n(risk, examples_per_step):
    _, k, rounds = bounds.corollary_4(n=100, b=3, k=7, L=0.1, optimal_risk=risk)
    assert rounds - 1 < 100 / (examples_per_step * k) <= rounds


def test_corollary_4s_largest_batch_reaches_the_step_size_of_low_noise():
    sizes = {"n": 400, "k": 10, "L": 2.5}
    largest = bounds.corollary_4(b=8, optimal_risk=4, **sizes)
    assert largest.lr == bounds.corollary_4(b=8, optimal_risk=0, **sizes).lr == 0.2
    with pytest.raises(ValueError, match=r"it needs b ≤ .* = 8$"):
        bounds.corollary_4(b=9, optimal_risk=4, **sizes)


@pytest.mark.parametrize(
    ("n", "b", "alpha", "L", "mu"), [(5000, 3, 0.07, 2.9, 1.3), (10**12, 1, 0.013, 0.7, 0.45)]
)
def test_theorem_6_takes_the_fewest_rounds_that_its_proof_allows(n, b, alpha, L, mu):
    lr, k, rounds = bounds.theorem_6(n=n, b=b, alpha=alpha, L=L, mu=mu)
    step = 1 - 2 * mu * lr + (lr * L) ** 2 * (1 + 1 / b)  # (A.31): a step's factor on ‖y − x*‖²
    assert step == approx(1 - 1.5 * mu * lr, rel=1e-12)
    assert k - 1 < 2 * (L / mu) / alpha <= k
    assert (1 - alpha + alpha * step**k) ** rounds <= 1 / (mu * n)
    decay = k * (1 - step)
    round = math.exp(-alpha * decay / (1 + decay))  # by 1 + x ≤ eˣ, twice
    assert round**rounds <= 1 / (mu * n) < round ** (rounds - 1)


def test_theorem_6_takes_a_round_even_if_none_is_needed():
    assert bounds.theorem_6(n=2, b=1, alpha=0.01, L=1, mu=0.1).rounds == 1


def test_theorem_6_allows_the_alphas_whose_schedule_theorem_5_covers():
    sizes = {"n": 50, "b": 3, "L": 2.9, "mu": 0.13}

    def accepts(call, *args, **kwargs):
        try:
            return bool(call(*args, **sizes, **kwargs))
        except ValueError:
            return False

    lr, k, _ = bounds.theorem_6(alpha=0.001, **sizes)  # η doesn't depend on α, and k is as 1/α
    alphas = [0.001 * 1.01**power for power in range(300, 340)]
    allowed = [accepts(bounds.theorem_6, alpha=alpha) for alpha in alphas]
    risks = [torch.ones(1, round(k * 0.001 / alpha)) for alpha in alphas]
    covered = [accepts(bounds.theorem_5, ones, alpha=0.5, lr=lr) for ones in risks]
    assert allowed == covered and allowed[0] and not allowed[-1]


def test_theorem_5_needs_steps_that_halve_the_distance_in_a_round():
    least = -2 * math.log(1 / 2) / (4 * 1.3)  # where exp(−kμη/2) = 1/2
    bounds.theorem_5(RISKS, **STRONG | {"lr": least})
    with pytest.raises(ValueError, match="it needs η ≥"):
        bounds.theorem_5(RISKS, **STRONG | {"lr": 0.999 * least})


@pytest.mark.parametrize(("theorem", "settings"), THEOREMS)
def test_settings_just_outside_a_theorem_are_refused(theorem, settings):
    theorem(RISKS, **settings | {"alpha": 1, "lr": 1 / 2.9})
    for change in ({"alpha": 1.001}, {"alpha": 0}, {"lr": 1.001 / 2.9}, {"L": 0}):
        with pytest.raises(ValueError, match="it needs"):
            theorem(RISKS, **settings | change)


def test_a_zero_is_refused_rather_than_divided_by():
    with pytest.raises(ValueError, match="it needs μ > 0"):
        bounds.theorem_5(RISKS, **STRONG | {"mu": 0})
    with pytest.raises(ValueError, match="it needs μ > 0"):
        bounds.theorem_6(n=100, b=1, alpha=0.1, L=2, mu=0)
    with pytest.raises(ValueError, match="it needs α"):
        bounds.theorem_6(n=100, b=1, alpha=0, L=2, mu=1)
