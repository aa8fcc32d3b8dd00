"""Refuses a user's class that has a misspelt hook, which would never be called."""

import difflib
import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType

from aux_opt import Channel, Costs, Probe
from auxfed_common.errors import InputError

_ORDINARY = ("step", "cost", "probes", "descent", "channel", "scales", "rounds")
"""Close to our names, and yet common for a number that a class keeps for itself."""


def refuse_misspellings(key: str, own: object, base: type) -> None:
    """Refuses a name that is close to one of `base`'s, unless the class's own code reads it."""
    classes = [kind for kind in type(own).__mro__ if not kind.__module__.startswith("aux_opt.")]
    classes = [kind for kind in classes if kind not in base.__mro__]
    members = {name: v for owner in (*classes[::-1], own) for name, v in vars(owner).items()}
    read = names_read(classes)
    ours = [name for name in vars(base) if name not in {*members, "context"} and name[0] != "_"]
    for name in sorted(members.keys() - vars(base).keys() - read):
        value = members[name]
        if name[0] == "_" or (name in _ORDINARY and not _is_declaration(value)):
            continue
        is_method = inspect.isfunction(value)
        alike = [each for each in ours if callable(getattr(base, each)) == is_method]
        cutoff = 0.8 if is_method or _is_declaration(value) else 0.85
        if meant := difflib.get_close_matches(name.lower(), alike, n=1, cutoff=cutoff):
            raise InputError(
                f"{key}: {type(own).__name__} has {name}, which nothing would use. Did you mean "
                f"{meant[0]}? If not, start its name with an underscore"
            )


def names_read(classes: Iterable[object]) -> set[str]:
    """Returns the attributes that these classes' own code reads."""
    return {name for kind in classes for each in vars(kind).values() for name in _read_by(each)}


def _is_declaration(value: object) -> bool:
    values = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(each, Probe | Costs | Channel) for each in values)


def _read_by(member: object) -> Iterator[str]:
    """Yields the attributes that a method or a property reads, and the strings in its code."""
    for holder in ("fget", "func", "__func__"):
        member = getattr(member, holder, member)
    code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else member
    if isinstance(code, CodeType):
        for instruction in dis.get_instructions(code):
            if isinstance(instruction.argval, CodeType):
                yield from _read_by(instruction.argval)
            elif instruction.opname.startswith("LOAD") and isinstance(instruction.argval, str):
                yield instruction.argval
