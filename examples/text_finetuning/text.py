"""Fine-tunes the last layer of a pretrained encoder to tell which module a docstring is from.

The text is Python's own documentation strings, so only the model is downloaded.
"""

import importlib
import inspect

from torch import nn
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
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    return [
        {**tokenizer(text, max_length=length, truncation=True), "label": label}
        for text, label in labelled.items()
    ], None


class Classifier(nn.Module):
    """Frozen weights go to each worker once. Only the others travel in the rounds."""

    def __init__(self, encoder=ENCODER, trained_layers=1):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder)
        self.encoder.requires_grad_(False)
        layers = self.encoder.encoder.layer
        layers[len(layers) - trained_layers :].requires_grad_(True)
        self.head = nn.Linear(self.encoder.config.hidden_size, len(MODULES))

    def forward(self, attention_mask, **tokens):
        states = self.encoder(attention_mask=attention_mask, **tokens).last_hidden_state
        return self.head(
            (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1)[:, None]
        )
