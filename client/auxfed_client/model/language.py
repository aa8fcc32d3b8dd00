"""The built-in language models, which are Hugging Face's.

`model.name` may name two language models, which need the extra `language`:

- `llama` is a new Llama for packed text. Its `model.args` are `hidden` (128), `layers` (4), `heads`
  (4), `intermediate` (3 × `hidden`), and any key of `LlamaConfig`.
- `causal_lm` takes `pretrained`, which is a name on the hub or the folder of a model or an adapter.
  It also takes `dtype`, and any argument of `from_pretrained`.

For both, `model.args.lora` holds the keys of PEFT's `LoraConfig`. A model of your own gives logits
for each position, or its own loss under `loss: model`. A loss that shifts its labels, as Hugging
Face's do, leaves out each block's last target.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from auxfed_client.data.limits import check_size
from auxfed_common.errors import InputError, reading
from auxfed_common.imports import optional

LLAMA, PRETRAINED = "llama", "causal_lm"


def llama(
    shape: tuple[int, ...],
    /,
    outputs: int,
    hidden: int = 128,
    layers: int = 4,
    heads: int = 4,
    intermediate: int | None = None,
    lora: dict[str, Any] | None = None,
    **config: Any,
) -> nn.Module:
    """Returns a new Llama for blocks of `shape`. Other keys go to `LlamaConfig`."""
    intermediate = intermediate or 3 * hidden
    sizes = {"hidden": hidden, "layers": layers, "heads": heads, "intermediate": intermediate}
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise InputError(f"model.args.{name}: expected a whole number above 0, not {size!r}")
    if hidden % (2 * heads):
        raise InputError(f"model.args.hidden: {heads} heads need a multiple of {2 * heads}")
    weights = hidden * (2 * outputs + layers * (4 * hidden + 3 * intermediate))
    what = f"model.args: the {weights:,} weights of this Llama, with their gradient,"
    check_size(2 * 4 * weights, what, "Use fewer or narrower layers")
    transformers = optional("transformers", f"model.name: {LLAMA}", "language")
    for key in (
        config.keys() - transformers.LlamaConfig().to_dict().keys() - {"attn_implementation"}
    ):
        raise InputError(f"model.args.{key}: neither {LLAMA} nor LlamaConfig has such a key")
    given = {
        "vocab_size": outputs,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": intermediate,
        "max_position_embeddings": shape[0],
        "bos_token_id": None,
        "eos_token_id": None,
        "use_cache": False,
    }
    return _adapted(transformers.LlamaForCausalLM(transformers.LlamaConfig(**given | config)), lora)


def causal_lm(
    pretrained: str, lora: dict[str, Any] | None = None, dtype: str = "float32", **options: Any
) -> nn.Module:
    """Returns a model from the hub, or from its folder or an adapter's.

    Other keys go to `from_pretrained`.
    """
    transformers = optional("transformers", f"model.name: {PRETRAINED}", "language")
    if dtype not in ("float32", "float64", "bfloat16", "float16"):
        raise InputError(f"model.args.dtype: expected a type such as bfloat16, not {dtype!r}")
    if Path(pretrained).is_absolute() and not Path(pretrained).is_dir():
        raise InputError(f"model.args.pretrained: there is no folder {pretrained}")
    kind, options = transformers.AutoModelForCausalLM, {"trust_remote_code": False} | options
    if is_adapter(Path(pretrained)):
        kind = optional("peft", "an adapter's folder", "language").AutoPeftModelForCausalLM
        options = {"is_trainable": True} | options
        if lora is not None:
            raise InputError(f"model.args.lora: {pretrained} has an adapter already")
    with reading(f"model.args.pretrained: {pretrained}"):
        model = kind.from_pretrained(pretrained, dtype=getattr(torch, dtype), **options)
    model.config.use_cache = False
    return _adapted(model, lora)


def is_adapter(path: Path) -> bool:
    """Returns whether it is a folder that one of PEFT's models has saved."""
    return (path / "adapter_config.json").is_file()


def _adapted(model: Any, lora: dict[str, Any] | None) -> nn.Module:
    """Freezes the model and adds adapters, if `lora` has the keys of a `LoraConfig`."""
    if lora is not None:
        if not isinstance(lora, dict):
            raise InputError("model.args.lora: expected keys of LoraConfig, as in {r: 8}")
        peft = optional("peft", "model.args.lora", "language")
        transposed = any(type(layer).__name__ == "Conv1D" for layer in model.modules())
        try:
            config = peft.LoraConfig(
                **{"task_type": "CAUSAL_LM", "fan_in_fan_out": transposed} | lora
            )
            model = peft.get_peft_model(model, config)
        except (TypeError, ValueError) as error:
            raise InputError(f"model.args.lora: {error}") from None
    return model  # type: ignore[no-any-return]


def pretrained_part(module: nn.Module) -> Any:
    """Returns the outermost of Hugging Face's models in a module, or None."""
    return _outermost(module, "transformers.modeling_utils", "PreTrainedModel")


def peft_part(module: nn.Module) -> Any:
    """Returns the outermost of PEFT's models in a module, or None."""
    return _outermost(module, "peft.peft_model", "PeftModel")


def _outermost(module: nn.Module, home: str, name: str) -> Any:
    kind = getattr(sys.modules.get(home), name, ())  # no model has it, unless it is imported
    return next((part for part in module.modules() if isinstance(part, kind)), None)
