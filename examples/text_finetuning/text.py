"""Fine-tunes the last layer of a pretrained encoder to tell which module a docstring is from.

The text is Python's own documentation strings, so only the model is downloaded.
"""

import importlib
import inspect

import torch
from torch import nn
from torch.utils.data import TensorDataset
from transformers import AutoModel, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["argparse", "asyncio", "decimal", "logging", "mailbox", "tarfile"]


def docstrings(name):
    owners = [module := importlib.import_module(name)]
    owners += [value for value in vars(module).values() if inspect.isclass(value)]
    found = (value for owner in owners for value in vars(owner).values() if callable(value))
    return sorted({" ".join(value.__doc__.split()) for value in found if value.__doc__})


def datasets(encoder=ENCODER, length=24):
    """No test set is given, so data.test_fraction is held out."""
    labelled = {text: label for label, name in enumerate(MODULES) for text in docstrings(name)}
    tokens = AutoTokenizer.from_pretrained(encoder)(
        list(labelled),
        max_length=length,
        truncation=True,
        padding="max_length",
        return_tensors="pt",
    )
    inputs = torch.stack([tokens.input_ids, tokens.attention_mask], dim=1)
    return TensorDataset(inputs, torch.tensor(list(labelled.values()))), None


class Classifier(nn.Module):
    """Frozen weights go to each worker once. Only the others travel in the rounds."""

    def __init__(self, encoder=ENCODER, trained_layers=1):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder)
        self.encoder.requires_grad_(False)
        layers = self.encoder.encoder.layer
        layers[len(layers) - trained_layers :].requires_grad_(True)
        self.head = nn.Linear(self.encoder.config.hidden_size, len(MODULES))

    def forward(self, inputs):
        ids, mask = inputs.unbind(1)
        states = self.encoder(ids, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
