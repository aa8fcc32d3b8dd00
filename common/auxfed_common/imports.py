"""Importing torch quickly, and the packages that only some runs need."""

import gc
import sys
from importlib import import_module
from typing import Any

from auxfed_common.errors import InputError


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


def optional(package: str, needed_by: str, extra: str) -> Any:
    """Imports a package of one of auxfed's extras, or says how to install it."""
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise InputError(f"{needed_by} needs the extra `{extra}`: pip install {package}") from None
