"""The run's loss, however it was given, as one function of a model and a batch.

The key `loss` names one of these:

- `cross_entropy` takes class numbers, one-hot targets, probabilities, or a mask of class numbers
  with a channel axis. Over a sequence or an image it is the mean over each example's positions,
  without those whose target is −100.
- `binary_cross_entropy` takes one logit, or several for multi-label targets.
- `mse` is the mean over an example's outputs, with no factor of ½.
- Under `model`, the model takes the targets and returns its loss: as a scalar, as something with a
  `loss`, or as a dictionary of scalars to add. Hugging Face's models and torchvision's detectors do
  so.
- `module:name`, or `loss=` in Python, is a function of (output, target) or a loss object. It gives
  one value for each example, or one for the batch.

A label for which the model has no score is named before the run. Torch's elementwise losses get the
target in the output's shape, so that [B, 1] against [B] doesn't broadcast. Under a function of your
own, a built-in model has an output for each class.

**Evaluation.** A loss of your own may compare examples, as Cox's does, so it is evaluated once on
all of a split's outputs, on one worker. `train_loss` therefore pools the clients. Outputs beyond 1
GiB are taken in parts if that gives the same loss, and otherwise must fit in a quarter of the
memory. Batches whose shapes can't be joined are evaluated in runs of one shape, and `loss: model`
in batches of `local.batch_size`. In a mean over batches or clients, each one's loss weighs as much
as the targets that it counts.

A batch with no target to count has a loss of NaN and finite gradients, and counts as 0 in
`local_loss`. `auxfed diagnose`, `auxfed stability`, k-means core sets, and a target client without
test examples of its own all need a value for each example.
"""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from auxfed_client.data.examples import IGNORED, Form
from auxfed_client.model import losses
from auxfed_client.model.info import ModelInfo
from auxfed_client.model.unchecked import unchecked
from auxfed_client.trees import Tree, leaves
from auxfed_common.errors import InputError, user_errors
from auxfed_common.settings.base import is_reference
from auxfed_common.usercode import Reference

CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
BINARY_LOSSES = (nn.BCEWithLogitsLoss, nn.BCELoss)
_PAIRWISE = {*BINARY_LOSSES, nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss}
_PAIRWISE |= {nn.PoissonNLLLoss, nn.SoftMarginLoss}
_TARGET_NAMES = ("labels", "label", "targets", "target")


@dataclass(frozen=True)
class LossRecipe:
    """What it takes to make the same loss on every machine."""

    name: str
    """The setting `loss`."""
    given: Callable[..., Any] | None = None
    """An object, which takes the setting's place."""
    outputs: str | None = None
    """The setting `evaluation.outputs`."""

    @property
    def built_in(self) -> str | None:
        """The name, unless the loss is the user's own function or object."""
        return None if self.given is not None or is_reference(self.name) else self.name

    def load(self) -> Callable[..., Any] | None:
        """Returns the user's function or object. A class stands for its default instance."""
        if self.built_in:
            return None
        found = Reference("loss", self.name).load() if self.given is None else self.given
        if not callable(found):
            raise InputError(f"loss: expected a function or a loss object, not {found!r}")
        with user_errors("while making the loss"):
            return found() if isinstance(found, type) else found


def call_model(module: nn.Module, inputs: Tree, *more: Any, **named: Any) -> Any:
    """Calls the model, and passes a tuple as *inputs and a mapping as **inputs."""
    if isinstance(inputs, dict):
        return module(*more, **inputs, **named)
    several = isinstance(inputs, tuple) and not isinstance(inputs, nn.utils.rnn.PackedSequence)
    return module(*(inputs if several else [inputs]), *more, **named)


