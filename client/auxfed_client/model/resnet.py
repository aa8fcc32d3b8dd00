"""The ResNets for small images, from section 4.2 of He et al. (2016)."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

Norm = Callable[[int], nn.Module]


class CifarResNet(nn.Module):
    """Three stages of (depth − 2)/6 basic blocks each. A stage after the first halves the size.

    Where the shape changes, a shortcut takes every other pixel and pads the channels with zeros,
    which is the paper's option A, or else `projects` them with a 1 × 1 convolution.
    """

    WIDTHS = 16, 32, 64

    def __init__(self, depth: int, channels: int, outputs: int, norm: Norm, projects: bool) -> None:
        super().__init__()
        width = self.WIDTHS[0]
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 3, padding=1, bias=False), norm(width)
        blocks = []
        for stage in self.WIDTHS:
            for _ in range((depth - 2) // 6):
                blocks.append(_Block(width, stage, norm, projects))
                width = stage
        self.blocks, self.fc = nn.Sequential(*blocks), nn.Linear(width, outputs)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.bn1(self.conv1(images)).relu())
        scores: Tensor = self.fc(features.mean((2, 3)))
        return scores


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, norm: Norm, projects: bool) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), norm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), norm(width)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 and projects:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), norm(width))
        elif stride > 1:
            self.shortcut = _PaddedShortcut()

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        return residual.add(self.shortcut(features)).relu()


class _PaddedShortcut(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        added = features.shape[1] // 2
        return functional.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, added, added))
