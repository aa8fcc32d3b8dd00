"""Fingerprints of a module's top-level statements, which comments and layout don't change."""

import ast
import hashlib
from collections.abc import Mapping
from functools import lru_cache


def hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@lru_cache(maxsize=1024)
class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _body(source: bytes) -> list[ast.stmt]:
    try:
        return [*_WithoutDocstrings().visit(ast.parse(source)).body]
    except (SyntaxError, ValueError):  # a compiled module, or a method's indented source
        return []


@lru_cache(maxsize=1024)
def by_name(source: bytes) -> dict[str, str]:
    """Fingerprints a module's top-level statements, by the names that they define or change."""
    texts: dict[str, list[str]] = {}
    for statement in _body(source):
        for name in _bound(statement):
            texts.setdefault(name, []).append(ast.unparse(statement))
    return {name: hashed(text) for name, text in texts.items()}


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
        return set()
    stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {name for node in stored if (name := _root(node))}


def _root(node: ast.AST) -> str | None:
    """Returns the `a` of `a.b[c]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


@lru_cache(maxsize=1024)
def _if_patch(source: bytes) -> str | None:
    body = _body(source)
    imports = (each for each in body if isinstance(each, ast.Import | ast.ImportFrom))
    imported = {(a.asname or a.name).partition(".")[0] for each in imports for a in each.names}
    assigned = (t for each in body if isinstance(each, ast.Assign) for t in each.targets)
    patched = any(isinstance(t, ast.Attribute) and _root(t) in imported for t in assigned)
    return "\n".join(map(ast.unparse, body)) if patched else None


def patches(sources: Mapping[str, bytes]) -> dict[str, str]:
    """Fingerprints the modules that set an attribute of something imported, and so may alter it."""
    return {name: hashed(text) for name, source in sources.items() if (text := _if_patch(source))}
