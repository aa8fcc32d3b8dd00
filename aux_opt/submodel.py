"""A narrower model within a model, as a mask over its weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aux_opt.layout import Layout

_DENSE = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_MIXING = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LocalResponseNorm, nn.GLU


class Submodel(NamedTuple):
    """Some of each hidden layer's units. With the other weights at zero, the model computes it.

    >>> model = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1, bias=False))
    >>> parts = [(name, tuple(p.shape), "shared") for name, p in model.named_parameters()]
    >>> Submodel.of(model, Layout.of(parts, head="2"), 0.5, first=3).mask.int()
    tensor([1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1], dtype=torch.int32)

    Attributes:
        mask: [P], which is true for its weights.
        hidden: The linear and convolutional layers whose units it cuts.
    """

    mask: Tensor
    hidden: list[nn.Module]

    @classmethod
    def of(cls, model: nn.Module, layout: Layout, width: float, first: int = 0) -> "Submodel":
        """Keeps ⌈width·n⌉ of each hidden layer's n units, from the `first` on and wrapping around.

        The model's layers are linear, convolutional or BatchNorm without running statistics, and
        are defined in the order of their calls. It raises a ValueError for any other.
        """

        def units(n: int) -> Tensor:
            return (torch.arange(n) - first) % n < math.ceil(width * n * (1 - 1e-14))

        mask = torch.ones(layout.shared_size, dtype=torch.bool)
        hidden, widths = list[nn.Module](), list[int]()
        views, layers = layout.views(mask), _layers(model, layout)
        for name, layer in layers.items():
            weight, prefix = views[f"{name}.weight".lstrip(".")], f"{name}.".lstrip(".")
            if weight.ndim > 1 and widths:
                flattens = weight.ndim == 2 and not isinstance(hidden[-1], nn.Linear)
                n, block = _source(name, weight.shape[1], widths, flattens)
                weight.movedim(1, 0)[~units(n).repeat_interleave(block)] = False
            if name != layout.head:
                for own, _ in layer.named_parameters():
                    views[prefix + own][~units(len(weight))] = False
                if weight.ndim > 1:
                    widths.append(len(weight))
                    hidden.append(layer)
        return cls(mask, hidden)


def _source(name: str, inputs: int, widths: list[int], flattens: bool) -> tuple[int, int]:
    """Returns the width of the layer that feeds this one, and how many inputs each unit gives."""
    if flattens and inputs % widths[-1] == 0:
        return widths[-1], inputs // widths[-1]
    if inputs in widths:  # the layer before or, through a shortcut, an earlier one
        return inputs, 1
    raise ValueError(f"it can't tell which units feed the {inputs} inputs of layer {name!r}")


def _layers(model: nn.Module, layout: Layout) -> dict[str, nn.Module]:
    """Returns the layers with weights, or refuses a model that zeros wouldn't narrow."""
    if layout.names("personal", "frozen"):
        raise ValueError("it narrows only a model whose weights are all shared and trained")
    layers = {}
    for name, layer in model.named_modules():
        weighted = next(layer.parameters(recurse=False), None) is not None
        if isinstance(layer, _BATCH_NORMS) and layer.track_running_stats:
            raise ValueError(f"layer {name!r} needs track_running_stats=False, as widths differ")
        plain = type(layer) in _DENSE + _BATCH_NORMS and getattr(layer, "groups", 1) == 1
        if isinstance(layer, _MIXING) or (weighted and not plain):
            raise ValueError(
                f"it can't narrow layer {name!r}, a {type(layer).__name__}. It takes linear "
                "layers, convolutions without groups, and BatchNorm"
            )
        if weighted:
            layers[name] = layer
    if [*layers][-1] != layout.head or not isinstance(layers[layout.head], _DENSE):
        raise ValueError("the model must define its layers in order, and end in its head")
    return layers
