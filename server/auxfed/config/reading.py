"""YAML files and `key.path=value` overrides, read into plain dictionaries."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from auxfed_common.errors import InputError, reading
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import is_hub_name

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000

PATH_KEYS = (
    *("code", "data.path", "data.test_path", "partition.path", "model.weights", "system.trace"),
    *("topology.path", "monitor.tls_certificate", "monitor.tls_key"),
)
_PATTERN_KEYS = ("model.personal", "local.no_decay", "data.args.include", "data.args.exclude")
_SHORT_FOR = {"topology": "kind", "aggregation.secure": "enabled"}
"""A bare value of these sections sets this key, and leaves their others."""


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys and deep nesting."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} sets {key.value} again")
                seen.add(str(key.value))
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _check_expansion(node)
        return super().construct_document(node)


# YAML 1.1 takes 1e-3 for text, 010 for eight, 1:30 for ninety and 2024-01-01 for a date. Readers
# of YAML 1.2 mend the first three, but take `off` for text, which `args` would pass on as true.
_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if not rule[0].endswith((":int", ":timestamp"))]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in {
    "int": r"[-+]?[0-9][0-9_]*$",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$",
}.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_kind}", re.compile(_pattern), "-+.0123456789"
    )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader`, or any reader of YAML 1.1, would take for something else."""

    yaml_implicit_resolvers = {
        first: rules + yaml.SafeDumper.yaml_implicit_resolvers.get(first, [])
        for first, rules in _Loader.yaml_implicit_resolvers.items()
    }


def as_yaml(values: dict[str, Any]) -> str:
    """Returns the text of a file that `read_yaml` reads as these values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_expansion(root: yaml.Node) -> None:
    """Refuses a few aliases that stand for billions of values, or for themselves."""
    pending = [(root, 1)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
    raise ValueError(f"it holds more than {MAX_VALUES:,} values")


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: an experiment file may hold at most {MAX_BYTES // 1024} KiB")
    with reading(path), path.open("rb") as file:
        values = yaml.load(file, _Loader)
    if values is not None and not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of `key: value`, such as `rounds: 10`")
    return values or {}


def read_experiment(path: str | Path) -> dict[str, Any]:
    """Returns a file's values, with its paths and its code starting from its folder."""
    path = Path(path).absolute()
    return anchor_paths({"code": ".", **read_yaml(path)}, path.parent)


def is_mark(key: str, text: str) -> bool:
    """Returns whether this sets a CSV's mark, such as `,` or `|`, which YAML reads as syntax."""
    return key in ("data.args.decimal", "data.args.separator") and text in (",", "|", " ", "\t")


def parse_value(key: str, text: str) -> Any:
    if is_mark(key, text):
        return text
    if key in PATH_KEYS and text not in ("", "null") and text[0] not in "'\"":
        return text  # a path may hold " #" or ": ", or look like a number
    if key in _PATTERN_KEYS and "'" not in text and '"' not in text:
        text = re.sub(r"(^|[\[, ])(\*[^,\]]*)", r"\1'\2'", text)  # to YAML, *.bias is an alias
    with reading(f"{key}={text}"):
        return yaml.load(text, _Loader)


def split_override(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{override!r} isn't an override. Write key.path=value")
    return key.strip(), text


def parse_overrides(overrides: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    return {key: parse_value(key, text) for key, text in map(split_override, overrides)}


def apply_overrides(
    values: dict[str, Any], overrides: Mapping[str, Any] | Iterable[str]
) -> dict[str, Any]:
    values = copy.deepcopy(values)
    for key, value in parse_overrides(overrides).items():
        *sections, last = key.split(".")
        if len(sections) >= MAX_DEPTH:
            raise InputError(f"{key}: it is nested more than {MAX_DEPTH} deep")
        place = values
        for section in sections:
            inner = place.get(section)
            has_kind = section in ("schedule", "topology") or sections[0] == "compression"
            if has_kind and isinstance(inner, str):
                inner = {"kind": inner}
            if section == "secure" and isinstance(inner, bool):
                inner = {"enabled": inner}
            if inner is not None and not isinstance(inner, dict):
                raise InputError(f"{key}: {section} is a single value, with no keys of its own")
            place[section] = place = dict(inner or {})  # a copy: an alias may share the section
        if (
            key in _SHORT_FOR
            and isinstance(value, str | bool)
            and isinstance(place.get(last), dict)
        ):
            value = place[last] | {_SHORT_FOR[key]: value}
        place[last] = value
    return values


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each `key.path` with its value."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes relative paths start from `folder`. Names on Hugging Face's hub stay as they are."""
    texts = {key: value for key, value in flatten(values) if isinstance(value, str)}
    source = texts.get("data.source", "").lower()
    named = {"data.path"} if source == "huggingface" else set()
    named |= set() if is_reference(source) else {"data.args.tokenizer"}
    named |= {"model.args.pretrained"} if texts.get("model.name") == "causal_lm" else set()
    if texts.get("data.args.tokenizer") == "bytes":
        del texts["data.args.tokenizer"]
    anchored = {
        key: os.path.normpath(folder.resolve() / Path(text).expanduser())
        for key, text in texts.items()
        if (not is_hub_name(text, folder) if key in named else key in PATH_KEYS)
    }
    return apply_overrides(values, anchored)
