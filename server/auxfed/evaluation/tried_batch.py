"""A run's loss on a few held-out examples, as a function of outputs that are made up."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from auxfed_client.data.batches import Batch
from auxfed_client.model import losses
from auxfed_client.model.learner import Learner
from auxfed_client.model.metrics.calls import LossCalls
from auxfed_client.model.purity import untouched
from auxfed_client.trees import map_tensors

_ACTIVATIONS = {
    "sigmoid": "probabilities",
    "expit": "probabilities",
    "softmax": "probabilities",
    "log_sigmoid": "log_probabilities",
    "log_softmax": "log_probabilities",
}


class _Results(TorchFunctionMode):
    """Numbers the results of a pass's operations. Result number `place` becomes `stand_in`."""

    def __init__(self, place: int | None = None, stand_in: Tensor | None = None) -> None:
        super().__init__()
        self._place, self._stand_in = place, stand_in
        self._results: list[weakref.ref[Tensor]] = []
        self.activations: list[tuple[str, Tensor]] = []
        """The last few results of a sigmoid or a softmax, after what they are."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        if self._stand_in is not None and len(self._results) == self._place:
            result = self._stand_in.to(result.dtype, copy=True)
        self._results.append(weakref.ref(result))
        name = getattr(func, "__name__", "").removeprefix("special_").removesuffix("_")
        if name in _ACTIVATIONS:
            self.activations = [*self.activations[-3:], (_ACTIVATIONS[name], result)]
        return result

    def place_of(self, tensor: Any) -> int | None:
        return next((n for n, result in enumerate(self._results) if result() is tensor), None)


class TriedBatch:
    """A batch that has been through the model, whose loss can be had for other outputs."""

    def __init__(self, learner: Learner, batch: Batch) -> None:
        self._learner, self.batch, self.criterion = learner, batch, learner.criterion
        with torch.no_grad(), self._untouched(), LossCalls() as calls, _Results() as results:
            own_loss = self.criterion.built_in == "model"
            self.output = learner.losses(batch)[0] if own_loss else learner.output(batch.inputs)
        self._scores = losses.unwrapped(self.output)
        self._place = results.place_of(self._scores)
        self._activations: list[tuple[str, Tensor]] = results.activations
        self.calls = calls.of_classes
        """Those that the model made itself."""

    @property
    def scores(self) -> Tensor | None:
        """The output or its `logits`, if that is one tensor of floats."""
        fits = isinstance(self._scores, Tensor) and self._scores.is_floating_point()
        return losses.logits(self._scores) if fits and self._scores.ndim else None

    def ending(self, scores: Tensor) -> str | None:
        """Returns what these scores are, if they are the result of a sigmoid or a softmax."""
        for kind, result in reversed(self._activations):
            sized = result.numel() in (scores.numel(), 2 * scores.numel())
            if sized and scores.any() and torch.isin(scores.double(), result.double()).all():
                return kind
        return None

    def softmaxes(self, scores: Tensor, axis: int) -> bool:
        """Returns whether the loss takes the softmax of these scores along this axis."""
        with _Results() as results:
            self.value(scores)
        found = (each for _, each in results.activations if each.shape == scores.shape)
        return any(
            each.to(scores).allclose(scores.softmax(axis), atol=1e-2 / scores.shape[axis])
            for each in found
        )

    def loss(self, scores: Tensor) -> Tensor:
        """Returns the loss with these scores as the output, or NaN if the loss refuses them."""
        learner, batch = self._learner, self.batch
        try:
            with self._untouched():
                if self.criterion.built_in == "model":
                    with LossCalls(), _Results(self._place, scores):
                        return learner.losses(batch)[1].mean()
                output = map_tensors(
                    lambda part: (scores if part is self._scores else part).to(part, copy=True),
                    self.output,
                )
                targets = map_tensors(Tensor.clone, batch.targets)
                with learner.autocast():
                    return self.criterion.of(output, targets, len(batch)).mean()
        except Exception:
            return torch.tensor(math.nan)

    @torch.no_grad()
    def value(self, scores: Tensor) -> float:
        return self.loss(scores).item()

    @torch.enable_grad()
    def slopes(self, scores: Tensor) -> Tensor:
        """Returns the loss's gradient for these scores, with 0 wherever it has none."""
        scores = scores.clone().requires_grad_()
        if not (loss := self.loss(scores)).requires_grad:
            return torch.zeros_like(scores)
        return torch.autograd.grad(loss, scores, materialize_grads=True)[0].nan_to_num(0)

    def _untouched(self) -> Any:
        return untouched(self._learner.network.module, self.criterion.function)
