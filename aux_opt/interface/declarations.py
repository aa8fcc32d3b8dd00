"""The values with which an algorithm describes its messages and its steps."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Tensor

Vectors = dict[str, Tensor]
"""Tensors by name, such as a state or a message."""
Shape = int | tuple[int, ...]

HEAD = "<head>"
"""A personal pattern for the model's head, which is the last layer with weights that it calls."""


@dataclass(frozen=True)
class Probe:
    """An exchange in which gradients at the global model are combined into g_f.

    Attributes:
        batch_size: A number, "full", or None for the batch size of the local steps.
        helpers: Whether `correct` needs each client's own g_i, on the batch that went into g_f.
            It is then in `clients.gradients`.
        with_update: Whether g_f can travel with the updates, because the steps don't need it. It
            then reaches `aggregate`, as received["g_f"], and not `broadcast`.
        points: The most that `probe_at` returns. Privacy must know beforehand.
    """

    batch_size: int | Literal["full"] | None = None
    helpers: bool = False
    with_update: bool = False
    points: int = 1


@dataclass(frozen=True)
class Channel:
    """One thing that clients send. The coordinator estimates its mean.

    Channels are declared because privacy must know them before the run. Privacy, compression,
    attacks and rules act on each client's row of each channel. A clip or a compressor suits a move,
    and would ruin whole weights.

    Attributes:
        kind: update or probe, whose clip, noise and compressor it then gets. Or number: exact
            values such as counts, which are never compressed.
        size: The length or the shape of one client's value. By default it is P, or a single number.
        keys: Makes it a mean by key, in which each client sends values under some of the keys.
            A count stands for the keys from 0, and a dictionary gives each key a size of its own.
        weighted: Whether a client's weight in the mean is p_i. If not, all weigh the same.
    """

    kind: Literal["update", "probe", "number"] = "update"
    size: Shape | None = None
    _: KW_ONLY
    keys: int | Mapping[int, Shape] | Mapping[str, Shape] | None = None
    weighted: bool = True


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A forecast of the gradients in the local steps.

    Gradients that auxfed takes are counted as they are taken. The forecast serves where they can't
    be: for the batches of `train_client`, and under asynchrony, which times a visit beforehand.

    Attributes:
        gradients_per_step: Gradients of h_i that each step takes.
        free_steps: How many of the first steps need no gradient of h_i.
    """

    gradients_per_step: int = 1
    free_steps: int = 0


@dataclass(frozen=True)
class Correction:
    """G = scale·∇h_i(y; ξ) − anchor·∇h_i(x; ξ) + proximal·(y − x) + offset.

    It is data rather than a function so that engines can fold it into their matrix products. It
    corrects the shared weights alone: personal ones follow ∇h_i(y; ξ).

    Attributes:
        offset: Added in every step: [P] for all clients, or [C, P].
        scale: The factor on the gradient at the local weights y.
        anchor: The factor on a second gradient, at the global weights x and on the same batch.
        proximal: The factor on y − x, which draws y back towards x.
        first: [P], which takes the place of G in the first step.
        shift: [P] or [C, P]. It is added to what the local optimizer makes of G, so neither the
            clip nor the optimizer's state sees it: y ← y − η·(optimizer(G) + shift).
    """

    offset: Tensor | None = None
    scale: float = 1.0
    anchor: float = 0.0
    proximal: float = 0.0
    first: Tensor | None = None
    shift: Tensor | None = None
