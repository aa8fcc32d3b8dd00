"""An app's modules, of which the server and the clients each have a copy.

In Flower the two sides are separate processes. So here too, neither sees the other's globals, and a
result doesn't depend on whether the clients run in the coordinator's process.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from auxfed.flower.project import SERIES
from auxfed_common.errors import OUR_PACKAGES, InputError

Component = TypeVar("Component")


class Imports:
    """One side's copy of the modules in an app's folder, which must be on `sys.path`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._modules = folder, dict[str, ModuleType]()
        self._names = {entry.stem for entry in folder.iterdir()} - {*OUR_PACKAGES}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Puts this copy in `sys.modules` for a while, in place of any other."""
        others = self._take()
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            self._modules = self._take()
            sys.modules.update(others)

    def forget(self) -> None:
        """Has the active copy imported anew."""
        self._take()

    def loaded(self) -> dict[str, ModuleType]:
        """Returns the modules of the active copy."""
        tops = [name for name in self._names & sys.modules.keys() if self._has(sys.modules[name])]
        prefixes = tuple(f"{name}." for name in tops)
        inner = [name for name in [*sys.modules] if name.startswith(prefixes)]
        return {name: sys.modules[name] for name in (*tops, *inner)}

    def load(self, reference: str, kind: type[Component]) -> Component:
        """Returns the `module:attribute` of the active copy."""
        module, _, attributes = reference.partition(":")
        what = f'{kind.__name__.lower()} = "{reference}"'
        try:
            found = import_module(module)
        except (Exception, SystemExit) as error:
            raise InputError(f"{what} can't be imported: {self._cause(error, module)}") from None
        try:
            component = reduce(getattr, attributes.split("."), found)
        except AttributeError as error:
            raise InputError(f"{what}: {error}") from None
        if not isinstance(component, kind):
            raise InputError(f"{what} is a {type(component).__name__}, and not a {kind.__name__}")
        return component

    def _cause(self, error: BaseException, module: str) -> str:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if f"{module}.".startswith(f"{missing}."):
            return f"there is no module {missing!r} in {self.folder}, and none is installed"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(self.folder)]
        lines = [*traceback.format_exception_only(error), *traceback.format_list(own)]
        if isinstance(error, ImportError) and f"{error.name}.".startswith("flwr."):
            lines.append(f"The app was written for another version of Flower than {SERIES}.")
        elif missing:
            lines.append("auxfed installs nothing, so install the app's dependencies first.")
        return "".join(lines).rstrip()

    def _has(self, module: ModuleType) -> bool:
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
        return any(Path(place).parent == self.folder for place in places)

    def _take(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self.loaded()}
