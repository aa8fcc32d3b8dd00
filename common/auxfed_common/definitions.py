"""Which of the definitions in the user's modules a name depends on, and their fingerprints.

A sweep uses them to tell which arms an edit concerns. Where the source leaves any doubt, a
definition counts.
"""

import ast
import hashlib
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

_EFFECTS = ""
"""The name of a module's statements that run for their effect."""
_REFLECTION = re.compile(
    r"globals|eval|exec|__import__|sys\.modules|(.*\.)?(import_module|__subclasses__)"
)
"""Code that has one of these may reach any definition."""
_LOOKUPS = {"getattr", "vars", "getmembers"}


class Name(NamedTuple):
    module: str
    name: str


class Definitions:
    """The top-level statements of some modules, by the names that they bind."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self._modules = {module: _parsed(source) for module, source in sources.items()}

    def effects(self) -> dict[str, str]:
        """Returns a fingerprint of what each module does on import, which may concern any run."""
        return {module: parsed.fingerprint(_EFFECTS) for module, parsed in self._modules.items()}

    def fingerprints(self, roots: Iterable[Name]) -> dict[str, str]:
        """Returns a fingerprint of each definition that the roots may depend on."""
        pending = [name for root in roots for name in self._rooted(root)]
        scope = self._imported_by({name.module for name in pending})
        pending += [Name(module, _EFFECTS) for module in scope]
        found: set[Name] = set()
        while pending:
            name = pending.pop()
            if name not in found and name.name in self._modules[name.module].statements:
                found.add(name)
                for statement in self._modules[name.module].statements[name.name]:
                    pending += self._used(name.module, statement, scope)
        each = ((m, name, self._modules[m].fingerprint(name)) for m, name in sorted(found) if name)
        return {f"{module}:{name}": fingerprint for module, name, fingerprint in each}

    def _named(self, modules: Iterable[str], names: Container[str] | None = None) -> list[Name]:
        """Returns these modules' definitions of these names, or all of them."""
        every = (Name(m, name) for m in modules for name in self._modules[m].statements)
        return [name for name in every if names is None or name.name in names]

    def _rooted(self, root: Name) -> list[Name]:
        if root.module == "__main__":  # its source comes in pieces
            own = f"__main__.{root.name}."
            return self._named(m for m in self._modules if f"{m}.".startswith(own))
        module = [root.module] if root.module in self._modules else []
        return self._named(module, {root.name}) or self._named(module)

    def _imported_by(self, modules: set[str]) -> set[str]:
        """Returns the modules, with all that they may import. A script may import any."""
        if any(module.startswith("__main__.") for module in modules):
            return {*self._modules}
        words = {word for module in modules for word in self._modules[module].imports}
        more = {m for m in self._modules if m.rpartition(".")[2] in words} - modules
        return self._imported_by(modules | more) if more else modules

    def _used(self, module: str, statement: ast.stmt, scope: set[str]) -> Iterator[Name]:
        anywhere: set[str] = set()
        for node in ast.walk(statement):
            match node:
                case ast.Name() | ast.Attribute() if _REFLECTION.fullmatch(ast.unparse(node)):
                    yield from self._named(self._modules)
                case ast.Call(ast.Name(id=name) | ast.Attribute(attr=name), [first, *_]) if (
                    name in _LOOKUPS and self._may_be_module(module, first)
                ):
                    yield from self._named(scope)
                case ast.Name(id=name) if module.startswith("__main__."):
                    anywhere.add(name)
                case ast.Name(id=name):
                    yield Name(module, name)
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                    anywhere.add(name)
                case ast.ImportFrom(module=source, names=aliases):
                    inside = (m for m in scope if not source or f".{m}".endswith(f".{source}"))
                    names = {alias.name for alias in aliases}
                    yield from self._named(inside, None if "*" in names else names)
        yield from self._named(scope, anywhere)

    def _may_be_module(self, module: str, node: ast.expr) -> bool:
        name = ast.unparse(node)
        imports = self._modules[module].statements.get(name, ())
        aliases = (alias.name for each in imports for alias in getattr(each, "names", ()))
        words = {each.rpartition(".")[2] for each in (name, *aliases)}
        return any(each.rpartition(".")[2] in words for each in self._modules)


@dataclass(frozen=True)
class _Module:
    statements: dict[str, list[ast.stmt]]
    """By the name that they bind."""
    imports: set[str]
    """Every part of every name in an import."""
    _fingerprints: dict[str, str] = field(default_factory=dict)

    def fingerprint(self, name: str) -> str:
        if name not in self._fingerprints:
            text = "\n".join(map(ast.unparse, self.statements[name])).encode(errors="replace")
            self._fingerprints[name] = hashlib.sha256(text).hexdigest()[:16]
        return self._fingerprints[name]


@lru_cache(maxsize=1024)
def _parsed(source: bytes) -> _Module:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled module, or a method's indented source
        tree = ast.Module([ast.Expr(ast.Constant(source))], [])
    module = _Module({_EFFECTS: []}, set())
    for statement in tree.body:
        for name in _bound(statement):
            module.statements.setdefault(name, []).append(statement)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            module.imports.update(".".join(names).split("."))
    return module


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names that two sets of fingerprints share, and differ in."""
    return [name for name, value in before.items() if now.get(name, value) != value]


def first_edit(was: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Names a change between two runs' fingerprints, in the code that those runs depend on."""
    modules = edited(was["code"], now["code"])
    if not modules or was["definitions"] is None or now["definitions"] is None:
        return f"module {modules[0]}" if modules else None
    for key, before in was["definitions"].items():
        for name in edited(before, now["definitions"].get(key, {})):
            return f"{key} ({name})"
    return None


def _bound(statement: ast.stmt) -> list[str]:
    """Returns the names that a statement binds, or else that it runs for its effect."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            plain = all(map(_is_plain_decorator, statement.decorator_list))
            return [statement.name, *([] if plain else [_EFFECTS])]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            names = [(alias.asname or alias.name).partition(".")[0] for alias in aliases]
            return [_EFFECTS] if "*" in names else names
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Expr(value=ast.Constant(value=str())):
            return []
        case ast.If(test=test) if ast.unparse(test) == "__name__ == '__main__'":
            return [_EFFECTS] if statement.orelse else []
    return [_EFFECTS]


def _is_plain_decorator(decorator: ast.expr) -> bool:
    """Returns whether it is known not to put what it decorates in a registry."""
    name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
    return name.rpartition(".")[2] in ("dataclass", "no_grad", "cache", "lru_cache")
