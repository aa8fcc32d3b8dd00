"""The benchmark's models, as ordinary PyTorch. auxfed gets them as it would any user's."""

import torch
from jobs import MODELS  # the file of `auxfed check`, which a peer can import without auxfed
from torch import nn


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


def make_model(name):
    """A new model, always with the same initial weights."""
    torch.manual_seed(0)
    return Llama() if name == "llama" else MODELS[name]()
