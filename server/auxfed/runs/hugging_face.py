"""Writes a model as a folder that Hugging Face's `from_pretrained`, or PEFT's, loads.

`auxfed export RUN --format hf --out DIR` writes the model and the run's tokenizer. For a PEFT model
it writes the adapter, after a check that PEFT then loads exactly the run's weights. It writes the
merged model instead with `--merge`, or if the run changed the base or built it anew. The run's
model must have been named in its settings, and not passed as an object.
"""

import logging
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed_client.data.text import tokenizers
from auxfed_client.model.frozen import NARROW
from auxfed_client.model.language import peft_part, pretrained_part
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference

log = logging.getLogger("auxfed")


def save(module: nn.Module, tokenizer: Any, folder: Path, merge: bool) -> None:
    """Writes the adapter if that gives the whole model, and otherwise the merged model.

    The module is used up.
    """
    adapted = peft_part(module)
    model = pretrained_part(module) if adapted is None else adapted
    if pretrained_part(module) is None or len([*model.parameters()]) < len([*module.parameters()]):
        raise InputError(
            f"--format hf: the run's {type(module).__name__} has weights outside any of Hugging "
            "Face's models. Export it as safetensors"
        )
    for layer in model.modules():  # the base that `lora.aggregate` has changed
        base = layer._modules.get("base_layer")
        if base is not None and "weight" in base._buffers:
            base.weight = nn.Parameter(base._buffers.pop("weight"), requires_grad=False)
    if tokenizer:
        config = (
            pretrained_part(module).generation_config
            if hasattr(model, "generation_config")
            else None
        )
        if config is not None and config.eos_token_id is None:
            config.eos_token_id = tokenizer.eos_token_id
    if adapted is None or merge or not _saved_as_adapter(adapted, folder):
        model = model if adapted is None else _merged(adapted)
        if hasattr(model.config, "use_cache"):  # training has no use for it, and generating does
            model.config.use_cache = True
        if getattr(model, "generation_config", None):
            model.generation_config.use_cache = True
        model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)


def tokenizer_of(experiment: Experiment, fingerprint: str | None) -> Any:
    """Returns a run's tokenizer, if it had one. Packed text has left its fingerprint."""
    data = experiment.data
    name = data.args.get("tokenizer", tokenizers.BYTES if data.source == "text" else None)
    if not isinstance(name, str) or is_reference(data.source):
        return None
    if fingerprint is None:
        return tokenizers.from_pretrained(name)
    if (tokenizer := tokenizers.load(name)).fingerprint != fingerprint:
        raise InputError(f"data.args.tokenizer: {name} has changed since the run")
    return tokenizer.pretrained()


def _merged(adapted: Any) -> Any:
    """Returns the base with the adapter in it. A weight that was tied to another gets its own."""
    uses = Counter(id(p) for _, p in adapted.named_parameters(remove_duplicate=False))
    for layer in adapted.modules():
        weight: Any = getattr(layer._modules.get("base_layer"), "weight", None)
        if uses[id(weight)] > 1:
            layer.base_layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    model = adapted.merge_and_unload()
    ends = model.get_output_embeddings()
    if ends is not None and ends.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


def _is_as_loaded(name: str, ours: Tensor, loaded: Tensor | None) -> bool:
    """A run may have rounded its base to 16 bits. A layer that is saved whole replaces another."""
    if loaded is None or ".original_module." in name:
        return loaded is not None
    rounded = NARROW if ours.is_floating_point() and "lora_" not in name else ()
    return any(loaded.to(dtype).to(ours).equal(ours) for dtype in (ours.dtype, *rounded))


def _saved_as_adapter(adapted: Any, folder: Path) -> bool:
    """Saves the adapter, and keeps it if PEFT then loads every weight that the model has."""
    base, ours = adapted.get_base_model(), adapted.state_dict()
    try:
        if not base.name_or_path:
            raise OSError("it wasn't loaded from a folder or the hub")
        adapted.save_pretrained(folder)
        first = type(base).from_pretrained(base.name_or_path, dtype=base.dtype)
        loaded = type(adapted).from_pretrained(first, folder).state_dict()
        if changed := [n for n, t in ours.items() if not _is_as_loaded(n, t, loaded.get(n))]:
            raise OSError(f"the run's {changed[0]} isn't that of {base.name_or_path}")
    except (OSError, ValueError, RuntimeError) as error:
        log.warning("The adapter is merged into its base, since %s.", f"{error}".splitlines()[0])
        shutil.rmtree(folder, ignore_errors=True)
        return False
    return True
