"""pFedMe (Dinh, Tran and Nguyen, 2020, "Personalized Federated Learning with Moreau Envelopes")."""

from torch import Tensor

from aux_opt import Algorithm, Clients, Costs, Local, Oracle, Steps, Vectors


class PFedMe(Algorithm):
    """Moves y towards a personal model θ, which nearly minimises h_i(θ; ξ) + λ/2·‖θ − y‖².

        θ ← θ − inner_lr·(∇h_i(θ; ξ) + λ·(θ − y)), inner_steps times on each batch
        G = λ·(y − θ)

    θ starts each round at x and goes on from batch to batch. A client is scored on its last θ. The
    paper's β is `outer.alpha`. Each step also takes a gradient at y, which gives the recorded loss
    and the buffers, so a round takes (1 + `inner_steps`)·K gradients. PFLlib adds a weight decay of
    0.001 to θ, and this doesn't.

    Args:
        lam: λ, which holds θ near y.
        inner_steps: The steps on θ for each batch.
        inner_lr: Their size.
    """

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
