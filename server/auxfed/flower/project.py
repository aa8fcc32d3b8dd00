"""An app's pyproject.toml, and the command line's changes to its run config."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from auxfed.config.flower import SECTIONS
from auxfed.config.grid import Grid, parse_grid
from auxfed.config.reading import flatten, split_override
from auxfed_common.errors import InputError, reading, suggestion

SERIES = "1.42"
_FILE = "pyproject.toml"
_QUOTED_OR_BARE = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)')\s*(?:,|\Z)|([^,]*)(?:,|\Z)""")


def check_flower() -> None:
    """Refuses a Flower other than the series whose private names are used here."""
    advice = f"pip install 'flwr=={SERIES}.*'"
    try:
        installed = version("flwr")
    except PackageNotFoundError:
        raise InputError(f"A Flower app needs the extra `flower`: {advice}") from None
    if not f"{installed}.".startswith(f"{SERIES}."):
        raise InputError(f"Flower {installed} is installed, and auxfed runs {SERIES}: {advice}")


@dataclass(frozen=True)
class Project:
    """What an app declares."""

    folder: Path
    name: str
    server: str
    client: str
    config: dict[str, Any]
    """Its run config, by dotted keys."""

    @classmethod
    def read(cls, app: Path) -> "Project":
        """Reads an app's folder, or its pyproject.toml."""
        file = app.expanduser().absolute()
        file = file if file.name == _FILE else file / _FILE
        if not file.is_file():
            raise InputError(f"{app}: this is not a Flower app's folder, as it has no {_FILE}")
        with reading(file):
            values = dict(flatten(tomllib.loads(file.read_text("utf-8-sig"))))
        components = []
        for name in ("serverapp", "clientapp"):
            reference = values.get(f"tool.flwr.app.components.{name}")
            if not isinstance(reference, str) or not all(reference.partition(":")):
                raise InputError(
                    f'{file}: [tool.flwr.app.components] needs {name} = "module:attribute"'
                )
            components.append(reference)
        prefix, config = "tool.flwr.app.config.", {}
        for key, value in values.items():
            if key.startswith(prefix) and value != {}:
                if not isinstance(value, bool | int | float | str):
                    raise InputError(f"{file}: {key} must be a number, text, true or false")
                config[key.removeprefix(prefix)] = value
        folder, (server, client) = file.parent.resolve(), components
        return cls(folder, str(values.get("project.name", folder.name)), server, client, config)

    def parse(self, overrides: Iterable[str]) -> tuple[Grid, Grid]:
        """Returns the values to try for keys of the run config, and for auxfed's own keys."""
        config, own = {}, []
        for override in overrides:
            key, text = split_override(override)
            if key in self.config:
                config[key] = _values(key, text, self.config[key])
            elif key.partition(".")[0] in SECTIONS:
                own.append(override)
            elif key in ("seed", "clients"):
                raise InputError(f"{key}: the app's run config has no such key. Write --{key}")
            else:
                known = suggestion(key, self.config) if self.config else ""
                raise InputError(f"{key}: the app's run config has no such key. {known}".strip())
        return config, parse_grid(own)


def _values(key: str, text: str, default: Any) -> list[Any]:
    """Reads values between commas, as the kind of thing that the app's own value is."""
    if isinstance(default, str):
        matches = [found for found in _QUOTED_OR_BARE.finditer(text) if found[0]]
        bare = [found[3] for found in matches if found[3] is not None]
        if len(matches) > 1 and bare and "," in default:
            raise InputError(
                f"{key}: commas separate the values of a sweep, and the app's own value has one. "
                f"""Quote each value, as in '{key}="{text}"'"""
            )
        return [found[found.lastindex or 0] for found in matches] or [""]
    values = parse_grid([f"{key}={text}"])[key]
    if isinstance(default, bool):
        expected, fit = "true or false", all(type(value) is bool for value in values)
    else:
        values = [float(value) if value in ("inf", "-inf") else value for value in values]
        expected, fit = "a number", all(type(value) in (int, float) for value in values)
    if not fit:
        raise InputError(f"{key}: expected {expected}, not {text!r}")
    return [*map(float, values)] if isinstance(default, float) else values
