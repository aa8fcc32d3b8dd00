"""What all settings share: their types, and what changing one does to a run."""

from collections.abc import Iterator
from enum import Enum, auto
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from auxfed_common.errors import suggestion

Count = Annotated[int, Field(ge=1, le=10**9)]
Seed = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
BatchSize = Count | Literal["full"]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def listed(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int | float) else value


def _number_or_name(value: object) -> object:
    if isinstance(value, str):
        return value
    if isinstance(value, Real) and float(value).is_integer() and float(value) >= 0:
        return int(float(value))
    raise ValueError("must be a client's number, from 0, or its name in quotes")


Names = Annotated[list[str], BeforeValidator(listed)]
"""A list, for which one name may stand."""
Client = Annotated[int | str, BeforeValidator(_number_or_name)]


class Affects(Enum):
    """What a setting decides. Resuming, sweeps and reports all go by this note on its field."""

    RESULT = auto()
    """What is computed. It is the default, and a resumed run can't change it."""
    DRAWS = auto()
    """Likewise, but a report pools runs that differ only in it."""
    LENGTH = auto()
    """How far the run goes, which a resumed run may change."""
    LOCATION = auto()
    """Where an input lies. It may move, since its content is checked."""
    ROUNDING = auto()
    """How sums round. A resumed run changes it only if that is allowed."""
    NOTHING = auto()
    """Only where the work runs, or what is shown and saved."""


CHOSEN_AT_START = object()
"""A note on a field: if it is null or auto, a run chooses it when it starts, and then keeps it."""


class Leaf(NamedTuple):
    """One setting of an experiment."""

    key: str
    value: Any
    """As JSON would hold it."""
    affects: Affects
    chosen_at_start: bool


def is_reference(name: str) -> bool:
    """Returns whether a name points to the user's code, as `module:function` does."""
    return ":" in name


def one_of(*names: str) -> AfterValidator:
    """Accepts a built-in name in any letter case, or a reference to the user's code."""

    def check(name: str) -> str:
        if is_reference(name):
            return name
        if name.lower() not in names:
            raise ValueError(f"{name!r} is unknown. {suggestion(name, names)}")
        return name.lower()

    return AfterValidator(check)


class Settings(BaseModel):
    """An immutable section, in which unknown keys, NaN and infinities are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    affects: ClassVar[Affects] = Affects.RESULT
    """For the fields that don't say otherwise."""

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        options = (kind, *get_args(kind))
        keys = kind.model_fields if isinstance(kind, type) and issubclass(kind, Settings) else {}
        if isinstance(value, bool) and bool not in options and "enabled" not in keys:
            raise ValueError(f"can't be {str(value).lower()}")
        if value is None and keys:
            return {}  # a heading with nothing under it
        if isinstance(value, str) and any(get_origin(option) is Literal for option in options):
            return value.lower()
        return value

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    def leaves(self, prefix: str = "") -> Iterator[Leaf]:
        """Yields every setting that isn't a section, with what its field says of it."""
        values = self.model_dump(mode="json")
        for name, value in self:
            if isinstance(value, Settings):
                yield from value.leaves(f"{prefix}{name}.")
                continue
            field = type(self).model_fields.get(name)
            notes = field.metadata if field else []
            affects = next((note for note in notes if isinstance(note, Affects)), self.affects)
            yield Leaf(f"{prefix}{name}", values[name], affects, CHOSEN_AT_START in notes)


class KindSettings(Settings):
    """A section for which a bare name stands for its `kind`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value
