"""The sections that say how clients' examples differ from the source's, and from round to round."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, field_validator, model_validator

from auxfed_common.settings.base import (
    Count,
    NonNegative,
    Probability,
    Settings,
    is_reference,
    listed,
)

T = TypeVar("T")
MAX_PHASES = 1000


def dealt(values: Sequence[T], client: int) -> T:
    """Returns a client's value, from a list that is dealt to the clients in turn."""
    return values[client % len(values)]


def _reference(name: str) -> str:
    if not is_reference(name):
        raise ValueError(f"{name!r} must look like module:function")
    return name


class ShiftSettings(Settings):
    """How each client's examples differ from the source's.

    Each key takes one value for all the clients, or a list that is dealt to them in turn. A shift
    is drawn once for each example, from `partition.seed`, so an example always looks the same. The
    keys apply in the order below, before `data.augment`. Inputs are standardised by the statistics
    of the unshifted examples.
    """

    rotate: list[float] = []
    """The angle in degrees by which images are turned anticlockwise, about their centre. Corners
    are filled with 0. A target that is a mask of the image's size turns with it."""
    input_noise: list[NonNegative] = []
    """The standard deviation of Gaussian noise on the inputs, in the units that the model sees, and
    so after `data.normalize`. Inputs that are indices or codes get none."""
    label_noise: list[Probability] = []
    """The chance that an example's label is replaced by another class, chosen uniformly."""
    permute_labels: list[Literal["each"] | Annotated[int, Field(ge=0)] | list[int]] = []
    """`true`, or `each`, gives each client a random permutation of the classes. A number names a
    permutation, which all the clients with that number share: 0 leaves the labels alone, and any
    other changes some. An inner list, as in `[[0, 1, 2], [2, 0, 1]]`, gives each class's new
    number."""
    function: list[Annotated[str, AfterValidator(_reference)] | None] = []
    """A `module:function` that takes `(input, target, client)` for one example, and returns an
    input and a target of the same shapes. Pixels arrive as floats from 0 to 1, a class as its
    number, and the client as its number. A sequence comes without padding. The global generators
    are seeded for each example."""

    @model_validator(mode="before")
    @classmethod
    def _one_value_for_all(cls, values: Any) -> Any:
        return {k: listed(v) for k, v in values.items()} if isinstance(values, Mapping) else values

    @field_validator("rotate", "input_noise", "label_noise", mode="before")
    @classmethod
    def _numbers(cls, values: Any) -> Any:
        if isinstance(values, list) and any(isinstance(value, bool) for value in values):
            raise ValueError("expected a number, or a list of numbers")
        return values

    @field_validator("permute_labels", mode="before")
    @classmethod
    def _by_name(cls, values: Any) -> Any:
        """To Python, true equals 1, which is another shift."""
        if not isinstance(values, list):
            return values
        return ["each" if value is True else value or 0 for value in values]

    @property
    def keys_in_use(self) -> list[str]:
        """The keys that change some client's examples."""
        return [key for key, values in self if any(values)]

    def over(self, other: Self) -> Self:
        """Returns the other shift, with each key that this one gives in place of its own."""
        return other.model_copy(update={key: values for key, values in self if values})


class Phase(Settings):
    """What the clients hold from one round on, until the next phase."""

    round: Count
    """Its first round. Rounds count from 1."""
    classes: Annotated[list[int | str], Field(min_length=1)] | None = None
    """The labels, as the source has them, of the only examples that clients hold. By default they
    hold all. A client that is left with too few examples to train sits the phase out."""
    shift: ShiftSettings = Field(default_factory=ShiftSettings)
    """Keys that take the place of those in `partition.shift`. `null` turns one off. Earlier phases
    don't count."""

    @field_validator("shift", mode="before")
    @classmethod
    def _null_is_off(cls, shift: Any) -> Any:
        if not isinstance(shift, Mapping):
            return shift
        off = {key: [None if key == "function" else 0] for key in shift if shift[key] is None}
        return {**shift, **off}

    @property
    def needs_classes(self) -> bool:
        return bool(self.classes) or any([*self.shift.label_noise, *self.shift.permute_labels])


def _in_order(phases: list[Phase]) -> list[Phase]:
    rounds = [phase.round for phase in phases]
    if rounds != sorted({*rounds}):
        raise ValueError(f"each phase must begin after the one before, and the rounds are {rounds}")
    return phases


Phases = Annotated[list[Phase], Field(max_length=MAX_PHASES), AfterValidator(_in_order)]


def from_first_round(phases: Sequence[Phase], shift: ShiftSettings) -> list[Phase]:
    """Returns phases that cover every round, each with its whole shift."""
    before = [] if phases and phases[0].round == 1 else [Phase(round=1)]
    return [p.model_copy(update={"shift": p.shift.over(shift)}) for p in (*before, *phases)]
