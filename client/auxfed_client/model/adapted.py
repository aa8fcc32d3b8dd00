"""What the section `lora` changes in a model, as it is built."""

from collections import Counter

from torch import nn

from aux_opt.adapters import adapters_of
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import LoraSettings


def prepare_adapters(module: nn.Module, lora: LoraSettings) -> None:
    """Freezes each A, or makes each adapted weight a buffer, which the coordinator can change."""
    if not (lora.frozen_a or lora.has_own_round):
        return
    try:
        adapters = adapters_of(module)
    except ValueError as error:
        raise InputError(f"lora: {error}") from None
    uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    for adapter in adapters:
        if lora.frozen_a:
            module.get_parameter(adapter.a).requires_grad_(False)
        layer = module.get_submodule(adapter.base.removesuffix(".weight"))
        if not lora.changes_base or "weight" in layer._buffers:  # a model from an earlier run
            continue
        weight = layer._parameters.get("weight")
        if type(weight) is not nn.Parameter or weight.requires_grad or uses[id(weight)] > 1:
            raise InputError(
                f"lora.aggregate: {lora.aggregate} adds to {adapter.base}, which must be frozen, "
                "and neither tied to another weight nor quantised"
            )
        del layer.weight
        layer.register_buffer("weight", weight.detach().clone())
