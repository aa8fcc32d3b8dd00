"""On-average model stability, measured on twins and set beside its bounds.

The experiment's training data is the population, so its risk is known exactly. Each pair of twins
draws n examples from it, differs in one of them, and shares all its randomness. Batches are drawn
with replacement. The folder gets `stability.csv` and `report.html`, with these measurements at the
slow weights:

- ℓ1 stability is the mean of ‖x − x′‖ between twins, and squared ℓ2 stability is the mean of its
  square.
- The generalisation gap is the population's risk less the training risk, with the weight decay in
  both.
- The excess risk is the population's risk less its minimum, for linear models. It is also given at
  the average of the fast iterates.

Theorem 2 bounds the stability for convex losses, and Theorem 5 for strongly convex ones. They are
computed from the true L and μ, and the training losses at the fast iterates. They need a linear
model under `mse` or `cross_entropy`, one client, `fedavg` with plain SGD and the `lookahead` step,
constant step sizes, and η ≤ 1/L. Theorem 5 also needs weight decay, which is μ, and η ≥ 2·ln
2/(Kμ). Anywhere else, the command measures and names the assumption that fails. It refuses a
`server` target.
"""
