"""pFedMe (Dinh, Tran and Nguyen, 2020, "Personalized Federated Learning with Moreau Envelopes")."""

from torch import Tensor

from aux_opt import Algorithm, Clients, Costs, Local, Oracle, Steps, Vectors


class PFedMe(Algorithm):
    """G = λ·(y − θ), where θ nearly minimises h_i(θ; ξ) + λ/2·‖θ − y‖². A client uses its θ."""

    keeps_own_model = True

    def __init__(self, lam: float = 15.0, inner_steps: int = 5, inner_lr: float = 0.01) -> None:
        if min(lam, inner_steps, inner_lr) <= 0:
            raise ValueError("algorithm.lam, inner_steps and inner_lr must be positive")
        self.lam, self.inner_steps, self.inner_lr = lam, inner_steps, inner_lr
        self.costs = Costs(gradients_per_step=1 + inner_steps)

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        thetas: list[Tensor] = []

        def towards_theta(y: Tensor, g: Tensor, batch: Oracle) -> Tensor:
            if batch.number == 0:
                thetas.append(y.clone())
            theta = thetas[0][: len(y)]  # it goes on from where the last batch left it
            for _ in range(self.inner_steps):
                theta -= self.inner_lr * (batch.gradient(theta) + self.lam * (theta - y))
            return self.lam * (y - theta)

        steps = local.descend(gradient=towards_theta)
        local.keep(thetas[0])
        return steps
