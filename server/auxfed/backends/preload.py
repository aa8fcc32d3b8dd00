"""A private Ray's worker imports this as it starts, before it is asked to be an actor."""

from auxfed_common.imports import import_for_good

import_for_good("auxfed.backends.actor")
