"""FedNova (Wang et al., 2020, "Tackling the Objective Inconsistency Problem")."""

from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Rows, Steps, Vectors


class FedNova(Algorithm):
    """Normalises each move by the client's amount of work, so that more steps give no more say.

        τ_i = [K_i − ρ·(1 − ρ^K_i)/(1 − ρ)]/(1 − ρ)
        Δ = (Σ p_i·τ_i)·Σ p_i·(y_i − x)/τ_i

    ρ is `local.momentum`, and the local optimizer must be SGD. τ_i is how far the steps would go on
    a constant gradient, so under `local.nesterov` it is K_i + ρ times the above. A client sends it
    as one more number.
    """

    channels = {"delta": Channel(), "tau": Channel("number")}

    def __init__(
        self, local_optimizer: str, local_momentum: float, local_nesterov: bool = False
    ) -> None:
        if local_optimizer != "sgd":
            raise ValueError("it is defined only for local.optimizer: sgd")
        self.local_optimizer, self.local_momentum = local_optimizer, local_momentum
        self.local_nesterov = local_nesterov

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> dict[str, Rows | Tensor]:
        k, rho = steps.count, self.local_momentum
        tau = (k - rho * (1 - rho**k) / (1 - rho)) / (1 - rho)
        tau = k + rho * tau if self.local_nesterov else tau
        return {"delta": steps.moves.scaled(1 / tau), "tau": tau}

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        return state, received["tau"] * received["delta"]
