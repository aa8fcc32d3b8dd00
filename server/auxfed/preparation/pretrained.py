"""Loads the folders that Hugging Face's `save_pretrained` writes: of a model, or of an adapter."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from auxfed_client.model.language import is_adapter, peft_part, pretrained_part
from auxfed_client.randomness import preserved_globals
from auxfed_common.errors import InputError, reading

_BESIDE_THE_PASS = re.compile(
    r"^_|_token_id$|drop|^initializer_|^summary_|^(id2label|label2id)$|^max_position_embeddings$|"
    r"^(architectures|dtype|torch_dtype|transformers_version|use_cache|task_specific_params)$|"
    r"^(output_\w+|return_dict|problem_type|tie_word_embeddings)$"
)
"""The keys of a config that don't decide what given weights compute in evaluation mode."""
_OF_THE_SCALE = "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"


def is_pretrained(path: Path) -> bool:
    return (path / "config.json").is_file()


def is_model_folder(path: Path | None) -> bool:
    return path is not None and (is_pretrained(path) or is_adapter(path))


@torch.no_grad()
def load_pretrained(module: nn.Module, folder: Path) -> None:
    """Loads a model's folder into the Hugging Face model within a module, beneath any adapters."""
    part = pretrained_part(module)
    with reading(f"model.weights: {folder}"), preserved_globals():
        config = type(part.config).from_pretrained(folder)
        ours, theirs = (
            {k: getattr(c, k, None) for k in part.config.to_dict()} for c in (part.config, config)
        )
        _check_same(
            folder, {k: v for k, v in ours.items() if not _BESIDE_THE_PASS.search(k)}, theirs
        )
        saved, report = type(part).from_pretrained(
            folder, dtype="auto", use_safetensors=True, output_loading_info=True
        )
    if report["missing_keys"]:
        raise InputError(f"model.weights: {folder} lacks {sorted(report['missing_keys'])[:3]}")
    tensors, written = saved.state_dict(), dict[int, torch.Tensor]()
    for name, tensor in part.state_dict(keep_vars=True).items():
        found = tensors.get(
            re.sub(r"\.(base_layer|original_module|modules_to_save\.\w+)\.", ".", f".{name}")[1:]
        )
        if found is None and peft_part(module) is not None:  # it is an adapter's
            continue
        if found is None or found.shape != tensor.shape:
            raise InputError(f"model.weights: {folder} has no {name} of shape {[*tensor.shape]}")
        if not written.setdefault(id(tensor), found).equal(found):
            raise InputError(
                f"model.weights: the model ties {name} to another, and {folder} doesn't"
            )
        tensor.copy_(found)


def load_adapter(module: nn.Module, folder: Path) -> None:
    """Loads an adapter's folder into the PEFT model within a module."""
    if (part := peft_part(module)) is None:
        raise InputError(
            f"model.weights: {folder} has an adapter, and the model isn't PEFT's. Set "
            "model.args.lora, or name no model"
        )
    import peft

    with reading(f"model.weights: {folder}"):
        configs = part.active_peft_config, peft.PeftConfig.from_pretrained(f"{folder}")
        _check_same(
            folder, *({key: getattr(c, key, None) for key in _OF_THE_SCALE} for c in configs)
        )
        saved = load_file(folder / "adapter_model.safetensors")
        wanted = peft.get_peft_model_state_dict(
            part, None, part.active_adapter, save_embedding_layers=False
        )
        found: Any = peft.set_peft_model_state_dict(part, saved, part.active_adapter)
    if odd := sorted(wanted.keys() - saved.keys()) + found.unexpected_keys:
        raise InputError(f"model.weights: only one of {folder} and the model has {odd[0]}")


def _check_same(folder: Path, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Refuses weights that were trained under other settings, which their shapes may not show."""
    for key, value in ours.items():
        if value != theirs[key] and not hasattr(value, "to_dict"):
            raise InputError(
                f"model.weights: {folder} has {key} = {theirs[key]}, and the model has {value}"
            )
