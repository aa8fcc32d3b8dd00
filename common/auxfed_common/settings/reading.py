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
    """The number of features. By default it is found from the files."""
    zero_based: bool | None = None
    """Whether the indices start at 0. By default that is found from the files."""


class Options(Arguments):
    """What becomes of images and text, and the shape of each example's numbers."""

    shape: list[int] | None = None
    """The shape of each example's numbers."""
    size: Count | Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    """A side, or a height and a width, to scale and crop images to."""
    grey: bool | None = None
    """Whether images have one channel or three. By default they follow the first image."""
    tokenizer: str | None = None
    """A name or a folder for Hugging Face's `AutoTokenizer`, which turns text into tokens."""
    length: Count | None = None
    """The most tokens or characters to keep of a text, or the tokens in a packed block."""


class LeafOptions(Options):
    """Also where the images are that LEAF's JSON names."""

    images: str | None = None
    """Another folder for the images that the JSON names, starting from the JSON's folder."""


class TableOptions(Options):
    """Also which columns are the features, what they hold, and what to do where they don't."""

    features: Names = []
    """The columns to use. By default all are used but the label, the client and ids."""
    ignore: Names = []
    """The columns to leave out."""
    categorical: Names = []
    """The columns to make one-hot."""
    codes: Names = []
    """The columns for an `Embedding`, which aren't scaled.

    Whole numbers from 0 stay as they are, and other values are numbered. If all the features are
    codes they arrive as int64, and otherwise the model takes `x[:, i].long()`.
    """
    categories: dict[str, Names] = {}
    """Each column's categories in their order, as in `{sex: [f, m]}`. The column is one-hot unless
    it is in `codes`."""
    missing: Literal["error", "drop", "fill"] = "error"
    """Whether a missing value is an error, drops its row, or is filled."""
    missing_values: dict[str, Names] | Names = []
    """More marks for a missing value, as in `[-9]`, or by column, as in `{glucose: [0]}`."""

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
    """The character between cells. By default it is found from the file."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default it is found from the file."""
    header: bool = True
    """Whether a row names the columns. If not, they are numbered from 1."""
    encoding: str = "utf-8-sig"
    """The file's encoding. The default is UTF-8, with or without a byte-order mark."""


class HubOptions(TableOptions):
    """Also which part of a Hugging Face dataset to take."""

    subset: str | None = None
    """The name of the dataset's configuration, for `load_dataset`."""
    revision: str | None = None
    """The version of the dataset, for `load_dataset`."""
    split: str = "train"
    """The split to train on."""
    test_split: str | None = None
    """The split to test on: by default test, or else validation. A validation split beside a test
    split is unused."""


class TextOptions(Arguments):
    """How text becomes blocks of tokens, and which files have it."""

    tokenizer: str = "bytes"
    """A name or a folder for `AutoTokenizer`. A pretrained model needs its own to be named.

    The default has the 256 bytes of UTF-8, and one token for a document's end.
    """
    length: Annotated[int, Field(ge=2, le=2**20)] | None = None
    """The tokens in a block, by default 128."""
    include: Names = []
    """Patterns for the files or subfolders to read, by name or by path within the folder. By
    default all are read."""
    exclude: Names = []
    """Patterns for those to leave out."""
    encoding: str = "utf-8-sig"
    """The files' encoding. A file that isn't text in it is refused."""
