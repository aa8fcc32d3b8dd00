"""A cached property that a thread may pass the baton in."""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's holds one lock for all of a class's instances, which would deadlock."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()