class Criterion:
    """The run's loss, as a function of a model and a batch.

    It gives the model's output, and its loss as one value for each example or one for the batch.
    """

    def __init__(
        self,
        recipe: LossRecipe,
        form: Form,
        dtype: torch.dtype,
        device: torch.device,
        info: ModelInfo | None = None,
    ) -> None:
        info = info or ModelInfo()
        self.built_in, self._target_key = recipe.built_in, form.target_key
        self._labelled, self.class_axis = form.labelled, info.class_axis
        self.meaning, self._info = info.meaning, info
        self.function = recipe.load()
        if isinstance(self.function, nn.Module):
            self.function = copy.deepcopy(self.function).to(device, dtype)
        ignored = getattr(self.function, "ignore_index", None)
        self.ignored: int = ignored if isinstance(ignored, int) else info.ignored

    @property
    def is_torchs(self) -> bool:
        return type(self.function).__module__ == nn.modules.loss.__name__

    @property
    def takes_classes(self) -> bool:
        """Whether integer targets are known to be indices into the model's scores."""
        return type(self.function) in CLASS_LOSSES or self.built_in == "cross_entropy"

    @property
    def is_binary(self) -> bool:
        """Whether each output is known to answer a question of its own, with yes or no."""
        return self.built_in == "binary_cross_entropy" or type(self.function) in BINARY_LOSSES

    def checks(self) -> AbstractContextManager[None]:
        """Returns the context for a pass, which under privacy rejects no value."""
        info = self._info
        return unchecked(info.takes_probabilities) if info.unchecked else nullcontext()

    def __call__(
        self, module: nn.Module, inputs: Tree, targets: Tree, examples: int
    ) -> tuple[Any, Tensor]:
        if self.built_in == "model":
            output = self._call_with_targets(module, inputs, targets)
        else:
            output = call_model(module, inputs)
        return output, self.of(output, targets, examples)

    def of(self, output: Any, targets: Tree, examples: int) -> Tensor:
        """Returns the loss of outputs that the model has already given."""
        if self.built_in == "model":
            return _loss_in(output)
        if self.built_in == "cross_entropy":
            values = losses.cross_entropy(output, targets, self.class_axis)
            if targets.ndim == 1 and not self._labelled:  # a graph's nodes, or tokens in a row
                return losses.mean_over_positions(values[None], targets[None] != IGNORED)[0]
        elif self.function is None:
            values = losses.BUILT_IN[str(self.built_in)](output, targets)
        elif self.is_torchs:
            values = _torch_loss(self.function, output, targets)
        else:
            values = torch.as_tensor(self.function(output, targets))
        if values.shape in ((examples,), (examples, 1)):
            return values.reshape(-1)
        rows = [t.shape[:1] for t in leaves(targets) if isinstance(t, Tensor)]
        if values.numel() == 1 or (values.ndim == 1 and values.shape in rows):
            return values.mean()  # a graph's nodes, say, are rows but not examples
        raise InputError(
            "loss: it must give one value per example or one for the batch, and gave shape "
            f"{list(values.shape)} for {examples} examples"
        )

    def _call_with_targets(self, module: nn.Module, inputs: Tree, targets: Tree) -> Any:
        if targets is None:
            return call_model(module, inputs)
        taken = inspect.signature(module.forward).parameters
        names = [name for name in (self._target_key, *_TARGET_NAMES) if name and name in taken]
        if names:
            return call_model(module, inputs, **{names[0]: targets})
        given = len(inputs) if isinstance(inputs, dict) or type(inputs) is tuple else 1
        any_number = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in taken.values())
        if len(taken) <= given and not any_number:  # an autoencoder, say, has no use for labels
            return call_model(module, inputs)
        if self._target_key:
            unfilled = [name for name in taken if name not in inputs and not any_number]
            name = unfilled[0] if len(unfilled) == 1 else self._target_key
            return call_model(module, inputs, **{name: targets})
        if isinstance(inputs, dict):
            named = targets if isinstance(targets, dict) else {"labels": targets}
            return call_model(module, inputs, **named)
        return call_model(module, inputs, targets)


def _torch_loss(loss: Any, output: Any, targets: Tree) -> Tensor:
    """Calls one of torch.nn's losses. Those that take more than two tensors get tuples' parts."""
    output = losses.unwrapped(output)
    if type(loss) in _PAIRWISE and isinstance(output, Tensor) and isinstance(targets, Tensor):
        # [B, 1] against [B] would broadcast to [B, B].
        targets = targets.view_as(output) if _squeezed(output) == _squeezed(targets) else targets
        targets = targets if targets.is_floating_point() else targets.to(output.dtype)
    if type(loss) in CLASS_LOSSES and isinstance(output, Tensor) and isinstance(targets, Tensor):
        targets = losses.class_targets(output, targets)
    parts = [[*side] if isinstance(side, tuple) else [side] for side in (output, targets)]
    if isinstance(loss, nn.GaussianNLLLoss):  # of a mean, the target and a variance
        parts = [parts[0][:1], parts[1], parts[0][1:]]
    args = [part for side in parts for part in side]
    triplet = isinstance(loss, nn.TripletMarginLoss | nn.TripletMarginWithDistanceLoss)
    values: Tensor = loss(*(args[:3] if triplet else args))
    skips = type(loss) in CLASS_LOSSES and not targets.is_floating_point()
    return losses.mean_over_positions(values, targets != loss.ignore_index if skips else None)


def _squeezed(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


class NoLoss(InputError):
    """The error for a model that was to return its loss, and didn't."""


def _loss_in(output: Any) -> Tensor:
    """Finds the loss in a model's output.

    It knows how Hugging Face's models, torchvision's detectors and small scripts return it.
    """
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return named.mean()
    scalars = [part for part in leaves(output) if isinstance(part, Tensor) and not part.ndim]
    if isinstance(output, Mapping) and scalars and len(scalars) == len(output):
        if doubtful := [key for key in output if re.search("total|acc", str(key), re.IGNORECASE)]:
            raise InputError(
                f"loss: model adds up a dictionary's scalars, and {doubtful[0]!r} doesn't look "
                "like a term. Return the loss under the key 'loss'"
            )
        return torch.stack(scalars).sum()
    if len(scalars) == 1:
        return scalars[0]
    raise NoLoss(
        f"loss: model needs the model to return its loss, and its {type(output).__name__} has "
        "none. Return a scalar, something with a `loss`, or a dictionary of scalars to add"
    )


def count_targets(module: nn.Module, targets: Tree, examples: int, criterion: Criterion) -> int:
    """Returns how many targets a loss of the whole batch is the mean over."""
    if not isinstance(targets, Tensor):
        parts = leaves(targets) if criterion.built_in != "model" else []
        masks = [p for p in parts if isinstance(p, Tensor) and p.dtype == torch.bool and p.ndim > 1]
        return int(masks[0].sum()) if len(masks) == 1 else examples
    shifts = criterion.built_in == "model" and targets.ndim == 2 and is_causal(module)
    return int(((targets[:, 1:] if shifts else targets).double() != criterion.ignored).sum())


def is_causal(module: nn.Module) -> bool:
    """Returns whether it is a Hugging Face model that predicts each token from those before it."""
    return any(
        getattr(type(part), "can_generate", bool)() and not part.config.is_encoder_decoder  # type: ignore[union-attr]
        for part in module.modules()
    )
