"""The benchmark's models, as ordinary PyTorch. auxfed gets them as it would any user's."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, 2, bias=False)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


class RowReader(nn.Module):
    """Reads an image as a sequence of rows."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.lstm(x[:, 0])[0].mean(1))


class RowTransformer(nn.Module):
    """Two encoder layers of width 64 over an image's rows, with dropout and learnt positions."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Linear(28, 64), nn.Parameter(torch.zeros(28, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x[:, 0]) + self.positions).mean(1))


class Llama(nn.Module):
    """Hugging Face's Llama with two layers of width 64, as a classifier of padded sequences."""

    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "vocab_size": 65, "pad_token_id": 0, "num_labels": 10}
        self.net = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**sizes))

    def forward(self, ids):
        return self.net(input_ids=ids, attention_mask=ids != 0).logits


MODELS = {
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
    "llama": Llama,
    "lstm": RowReader,
    "transformer": RowTransformer,
}


def make_model(name):
    """A new model, always with the same initial weights."""
    torch.manual_seed(0)
    return MODELS[name]()
