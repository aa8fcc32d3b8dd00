"""Which settings say what the problem is, and not how it is solved.

A sweep never tunes these: the best value would only be the easiest problem.
"""

from collections.abc import Mapping
from typing import Any

from auxfed.config.reading import flatten

_OF_THE_PROBLEM = (
    *("data", "partition", "target", "attack", "system", "topology"),
    *("helper.kind", "helper.fraction", "helper.noise", "helper.angle"),
    *("privacy.level", "privacy.epsilon", "privacy.delta", "privacy.noise_multiplier"),
    *("privacy.probe_noise_multiplier", "privacy.noise_cohort", "privacy.population"),
    "clients",  # of a Flower app
)
_OF_THE_METHOD = (
    *("data.augment", "data.normalize", "data.collate", "data.lazy", "data.memory_gb"),
    *("system.deadline_seconds", "topology.gossip_rate", "topology.every"),
)
"""The exceptions within those sections."""


def problem_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of some settings that are part of the problem, by `key.path`."""
    return {
        key: value
        for key, value in flatten(settings)
        if value != {} and _is_under(key, _OF_THE_PROBLEM) and not _is_under(key, _OF_THE_METHOD)
    }


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return key in sections or key.startswith(tuple(f"{section}." for section in sections))
