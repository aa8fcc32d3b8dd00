"""The built-in models, sized from the data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from auxfed_client.data.limits import check_size
from auxfed_client.model.language import LLAMA, PRETRAINED, llama
from auxfed_client.model.resnet import CifarResNet
from auxfed_common.errors import InputError, suggestion
from auxfed_common.usercode import check_arguments

Shape = tuple[int, ...]

_FEWER_OUTPUTS = "Lower it or, if it follows from data.label, use fewer classes, numbered from 0"
_NARROWEST_HEAD = 400
"""The last layer of each of torchvision's classifiers has at least this many inputs."""


def _check_widths(*widths: Any) -> None:
    """Refuses a chain of linear layers whose weights, as float32, are too large.

    The leanest run holds nine arrays of their size. Two are counted here, against a quarter.
    """
    if not all(type(width) is int for width in widths):
        return  # the layer will name the mistake
    weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    largest = max(widths)
    if largest == widths[-1]:
        key, advice = "model.args.outputs", _FEWER_OUTPUTS
    elif largest == widths[0]:
        key, advice = "model.name", "Use examples with fewer features, or a narrower model"
    else:
        key, advice = "model.args.hidden", "Use narrower layers"
    sizes = " → ".join(f"{width:,}" for width in widths)
    what = f"{key}: the {weights:,} weights of layers {sizes}, with their gradient,"
    check_size(2 * 4 * weights, what, advice)


def mlp(shape: Shape, /, outputs: int, hidden: Sequence[int] = (200, 200)) -> nn.Module:
    if not isinstance(hidden, Sequence) or not all(type(n) is int and n > 0 for n in hidden):
        raise InputError(f"model.args.hidden: expected widths such as [200, 200], not {hidden!r}")
    widths = [math.prod(shape), *hidden, outputs]
    _check_widths(*widths)
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, width in pairwise(widths):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def linear(shape: Shape, /, outputs: int, bias: bool = True) -> nn.Module:
    _check_widths(math.prod(shape), outputs)
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs, bias))


def lenet(shape: Shape, /, outputs: int) -> nn.Module:
    if len(shape) != 3 or min(shape[1:]) < 16:
        raise InputError(
            "model.name: lenet needs images of channels × height × width, at least 16 × 16, "
            f"and the examples are {' × '.join(map(str, shape))}"
        )
    features = 16 * math.prod(((side - 4) // 2 - 4) // 2 for side in shape[1:])
    _check_widths(features, 120, 84, outputs)
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(features, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, outputs),
    )


def cifar_resnet(
    depth: int,
    shape: Shape,
    /,
    outputs: int,
    norm: str = "batch",
    groups: int = 2,
    shortcut: str = "pad",
) -> nn.Module:
    if len(shape) != 3:
        raise InputError(
            f"model.name: resnet{depth} needs images of channels × height × width, and the "
            f"examples are {' × '.join(map(str, shape))}"
        )
    if norm not in ("batch", "group") or shortcut not in ("pad", "conv"):
        raise InputError("model.args: norm is batch or group, and shortcut is pad or conv")
    _check_widths(CifarResNet.WIDTHS[-1], outputs)
    layer = partial(nn.GroupNorm, groups) if norm == "group" else nn.BatchNorm2d
    return CifarResNet(depth, shape[0], outputs, layer, projects=shortcut == "conv")


def _torchvision(
    name: str,
    shape: Shape,
    /,
    outputs: int,
    norm: str = "batch",
    groups: int = 2,
    stem: str = "imagenet",
    **args: Any,
) -> nn.Module:
    from torchvision import models

    names = models.list_models(models)
    if name not in names:
        hint = suggestion(name, [*_BUILDERS, PRETRAINED, *names])
        raise InputError(f"model.name: {name!r} is unknown. {hint}")
    if norm not in ("batch", "group") or stem not in ("imagenet", "small"):
        raise InputError("model.args: norm is batch or group, and stem is imagenet or small")
    if type(classes := args.get("num_classes", outputs)) is int:
        check_size(
            4 * _NARROWEST_HEAD * classes,
            f"model.args.outputs: {_NARROWEST_HEAD} or more weights × {classes:,} outputs",
            _FEWER_OUTPUTS,
        )
    if norm == "group":
        args["norm_layer"] = partial(nn.GroupNorm, groups)
    model: nn.Module = models.get_model(name, **{"num_classes": outputs, **args})
    if not isinstance(model, models.ResNet):
        if stem == "small":
            raise InputError(f"model.args.stem: only ResNets have a small stem, not {name}")
    elif stem == "small":  # keeps the resolution of 32 × 32 images
        model.conv1, model.maxpool = nn.Conv2d(shape[0], 64, 3, 1, 1, bias=False), nn.Identity()
    elif shape[0] != 3:
        model.conv1 = nn.Conv2d(shape[0], 64, 7, 2, 3, bias=False)
    return model


_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "lenet": lenet,
    **{f"resnet{depth}": partial(cifar_resnet, depth) for depth in (20, 32, 44, 56, 110)},
    LLAMA: llama,
}


@dataclass(frozen=True)
class BuiltIn:
    """A factory that makes a built-in or torchvision model when called."""

    name: str
    shape: Shape
    outputs: int
    args: Mapping[str, Any]

    def __call__(self) -> nn.Module:
        name = self.name.lower()
        build = partial(_BUILDERS.get(name, partial(_torchvision, name)), self.shape)
        args = {"outputs": self.outputs, **self.args}
        check_arguments("model", build, args)
        try:
            return build(**args)
        except InputError:
            raise
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise InputError(f"model.args: can't build {name}: {error}") from error
