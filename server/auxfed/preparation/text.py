"""Fits packed text to a language model, and counts the tokens in an example."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed.preparation.model import has_embedding, try_output
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import Data, Packed
from auxfed_client.data.on_demand import OnDemand
from auxfed_client.data.text.blocks import unshifted
from auxfed_client.model.built_in import BuiltIn
from auxfed_client.model.criterion import Criterion, is_causal
from auxfed_client.model.language import LLAMA, pretrained_part
from auxfed_client.model.losses import unwrapped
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
        raise InputError(
            f"model.name: {LLAMA} needs packed text. That is data.source: text, or huggingface "
            "with data.args.tokenizer, data.pack, and any label listed in data.args.ignore"
        )
    return BuiltIn(LLAMA, (packed.length,), packed.vocabulary, settings.args)


def aligned(experiment: Experiment, data: Data, module: nn.Module, criterion: Criterion) -> Data:
    """Returns packed text with the targets that the loss expects: the next tokens, or the same."""
    if data.packed is None:
        return data
    _check_sizes(experiment, data.packed, module)
    _check_causal(data, module)
    return unshifted(data) if _shifts_labels(data, module, criterion) else data


def _check_sizes(experiment: Experiment, packed: Packed, module: nn.Module) -> None:
    """Refuses a model with too few tokens or positions, or one that was trained on others."""
    config = getattr(pretrained_part(module), "config", None)
    tables = [layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)]
    known = getattr(config, "vocab_size", max(tables, default=packed.vocabulary))
    is_trained = getattr(config, "name_or_path", None) or experiment.model.weights
    unasked = is_trained and "tokenizer" not in experiment.data.args
    if known < packed.vocabulary or (unasked and known != packed.vocabulary):
        raise InputError(
            f"data.args.tokenizer: {packed.tokenizer} has {packed.vocabulary:,} tokens, and the "
            f"model knows {known:,}. Name the model's own tokenizer"
        )
    if (most := getattr(config, "n_positions", packed.length)) < packed.length:
        raise InputError(f"data.args.length: the model takes at most {most:,} tokens")


def _check_causal(data: Data, module: nn.Module) -> None:
    """Refuses a model whose scores at a position are seen to depend on the token to predict."""
    assert data.packed
    inputs, scores = data.train.take(torch.zeros(1, dtype=torch.int64))[0], []
    for last in (inputs[:, -1:], (inputs[:, -1:] + 1) % data.packed.vocabulary):
        seed_globals(0)
        output = unwrapped(try_output(module, torch.cat([inputs[:, :-1], last], 1)))
        scores.append(output[0] if isinstance(output, tuple) and output else output)
    if all(isinstance(each, Tensor) and each.shape[:2] == inputs.shape for each in scores):
        earlier, last = (
            part.abs().max() for part in (scores[0] - scores[1]).float().tensor_split([-1], 1)
        )
        if scores[0].shape[-1] != inputs.shape[1] and earlier > 1e-4 * last > 0:
            raise InputError(
                "model: its scores at a position change with a later token, so it can see what it "
                "is to predict. Packed text needs a causal model"
            )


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
    one_length = (
        data.train.has_one_shape() if isinstance(data.train, OnDemand) else data.train.form.stacked
    )
    if not (one_length and has_embedding(module) and isinstance(ids, Tensor)):
        return 0
    alike = isinstance(batch.targets, Tensor) and batch.targets.shape == ids.shape
    return ids.shape[1] if alike and ids.ndim == 2 and not ids.is_floating_point() else 0
