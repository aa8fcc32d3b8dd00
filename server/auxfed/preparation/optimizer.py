"""The local optimizer that an experiment's settings describe, for its model."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from aux_opt.layout import Part
from aux_opt.muon import Muon
from aux_opt.transforms import WHOLE, Adam, Clip, Decay, Momentum, RMSprop, Scale, Spans, Transform
from auxfed.preparation.model import matching
from auxfed_client.engines.optimizers import OptimizerRecipe
from auxfed_client.engines.own_optimizer import made
from auxfed_client.model.network import Network
from auxfed_client.randomness import seed_globals
from auxfed_common.errors import InputError, user_errors
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.training import LocalSettings
from auxfed_common.usercode import Reference

_MUON_MOMENTUM = 0.95


def optimizer_recipe(local: LocalSettings, network: Network) -> OptimizerRecipe:
    """Returns the recipe. The network must have its final layout."""
    exempt = matching(network, local.no_decay, "local.no_decay")
    decayed = _spans(part for part in _trained(network) if part.name not in exempt)
    decay = Decay(local.weight_decay, decayed if exempt else WHOLE)
    adam, decoupled = Adam(*local.betas, local.eps), [decay] if decay.rate else []
    transforms: list[Transform] = [] if local.clip is None else [Clip(local.clip)]
    if is_reference(local.optimizer):
        return OptimizerRecipe((*transforms,), own=_Function(local.optimizer))
    if local.optimizer == "muon":
        muon = _muon(network, local.momentum or _MUON_MOMENTUM, adam)
        slower = [Scale(local.adamw_factor, _spans(muon.others))] if local.adamw_factor != 1 else []
        return OptimizerRecipe((*transforms, muon, *decoupled, *slower))
    if local.optimizer == "adamw":
        return OptimizerRecipe((*transforms, adam, *decoupled))
    if local.optimizer == "adam":
        transforms.append(adam)
    if local.optimizer == "rmsprop":
        transforms.append(RMSprop(local.alpha, local.eps))
    if local.momentum:
        transforms.append(Momentum(local.momentum, local.nesterov))
    return OptimizerRecipe((*transforms,), coupled=decay)


def with_own_lr(local: LocalSettings, network: Network) -> LocalSettings:
    """Checks the user's optimizer, if there is one, and puts its η in place of `own`."""
    if not is_reference(local.optimizer):
        return local
    seed_globals(0)
    with user_errors(f"by {local.optimizer}"):
        optimizers = made(_Function(local.optimizer), network)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    held = [id(parameter) for group in groups for parameter in group["params"]]
    for name, parameter in zip(network.names, network.parameters, strict=True):
        if (count := held.count(id(parameter))) != 1:
            raise InputError(
                f"local.optimizer: {name} is in {count} of its groups of parameters. Put each in "
                "one, or freeze it in the model"
            )
    return local.model_copy(update={"lr": float(groups[0]["lr"])}) if local.lr == "own" else local


class _Function(Reference):
    """The function that `local.optimizer` names. It is imported wherever it is called."""

    def __init__(self, target: str) -> None:
        super().__init__("local.optimizer", target)

    def __call__(self, model: nn.Module) -> object:  # type: ignore[override]
        make: Any = self.load()
        is_class = inspect.isclass(make) and issubclass(make, Optimizer)
        return make([p for p in model.parameters() if p.requires_grad] if is_class else model)


def _trained(network: Network) -> list[Part]:
    parts = (part for part in network.layout.parts if part.role != "frozen")
    return sorted(parts, key=lambda part: part.slice.start)


def _spans(parts: Iterable[Part]) -> Spans:
    """Returns where these parameters lie, with neighbours joined."""
    spans: list[tuple[int, int]] = []
    for part in parts:
        joins = spans and spans[-1][1] == part.slice.start
        spans.append((spans.pop()[0] if joins else part.slice.start, part.slice.stop))
    return (*spans,)


def _muon(network: Network, momentum: float, adam: Adam) -> Muon:
    """Gives Muon the hidden matrices: those that are neither an embedding's nor the head's."""
    module = network.module
    outer: list[nn.Module] = [
        m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    ]
    outer.append(module.get_submodule(network.head))
    taken = {id(parameter) for layer in outer for parameter in layer.parameters(recurse=False)}

    def is_hidden(part: Part) -> bool:
        is_matrix = sum(side > 1 for side in part.shape) > 1 and part.shape[0] > 1
        return is_matrix and id(module.get_parameter(part.name)) not in taken

    matrices = tuple(filter(is_hidden, _trained(network)))
    if not matrices:
        raise InputError("local.optimizer: muon is for hidden matrices, and this model trains none")
    others = tuple(part for part in _trained(network) if not is_hidden(part))
    return Muon(matrices, others, momentum, adam)
