"""The user's own modules: importing them by `module:name`, and carrying them to other nodes."""

import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from auxfed_common.errors import OUR_PACKAGES, InputError, suggestion, user_errors

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = sysconfig.get_path("stdlib")
_VERSIONED = (*OUR_PACKAGES, "torch", "torchvision", "__main__", "__mp_main__")
"""Their files aren't the user's. A script that calls simulate may be edited to call resume."""

named_in_main: dict[str, Callable[..., Any]] = {}
"""What references have found in the main script or notebook. A worker is sent the driver's."""
sent_from_main: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Reference:
    """A `module:name` of the user's, with the key that named it. It is imported where used."""

    key: str
    target: str
    args: Mapping[str, Any] = field(default_factory=dict)

    def load(self) -> Callable[..., Any]:
        module_name, _, name = self.target.partition(":")
        if not all(part.isidentifier() for part in (*module_name.split("."), name)):
            raise InputError(f"{self.key}: {self.target!r} must look like module:name")
        if module_name == "__main__" and name in sent_from_main:
            return sent_from_main[name]
        with user_errors(f"while importing {module_name} for {self.key}"):
            try:
                module = importlib.import_module(module_name)
            except ModuleNotFoundError as error:
                if not f"{module_name}.".startswith(f"{error.name}."):
                    raise  # the module exists, and something that it imports doesn't
                raise InputError(
                    f"{self.key}: there is no module {module_name!r} in {sys.path[0]}, "
                    "and none is installed"
                ) from None
        found: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(found):
            known = [key for key, value in vars(module).items() if callable(value)]
            raise InputError(
                f"{self.key}: {getattr(module, '__file__', module_name)} has no function or class "
                f"{name!r}. {suggestion(name, known) if known else ''}"
            )
        if module_name == "__main__":
            named_in_main[name] = found
        return found

    def __call__(self) -> Any:
        """Calls the function with `args`."""
        function = self.load()
        check_arguments(self.key, function, self.args)
        with user_errors(f"by {self.target}"):
            return function(**self.args)


def check_arguments(key: str, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(**args)
    except TypeError as error:
        raise InputError(f"{key.partition('.')[0]}.args: {error}") from None


def _loaded_files() -> dict[str, str]:
    """Returns the file of each loaded module that has one, by name."""
    modules = list(sys.modules.items())
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in modules}
    return {name: file for name, file in files.items() if isinstance(file, str)}


def imported_from(folder: Path) -> dict[str, Path]:
    """Returns the files of the loaded modules that were found in `folder`, by module name."""
    found, inside = {}, str(folder / "_")[:-1]
    for name, file in _loaded_files().items():
        if file.startswith(inside) and (top := name.partition(".")[0]) not in OUR_PACKAGES:
            home = inside + top
            if file == f"{home}.py" or file.startswith((f"{home}/", f"{home}\\")):
                found[name] = Path(file)
    return found


def _kinds(used: Iterable[object]) -> set[Any]:
    return {e if inspect.isroutine(e) or inspect.isclass(e) else type(e) for e in used}


def defining(used: Iterable[object]) -> frozenset[str]:
    """Returns the modules that define these classes, functions and instances."""
    return frozenset(getattr(kind, "__module__", None) or "" for kind in _kinds(used))


def is_users(name: str, defining: Collection[str] = ()) -> bool:
    """Returns whether a module is the main script, isn't installed, or is among the `defining`."""
    top = name.partition(".")[0]
    if top in _VERSIONED:
        return top == "__main__"
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name not in sys.modules and (top == name or is_users(top)):
        with suppress(ImportError, ValueError, AttributeError):
            file = (spec := importlib.util.find_spec(name)) and spec.has_location and spec.origin
    if not isinstance(file, str):
        return False
    installed = any(folder in file for folder in _INSTALLED)
    return name in defining if installed else not file.startswith(_STANDARD)


def sources(used: Iterable[object]) -> dict[str, bytes]:
    """Returns the source of the user's code that is loaded, by name, wherever it lies.

    That is every module that isn't installed, and the installed ones that define these classes,
    functions and instances. Of the main script, it is only their definitions.
    """
    kinds, found = _kinds(used), {}
    modules = defining(kinds)
    for name, file in _loaded_files().items():
        if name != "__main__" and is_users(name, modules):
            with suppress(OSError):  # a module may have no real file
                found[name] = Path(file).read_bytes()
    for kind in kinds:
        if getattr(kind, "__module__", None) == "__main__" and kind.__name__ != "<lambda>":
            # A notebook keeps the source of a class's methods, but not of the class.
            for part in (kind, *filter(inspect.isfunction, vars(kind).values())):
                with suppress(OSError, TypeError):  # a console keeps no source
                    found[f"__main__.{part.__qualname__}"] = inspect.getsource(part).encode()
    return found


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Lets `folder` be imported from, then forgets the modules that came from it.

    Another experiment's model.py, or this one's after an edit, is then read afresh.
    """
    already_loaded = set(sys.modules)
    on_path = str(folder) in sys.path or ("" in sys.path and folder == Path.cwd())
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        named_in_main.clear()
        if not on_path:  # otherwise the caller may go on to use those modules
            for name in imported_from(folder):
                for loaded in {name, name.partition(".")[0]} - already_loaded:
                    sys.modules.pop(loaded, None)


class Bundle(NamedTuple):
    """The user's code as it was at one moment, which later edits don't reach."""

    folder: Path
    files: dict[str, bytes]
    """By relative path."""


def bundle(folder: Path) -> Bundle:
    """Returns the modules in `folder`, and the packages there that are in use."""
    packages = {path.relative_to(folder).parts[0] for path in imported_from(folder).values()}
    files = [*folder.glob("*.py"), *(f for p in packages for f in (folder / p).rglob("*.py"))]
    read = {f.relative_to(folder).as_posix(): f.read_bytes() for f in files if f.is_file()}
    return Bundle(folder, read)


def unbundle(code: Bundle, folder: Path) -> None:
    """Writes a bundle into `folder`, with links to any other files that lay beside its modules."""
    for name, content in code.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    for inner in {parent for name in code.files for parent in Path(name).parents}:
        for entry in (code.folder / inner).glob("*"):
            if entry.name != "__pycache__":
                with suppress(OSError):  # the bundle has it, or this system makes no links
                    (folder / inner / entry.name).symlink_to(entry)
