"""The `algorithm` section, whose keys come from the built-in algorithms' constructors."""

import inspect
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, create_model, field_validator, model_validator

from aux_opt import algorithms
from auxfed_common.settings.base import (
    BatchSize,
    Count,
    NonNegative,
    Probability,
    Settings,
    is_reference,
    one_of,
)

OTHER_SECTIONS = "local_", "privacy_", "topology_"
"""A constructor's parameter that starts with one of these is filled from that section."""


class AlgorithmSettings(Settings):
    """The algorithm, and its settings.

    These are the keys that several algorithms share. Any other parameter of a built-in algorithm's
    constructor is a key too. An algorithm ignores the keys that aren't its own, so that one file
    can serve several.
    """

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, one_of(*algorithms.NAMES)] = "auxmom"
    """The name of a built-in algorithm, or your own as `module:Class`."""
    a: Annotated[float, Field(gt=0, le=1)] | None = None
    """The weight of the newest gradient in a momentum. Each algorithm has its own default."""
    form: Literal["per_client", "shared", "moves", "undo"] = "per_client"
    """The form of AuxMOM or AuxMVR. Only AuxMOM has `moves` and `undo`.

    With the default target and helpers, AuxMOM defaults to `moves` under a local optimizer other
    than SGD, and otherwise to `undo` under client-level privacy.
    """
    probe_batch_size: BatchSize = 256
    """The examples in each gradient of a probe."""
    probe_clients: Count | Literal["cohort", "all"] = "cohort"
    """Whose gradients make g_f. A number is a sample of that size that includes the cohort."""
    mu: NonNegative = 0.01
    """μ, for `fedprox` and `feddyn`, and with other defaults for `ditto` and `moon`."""
    beta: Probability = 0.9
    """β, for `mime` and `mimelite`, and with another default for `scafcom`."""
    args: dict[str, JsonValue] = {}
    """The arguments of your own class's constructor."""

    @property
    def is_aux(self) -> bool:
        """Whether it is AuxMOM or AuxMVR."""
        return self.name in ("auxmom", "auxmvr")

    def parameters(self) -> dict[str, inspect.Parameter]:
        """Returns the settings that this algorithm declares. It imports torch."""
        if is_reference(self.name):
            return {}
        return _parameters(algorithms.load(self.name, self.form))

    def unused_keys(self) -> set[str]:
        """Returns the `algorithm.…` keys that only other algorithms read. It imports torch."""
        general = {"probe_batch_size", *self.parameters()}
        return {f"algorithm.{key}" for key in _all_parameters().keys() - general}

    def declared_defaults(self) -> dict[str, Any]:
        """Returns the algorithm's own default for each of its keys that wasn't given."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        return {
            name: parameter.default
            for name, parameter in self.parameters().items()
            if name not in given and parameter.default is not parameter.empty
        }

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, *_all_parameters()]

    @field_validator("name", mode="before")
    @classmethod
    def _not_a_recipe(cls, name: object) -> object:
        if f"{name}".lower().endswith(("diloco", "muloco", "sparseloco")) and ":" not in f"{name}":
            raise ValueError(
                f"{name} is fedavg with other settings. Start from its file in configs"
            )
        return name

    @model_validator(mode="after")
    def _check_declared_keys(self) -> Self:
        if self.name == "auxmvr" and self.form in ("moves", "undo"):
            raise ValueError(f"algorithm.form: {self.form} is a form of auxmom alone")
        if self.model_extra:
            declared = _all_parameters() | self.parameters()
            if is_reference(self.name) and (unknown := self.model_extra.keys() - declared.keys()):
                key = min(unknown)
                raise ValueError(f"algorithm.{key}: there is no such key. Set algorithm.args.{key}")
            types: Any = {
                name: (JsonValue if each.annotation is each.empty else each.annotation, None)
                for name, each in declared.items()
            }
            checked = create_model("Declared", __base__=Settings, **types)(**self.model_extra)
            self.model_extra.update(checked.model_dump(exclude_unset=True))
        return self


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Returns the constructor's parameters that are keys of this section."""
    every = inspect.signature(kind, eval_str=True).parameters
    return {name: each for name, each in every.items() if not name.startswith(OTHER_SECTIONS)}


def _all_parameters() -> dict[str, inspect.Parameter]:
    kinds = (algorithms.load(name) for name in algorithms.ALGORITHMS)
    return {name: parameter for kind in kinds for name, parameter in _parameters(kind).items()}
