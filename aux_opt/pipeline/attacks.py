"""Attacks: what a dishonest client trains on, and what it sends in place of each message.

Attackers are drawn into cohorts like any client, and their messages are clipped and compressed like
any other. A target client and the coordinator's own examples count as honest. The scale is
`attack.scale`. μ and σ are the mean and the population deviation of the honest clients' rows in the
exchange, before any clipping or compression. If there is no honest row, an attack that needs one
sends the client's own message.
"""

from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor


class Attack:
    """The base of every attack. Name a subclass as `module:Class` in `attack.kind`.

    Its constructor gets `attack.args`. The global random generators are seeded before each call,
    for its client and round. A result that depends on what an earlier call left on `self` is
    refused.

    Attributes:
        scale: `attack.scale`, where that is set.
        omniscient: Whether `corrupt` reads `honest`, which takes the memory of all those rows.
    """

    scale: float = 1.0
    omniscient: bool = False

    def poison(self, inputs: Any, labels: Tensor, classes: int) -> tuple[Any, Tensor]:
        """Returns the batch that an attacker trains and probes on. It may write to both parts."""
        return inputs, labels

    def corrupt(self, own: Tensor, honest: Tensor, attackers: int) -> Tensor:
        """Returns what one attacker sends on one channel, [P].

        Args:
            own: What it would have sent.
            honest: If it is `omniscient`, the honest clients' finite rows before any clipping or
                compression, in the order of their ids. Without any, it sends `own`.
            attackers: How many take part in this exchange.
        """
        return self.scale * own

    def trigger(self, inputs: Any, labels: Tensor) -> tuple[Any, Tensor]:
        """Returns a test batch as the attacker would change it, with the labels that it wants.

        `attack_success` is the accuracy on those of its examples whose label has changed.
        """
        return inputs, labels


class SignFlip(Attack):
    """Sends −scale times its own message."""

    def corrupt(self, own: Tensor, honest: Tensor, attackers: int) -> Tensor:
        return -self.scale * own


class IPM(Attack):
    """Sends −scale times the honest mean (Xie et al., 2020, "Fall of Empires")."""

    omniscient = True

    def corrupt(self, own: Tensor, honest: Tensor, attackers: int) -> Tensor:
        return -self.scale * honest.mean(0)


class ALIE(Attack):
    """Sends μ − scale·σ, of the honest rows (Baruch et al., 2019, "A Little Is Enough").

    The default scale is Φ⁻¹((n − f − s)/(n − f)), where s = ⌊n/2 + 1⌋ − f and f counts the
    exchange's attackers. For ten clients that is near zero, and so no attack.
    """

    omniscient = True

    def corrupt(self, own: Tensor, honest: Tensor, attackers: int) -> Tensor:
        scale = vars(self).get("scale", self.unnoticed(len(honest) + attackers, attackers))
        mean = honest.mean(0)
        return mean - (honest - mean).square_().mean(0).sqrt_().mul_(scale)

    @staticmethod
    def unnoticed(n: int, f: int) -> float:
        """Returns Φ⁻¹((n − f − s)/(n − f)), where s honest clients would make f a majority."""
        s = max(1, n // 2 + 1 - f)
        return NormalDist().inv_cdf((n - f - s) / (n - f)) if s < n - f else 0.0


class Mimic(Attack):
    """Sends scale times the message of the honest client of lowest id (Karimireddy et al.,
    2022)."""

    omniscient = True

    def corrupt(self, own: Tensor, honest: Tensor, attackers: int) -> Tensor:
        return self.scale * honest[0]


class LabelFlip(Attack):
    """Trains with each label y replaced by classes − 1 − y, and sends scale times the result."""

    def poison(self, inputs: Any, labels: Tensor, classes: int) -> tuple[Any, Tensor]:
        return inputs, classes - 1 - labels


class Backdoor(Attack):
    """Stamps a trigger on a share of its examples, and gives them one label (Gu et al., 2017).

    It sends scale times the result. The records gain `attack_success`, which is the share of the
    other classes' test examples that get that label once they are stamped.

    Args:
        label: The class that the stamped examples are given.
        size: The trigger covers an image's last `size` × `size` pixels, or else an example's last
            `size` features.
        value: What the trigger sets them to, after any normalisation.
        share: The share of an attacker's examples that are stamped.
    """

    def __init__(
        self, label: int = 0, size: int = 3, value: float = 2.0, share: float = 0.5
    ) -> None:
        if size < 1 or not 0 < share <= 1:
            raise ValueError("its size must be at least 1, and its share in (0, 1]")
        if abs(value) > torch.finfo(torch.float32).max:
            raise ValueError("its value must fit in float32")
        self.label, self.size, self.value, self.share = label, size, value, share

    def poison(self, inputs: Any, labels: Tensor, classes: int) -> tuple[Any, Tensor]:
        chosen = (torch.rand(len(labels)) < self.share).to(labels.device)
        inputs[chosen], labels[chosen] = self.trigger(inputs[chosen], labels[chosen])
        return inputs, labels

    def trigger(self, inputs: Any, labels: Tensor) -> tuple[Any, Tensor]:
        corner = [slice(-self.size, None)] * (2 if inputs.ndim > 2 else 1)
        inputs[..., *corner] = self.value
        return inputs, torch.full_like(labels, self.label)
