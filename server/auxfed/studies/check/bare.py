"""FedAvg as one would write it in plain PyTorch, a client at a time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from auxfed.studies.check.jobs import Job, make_optimizer

Batches = Iterable[tuple[Tensor, Tensor]]


def bare_round(model: nn.Module, job: Job, cohort: Sequence[Batches]) -> None:
    """Trains the model on each client's batches from the same start, and leaves it their mean."""
    start = {name: value.clone() for name, value in model.state_dict().items()}
    floats = [name for name, value in start.items() if value.is_floating_point()]
    total = {name: torch.zeros_like(start[name]) for name in floats}
    for batches in cohort:
        model.load_state_dict(start)
        optimizer = make_optimizer(job, model.parameters())
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            if "clip" in job.local:
                _clip(model, job.local["clip"])
            optimizer.step()
        trained = model.state_dict()
        for name in floats:
            total[name].add_(trained[name], alpha=1 / len(cohort))
    model.load_state_dict(total, strict=False)


def _clip(model: nn.Module, bound: float) -> None:
    """Does what `clip_grad_norm_` does, without the 1e-6 that it adds to the norm."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = torch.stack([torch.linalg.vector_norm(g) for g in gradients]).norm()
    torch._foreach_mul_(gradients, bound / norm.clamp(min=bound))
