"""What a run keeps of its data, so that a later reader or partition gives it the same examples."""

from dataclasses import dataclass, field

from auxfed_client.data.examples import Encoding


@dataclass(frozen=True)
class StoredData:
    """How a run read its data and divided it."""

    encoding: Encoding = field(default_factory=Encoding)
