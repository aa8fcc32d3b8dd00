"""The keys of `data.args`, for the sources that have rows and columns."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.base import Count, Names, Settings


class Arguments(Settings):
    """The keys that one source takes."""

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> Self:
        for key in (key for key in args if key not in cls.model_fields):
            raise InputError(f"data.args.{key} is unknown. {suggestion(key, cls.model_fields)}")
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"data.args.{first['loc'][0]}: {first['msg']}") from None


class LibsvmOptions(Arguments):
    """How many features there are, and whether their indices start at 0."""

    features: Count | None = None
    zero_based: bool | None = None


class Options(Arguments):
    """What becomes of images and text, and the shape of each example's numbers."""

    shape: list[int] | None = None
    size: Count | Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    grey: bool | None = None
    tokenizer: str | None = None
    length: Count | None = None


class LeafOptions(Options):
    """Also where the images are that LEAF's JSON names."""

    images: str | None = None


class TableOptions(Options):
    """Also which columns are the features, what they hold, and what to do where they don't."""

    features: Names = []
    ignore: Names = []
    categorical: Names = []
    codes: Names = []
    categories: dict[str, Names] = {}
    missing: Literal["error", "drop", "fill"] = "error"
    missing_values: dict[str, Names] | Names = []

    @field_validator("categories", mode="before")
    @classmethod
    def _as_written(cls, given: Any) -> Any:
        """Takes true and false, which YAML doesn't leave as text, for the words."""
        if not isinstance(given, dict):
            return given
        return {k: [*map(str, v)] if isinstance(v, list) else v for k, v in given.items()}


class CsvOptions(TableOptions):
    """Also how the text is laid out."""

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    header: bool = True
    encoding: str = "utf-8-sig"


class HubOptions(TableOptions):
    """Also which part of a Hugging Face dataset to take."""

    subset: str | None = None
    revision: str | None = None
    split: str = "train"
    test_split: str | None = None


class TextOptions(Arguments):
    """How text becomes blocks of tokens, and which files have it."""

    tokenizer: str = "bytes"
    length: Annotated[int, Field(ge=2, le=2**20)] | None = None
    include: Names = []
    exclude: Names = []
    encoding: str = "utf-8-sig"
