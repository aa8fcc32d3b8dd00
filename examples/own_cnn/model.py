"""An ordinary PyTorch CNN, with BatchNorm and dropout, and a metric of its own."""

from torch import nn


class Net(nn.Module):
    def __init__(self, width=16, classes=10):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(4)),
        )
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * width * 16, classes))

    def forward(self, images):
        return self.head(self.features(images).flatten(1))


def top_2(output, target):
    """One value for each example. It is recorded as test_top_2."""
    return (output.topk(2).indices == target[:, None]).any(1)
