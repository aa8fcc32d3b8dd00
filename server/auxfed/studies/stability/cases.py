"""The settings of a stability study. Each key with several values is varied on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue

from auxfed.config.experiment import Experiment
from auxfed.config.grid import as_grid, parse_grid
from auxfed.config.messages import section
from auxfed.config.reading import apply_overrides
from auxfed.config.stored import read_settings
from auxfed_common.settings.base import Count, Settings


class StabilitySettings(Settings):
    """The study that `auxfed stability` makes of an experiment."""

    examples: Count = 200
    """n, the size of each twin's training set, which the clients share in their proportions."""
    replacements: Annotated[int, Field(ge=2, le=10**6)] = 32
    """The pairs of twins. The error bars are standard errors over them."""
    rule: Literal["corollary_4", "theorem_6"] | None = None
    """Takes η, K and the rounds from this result of the paper."""
    vary: dict[str, JsonValue] = {}
    """Keys with lists of values. Each is varied on its own, as `KEY=A,B` is on the command line."""


@dataclass(frozen=True)
class Case:
    key: str
    """The setting that it varies, or nothing."""
    value: Any
    experiment: Experiment
    settings: StabilitySettings


def read_cases(path: Path, overrides: Sequence[str]) -> list[Case]:
    given = parse_grid(overrides)
    fixed = {key: values[0] for key, values in given.items() if len(values) == 1}
    values = apply_overrides(read_settings(path), fixed)
    varied = {key: options for key, options in given.items() if key not in fixed}
    if not varied:
        vary = section("stability", StabilitySettings, values.get("stability")).vary
        varied = {key: options for key, options in as_grid(vary).items() if key not in fixed}

    def case(key: str, value: Any) -> Case:
        own = apply_overrides(
            values, {"local.sampling": "replacement"} | ({key: value} if key else {})
        )
        settings = section("stability", StabilitySettings, own.pop("stability", None))
        return Case(key, value, Experiment.from_dict(own), settings)

    return [case(key, value) for key in varied for value in varied[key]] or [case("", "")]
