"""The settings of a Flower app's run."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from auxfed.config.messages import validated
from auxfed.config.reading import apply_overrides
from auxfed_common.settings.base import AbsolutePath, Affects, NonNegative, Seed, Settings
from auxfed_common.settings.operation import ExecutionSettings, MonitorSettings

MAX_CLIENTS = 10**6
SECTIONS = ("checkpoint", "execution", "monitor")
_FOR_ENGINES = {"engine", "kernels", "precision", "chunk_size", "hooks"}


class ReplaySettings(Settings):
    """How often a Flower app's run is saved, and how much of its replies may be stored."""

    every_seconds: NonNegative | None = None
    """The time between checkpoints. By default it is 30 s, or longer if saving is slow."""
    replies_gb: NonNegative = 10.0
    """The most that is stored of the replies, or half the free disk if that is less. The clients'
    states come on top."""


class FlowerExperiment(Settings):
    """Which app is run, for how many clients, and with which run config."""

    app: AbsolutePath
    """The folder with the app's `pyproject.toml`."""
    name: str
    """The app's name, as that file gives it."""
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
    """How many SuperNodes are simulated."""
    seed: Seed = 0
    """Decides every draw from the global random generators."""
    run_config: dict[str, Any] = {}
    """The app's run config, with the command line's changes."""
    checkpoint: ReplaySettings = Field(default_factory=ReplaySettings)
    execution: ExecutionSettings = Field(default_factory=ExecutionSettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return validated(cls, values)

    def override(self, overrides: Mapping[str, Any]) -> Self:
        return self.from_dict(apply_overrides(self.as_stored(), overrides))

    def as_stored(self) -> dict[str, Any]:
        """Returns the keys that were given, as JSON holds them."""
        return self.model_dump(mode="json", exclude_unset=True) | {"run_config": self._as_json()}

    def _as_json(self) -> dict[str, Any]:
        """JSON has no `inf`. It is put in a list, which a run config never holds."""
        return {
            key: [str(value)] if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in self.run_config.items()
        }

    @field_validator("run_config")
    @classmethod
    def _from_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {key: float(*v) if isinstance(v, list) else v for key, v in config.items()}

    def decisive(self) -> dict[str, Any]:
        """Returns the settings that decide the result, but for the seed."""
        return {"clients": self.clients} | {f"config.{k}": v for k, v in self.run_config.items()}

    def rounding(self) -> dict[str, Any]:
        """Returns the settings that decide only how sums round."""
        leaves = self.execution.leaves("execution.")
        return {leaf.key: leaf.value for leaf in leaves if leaf.affects is Affects.ROUNDING}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if keys := self.execution.model_fields_set & _FOR_ENGINES:
            raise ValueError(f"execution.{min(keys)}: a Flower app takes its own local steps")
        return self
