"""What a run keeps of its data, so that a later reader or partition gives it the same examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from auxfed_client.data.arrays import Array
from auxfed_client.data.examples import Encoding
from auxfed_client.data.readers import Readers


@dataclass(frozen=True)
class StoredData:
    """How a run read its data and divided it."""

    encoding: Encoding = field(default_factory=Encoding)
    choices: Mapping[str, Array] = field(default_factory=dict)
    """The arrays of its `Choices`: who holds what, what is held out, and what fills the gaps."""
    readers: Readers = field(default_factory=Readers)

    def inherited(self) -> "StoredData":
        """Returns what a new run needs to read its data as this one did, and so to compare."""
        return StoredData(readers=replace(self.readers, guarded=True))
