"""Importing torch quickly, in a process that is auxfed's own."""

import gc
import sys
from importlib import import_module


def import_for_good(module: str) -> None:
    """Imports it, and spares the garbage collector all that there is so far.

    Going through torch's objects would take a second during a run, and another at its exit.
    """
    if module not in sys.modules:
        gc.disable()
        try:
            import_module(module)
        finally:
            gc.freeze()
            gc.enable()
