"""FedDF (Lin et al., 2020, "Ensemble Distillation for Robust Model Fusion")."""

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from aux_opt import Algorithm, Network, State


class FedDF(Algorithm):
    """From FedAvg's mean, distils the clients' mean logits on the coordinator's public examples."""

    collected = ("delta", "buffers")

    def __init__(
        self,
        public_fraction: float = 0.1,
        distil_steps: int = 100,
        distil_lr: float = 1e-3,
        distil_batch_size: int = 128,
        patience: int = 10,
    ) -> None:
        if min(distil_lr, distil_batch_size, patience, public_fraction) <= 0 or distil_steps < 0:
            raise ValueError("its settings must be positive")
        self.public_fraction, self.distil_steps = public_fraction, distil_steps
        self.lr, self.batch_size, self.patience = distil_lr, distil_batch_size, patience

    def start(self, x: Tensor) -> dict[str, Tensor]:
        if self.context.layout.names("personal"):
            raise ValueError("it needs the clients' whole models, so no weight may be personal")
        return {}

    def round(self, state: State, net: Network) -> State:
        replies = net.exchange(self.train, net.sample(), x=state.x)
        models, public = state.x + replies.rows("delta"), self.context.public
        each = zip(models, replies.buffers(), strict=True)
        logits = sum(public.outputs(y, buffers=buffers) for y, buffers in each)
        teacher = torch.softmax(logits / len(models), dim=1)  # type: ignore[arg-type]
        return state.step(self._distilled(replies.weights() @ models, teacher) - state.x)

    def _distilled(self, mean: Tensor, teacher: Tensor) -> Tensor:
        """Returns the student. With validation examples, it is the one of least loss on them."""
        public, validation = self.context.public, self.context.validation
        student = mean.clone().requires_grad_()
        adam = torch.optim.Adam([student], self.lr)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, self.distil_steps)
        best, least, found = mean, validation.loss(mean) if validation else 0, 0
        for step in range(1, self.distil_steps + 1):
            rows = torch.randperm(len(public), generator=self.context.generator)[: self.batch_size]
            log_p = public[rows].outputs(student).log_softmax(1)
            adam.zero_grad()
            kl_div(log_p, teacher[rows], reduction="batchmean").backward()
            adam.step()
            cosine.step()
            if not validation or (loss := validation.loss(student)) < least:
                best, least, found = student.detach().clone(), loss if validation else 0, step
            elif step - found >= self.patience:
                break
        self.context.record("distilled_steps", found)
        return best
