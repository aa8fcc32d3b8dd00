"""FedAvg (McMahan et al., 2017). Under an outer step with α < 1 it is federated Lookahead."""

from aux_opt import Algorithm


class FedAvg(Algorithm):
    """G = ∇h_i(y) and Δ = Σ p_i (y_i − x), which is what every hook does by default."""
