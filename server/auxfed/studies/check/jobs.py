"""The benchmark's FedAvg jobs, whose models take images of 28 × 28. It imports only torch."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, 2, bias=False)

    def forward(self, x: Tensor) -> Any:
        return (self.body(x) + self.shortcut(x)).relu()


class RowReader(nn.Module):
    """Reads an image as a sequence of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.lstm(x[:, 0])[0].mean(1))


class RowTransformer(nn.Module):
    """Two encoder layers of width 64 over an image's rows, with dropout and learnt positions."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(28, 64), nn.Parameter(torch.zeros(28, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.encoder(self.embed(x[:, 0]) + self.positions).mean(1))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)),
    "mlp": lambda: nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 200), nn.ReLU()),
        *(nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)),
    ),
    "cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    ),
    "wide_cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)),
    ),
    "resnet": lambda: nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(Block(16, 32), Block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ),
    "group_norm": lambda: nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1568, 10)),
    ),
    "lstm": RowReader,
    "transformer": RowTransformer,
}


LR = 0.05


class Job(NamedTuple):
    model: str
    clients: int
    per_round: int
    steps: int
    batch: int
    local: dict[str, Any] = {}
    """Any more of the `local` settings."""
    augment: tuple[Any, ...] = ()


_ADAMW = {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.01, "clip": 1.0}

JOBS = {
    "linear": Job("linear", 1000, 100, 10, 10),
    "mlp": Job("mlp", 1000, 100, 5, 12),
    "cnn": Job("cnn", 100, 10, 20, 32),
    "resnet": Job("resnet", 100, 10, 3, 32),
    "lstm": Job("lstm", 100, 10, 20, 32),
    "wide_cnn": Job("wide_cnn", 100, 10, 5, 10),
    "transformer": Job("transformer", 100, 10, 5, 10),
    "mlp_momentum": Job("mlp", 1000, 100, 5, 12, {"momentum": 0.9, "weight_decay": 5e-4}),
    "transformer_adamw": Job("transformer", 100, 10, 5, 10, _ADAMW),
    "group_norm": Job("group_norm", 100, 10, 10, 20),
}


def make_optimizer(
    job: Job, parameters: Iterable[Tensor], lr: float | None = None
) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if job.local.get("optimizer") == "adamw" else torch.optim.SGD
    given = {key: job.local[key] for key in ("momentum", "weight_decay") if key in job.local}
    return kind(parameters, lr=lr or job.local.get("lr", LR), **given)
