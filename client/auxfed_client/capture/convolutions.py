"""Which convolutions a CPU may take with their channels last in memory.

That layout is the faster one, but oneDNN's kernels for it have faults at unusual shapes. A strided
1×1 layer with fewer channels than a vector holds writes past its workspace (oneDNN's issue 6035),
and so may a layer whose padding is wide beside its image. So only the layers of ordinary networks
get it, and any other keeps the layout that the model gave it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from auxfed_client.capture.graph import Node, aten

IMAGES = {aten.convolution.default: 0, aten.convolution_backward.default: 1}
"""The place of the images among each operation's arguments."""
_BLOCK = 16
"""The most channels that oneDNN takes in one vector, on any processor."""
_LARGEST_KERNEL = 16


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
