"""Fits packed text to a language model, and counts the tokens in an example."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed.preparation.model import has_embedding
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import Data
from auxfed_client.data.text.blocks import unshifted
from auxfed_client.model.built_in import BuiltIn
from auxfed_client.model.criterion import Criterion, is_causal
from auxfed_client.model.language import LLAMA, pretrained_part
from auxfed_client.model.purity import untouched
from auxfed_client.randomness import seed_globals
from auxfed_common.errors import InputError


def built_in_factory(experiment: Experiment, data: Data) -> Callable[[], nn.Module] | None:
    """Returns what makes the built-in Llama, if that is the model. Packed text needs no other."""
    settings, packed = experiment.model, data.packed
    if settings.name.lower() != LLAMA:
        if packed:
            raise InputError(
                f"model.name: {settings.name} isn't a language model. For text, use {LLAMA}, "
                "causal_lm or a model of your own"
            )
        return None
    if packed is None:
        raise InputError(f"model.name: {LLAMA} is sized from packed text. Set data.source: text")
    return BuiltIn(LLAMA, (packed.length,), packed.vocabulary, settings.args)


def aligned(data: Data, module: nn.Module, criterion: Criterion) -> Data:
    """Returns packed text with the targets that the loss expects: the next tokens, or the inputs.

    Refuses a model with too few tokens or positions.
    """
    if (packed := data.packed) is None:
        return data
    config = getattr(pretrained_part(module), "config", None)
    if (known := getattr(config, "vocab_size", packed.vocabulary)) < packed.vocabulary:
        raise InputError(
            f"data.args.tokenizer: {packed.tokenizer} has {packed.vocabulary:,} tokens, and the "
            f"model knows {known:,}. Use the model's own tokenizer"
        )
    if (most := getattr(config, "n_positions", packed.length)) < packed.length:
        raise InputError(f"data.args.length: the model takes at most {most:,} tokens")
    return unshifted(data) if _shifts_labels(data, module, criterion) else data


@torch.no_grad()
def _shifts_labels(data: Data, module: nn.Module, criterion: Criterion) -> bool:
    """Returns whether the loss ignores the first label, as one that shifts its labels does."""
    if criterion.built_in == "cross_entropy" or criterion.is_torchs:
        return False
    assert data.packed
    inputs, targets = data.train.take(torch.zeros(2, dtype=torch.int64))

    def loss(changed: int | None) -> Tensor:
        labels = targets.clone()
        if changed is not None:
            labels[:, changed] = (labels[:, changed] + 1) % data.packed.vocabulary  # type: ignore[union-attr]
        seed_globals(0)
        with untouched(module, criterion.function):
            return criterion(module.eval(), inputs.clone(), labels, len(labels))[1]

    with suppress(Exception):  # the preflight reports it
        if not (usual := loss(None)).equal(loss(-1)):
            return usual.equal(loss(0))
    # Outputs that are all alike, as from a head of zeros, tell nothing.
    return criterion.built_in == "model" and is_causal(module)


def tokens_per_example(data: Data, module: nn.Module, batch: Batch) -> int:
    """Returns the length of the examples, if all are sequences of tokens with one length."""
    ids = batch.inputs.get("input_ids") if isinstance(batch.inputs, dict) else batch.inputs
    if not (data.train.form.stacked and has_embedding(module) and isinstance(ids, Tensor)):
        return 0
    alike = isinstance(batch.targets, Tensor) and batch.targets.shape == ids.shape
    return ids.shape[1] if alike and ids.ndim == 2 and not ids.is_floating_point() else 0
