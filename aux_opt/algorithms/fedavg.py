"""FedAvg (McMahan et al., 2017). Under an outer step with α < 1 it is federated Lookahead."""

from aux_opt import Algorithm


class FedAvg(Algorithm):
    """Averages the clients' moves, which is what every hook does by default.

        G = ∇h_i(y)
        Δ = Σ p_i·(y_i − x)

    FedAvgM, FedAdam and DiLoCo are this algorithm with other settings of `local` and `outer`.
    """
