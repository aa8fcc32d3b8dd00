"""The LoRA adapters of a model that PEFT has wrapped. It needs no import of PEFT."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Adapter(NamedTuple):
    """A layer whose weight acts as W + s·BA. `a`, `b` and `base` are the names of A, B and W."""

    a: str
    b: str
    base: str
    scale: float
    transposed: bool
    """Whether the layer stores Wᵀ, as GPT-2's do."""

    def merged(self, product: Tensor) -> Tensor:
        """Returns what a product such as BA adds to the layer's stored weight."""
        return self.scale * (product.T if self.transposed else product)


def adapters_of(model: nn.Module) -> list[Adapter]:
    """Returns the model's adapters. It raises a ValueError unless all are plain and linear."""
    found = []
    layers: dict[str, Any] = dict(model.named_modules())
    for name, layer in layers.items():
        if not (hasattr(layer, "lora_A") and "base_layer" in layer._modules):
            continue
        is_linear = [type(a) for a in layer.lora_A.values()] == [nn.Linear]
        if not (is_linear and hasattr(layer.base_layer, "weight")) or getattr(
            layer, "lora_variant", None
        ):
            raise ValueError(f"{name} must have one plain adapter, on a linear layer")
        (key,) = layer.lora_A
        a, b = (f"{name}.lora_{side}.{key}.weight" for side in "AB")
        transposed = getattr(layer, "fan_in_fan_out", False)
        found.append(Adapter(a, b, f"{name}.base_layer.weight", layer.scaling[key], transposed))
    if not found:
        raise ValueError(
            "the model has no LoRA adapters. Wrap it with PEFT, or set model.args.lora"
        )
    return found
