"""Which convolutions a CPU may take with their channels last in memory.

That layout is the faster one, but oneDNN's kernels for it have faults at unusual shapes. A strided
1×1 layer with fewer channels than a vector holds writes past its workspace, and so may a layer
whose padding is wide beside its image. So only the layers of ordinary networks get it. Any other
keeps the layout that the model gave it, unless that is known to crash.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from auxfed_client.capture.graph import Node, aten

IMAGES = {aten.convolution.default: 0, aten.convolution_backward.default: 1}
"""The place of the images among each operation's arguments."""
_BLOCK = 16
"""The most channels that oneDNN takes in one vector, on any processor."""
_LARGEST_KERNEL = 16
_LAYERS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d


@dataclass(frozen=True)
class Convolution:
    """The shapes and the settings of one convolution."""

    image: Sequence[int]
    """The input's height and width."""
    weight: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @classmethod
    def of(cls, node: Node) -> "Convolution":
        """Returns the convolution of a node, which is its forward or its backward pass."""
        images, weight, _, *steps, _, _, groups = node.args[IMAGES[node.op] :][:9]
        axes = len(weight.shape) - 2
        stride, padding, dilation = (each * (axes // len(each)) for each in steps)
        return cls(images.shape[2:], weight.shape, stride, padding, dilation, groups)

    @property
    def suits_channels_last(self) -> bool:
        """Whether it is among the layers that are known to be safe in that layout."""
        filters, channels, *kernel = self.weight
        if len(kernel) != 2:
            return False
        widths = channels, filters // self.groups
        depthwise = widths == (1, 1) and min(kernel) > 1
        if self.groups > 1 and not (depthwise or all(width % 4 == 0 for width in widths)):
            return False
        whole_blocks = all(width % _BLOCK == 0 for width in widths)
        axes = zip(self.image, kernel, self.stride, self.padding, self.dilation, strict=True)
        return all(
            size <= _LARGEST_KERNEL
            and (stride <= size or (stride == 2 and whole_blocks))
            and 2 * padding <= dilation * (size - 1)
            and padding < length
            for length, size, stride, padding, dilation in axes
        )


def avoid_faulty_layouts(module: nn.Module) -> None:
    """Keeps the channels first in the model's strided 1×1 layers of few channels.

    A model may put them last itself, as by permuting images that are stored that way.
    """
    for layer in (each for each in module.modules() if isinstance(each, _LAYERS)):
        narrow = min(layer.in_channels, layer.out_channels) // layer.groups < _BLOCK
        if not (narrow and max(layer.kernel_size) == 1 < max(layer.stride)):
            continue
        if _channels_first not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_channels_first)
        for weight in layer.parameters():
            if weight.requires_grad and weight.is_contiguous():  # as it is in both layouts
                weight.data = weight.data.view(-1).view(weight.shape)


def _channels_first(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    images = inputs[0] if inputs else None
    if isinstance(images, Tensor) and images.is_cpu and images.stride(1) <= images.stride(-1):
        return images.clone(memory_format=torch.contiguous_format), *inputs[1:]
    return None
