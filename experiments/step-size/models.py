"""Two models for Fashion-MNIST that the rule for `local.lr: auto` wasn't calibrated on."""

from torch import nn


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


class RowReader(nn.Module):
    """An LSTM over an image's rows, two at a time."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(56, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.lstm(images.view(-1, 14, 56))[0][:, -1])
