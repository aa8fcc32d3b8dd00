"""FedDF (Lin et al., 2020, "Ensemble Distillation for Robust Model Fusion")."""

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from aux_opt import Algorithm, Network, State


class FedDF(Algorithm):
    """Distils the ensemble of the clients' models into their mean, on the coordinator's examples.

    The coordinator holds some training examples, or uses those of `target.kind: server`, and never
    reads their labels. The teacher is the softmax of the unweighted mean of the clients' logits,
    each from its own weights and buffers. The student starts at Σ p_i·y_i with the mean buffers,
    and takes steps of Adam on the KL divergence from the teacher. All these passes are in
    evaluation mode. Δ is the student less x.

    If the run has validation examples, the student with the least loss on them is kept, even if it
    is the first. The record `distilled_steps` has its step. Personal weights are refused.

    Args:
        public_fraction: The share of the training examples to set aside for the coordinator.
        distil_steps: The most steps of Adam in a round.
        distil_lr: Adam's first step size, which falls to 0 along a cosine.
        distil_batch_size: The size of the random batch in each of those steps.
        patience: The steps without a gain on the validation examples after which distilling stops.
    """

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
