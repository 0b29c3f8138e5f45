"""Values typed by the fields of a dataclass: the options of components, and ops' attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NewType, Union, get_args, get_origin, get_type_hints

import numpy as np

from qir.errors import unknown
from qir.source import Mistake, brief

Size = NewType("Size", int)  # of an option that counts bytes, and may be given with a unit

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *(?:([kmg])i?)?b?", re.IGNORECASE)
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}  # as the data sheets of memories mean them
_WHOLE = re.compile(r"[+-]?[0-9_]{1,30}")
_CONSTANTS = {"true": True, "false": False, "none": None}
_NOUNS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    NoneType: "none",
}
_NOUNS[Size] = "a number of bytes, such as 65536, 64k or 1.5M"


class Word(str):
    """Unquoted text, which means whatever the type that is wanted makes of it."""

    def literal(self) -> Any:
        if self.lower() in _CONSTANTS:
            return _CONSTANTS[self.lower()]
        with suppress(ValueError):
            return int(self) if _WHOLE.fullmatch(self) else float(self)
        return str(self)


@dataclass(frozen=True)
class Option:
    name: str
    hint: Any
    default: Any  # `dataclasses.MISSING` if the option is required
    help: str
    kind: str | None  # for text that names a component of this kind, or is a "pipeline"


def options_of(thing: object) -> Mapping[str, Option]:
    """The options of a dataclass, or of an instance of one."""
    return _options(thing if isinstance(thing, type) else type(thing))


@cache
def _options(cls: type) -> Mapping[str, Option]:
    hints = get_type_hints(cls)
    return {
        f.name: Option(
            f.name,
            hints[f.name],
            f.default if f.default_factory is MISSING else f.default_factory(),
            f.metadata.get("help", ""),
            f.metadata.get("kind"),
        )
        for f in fields(cls)
        if f.init
    }


def require_all(cls: Any, given: Mapping[str, Any]) -> None:
    for name, option in options_of(cls).items():
        if option.default is MISSING and name not in given:
            raise Mistake(f"{cls.name} needs {name}=, which is {describe(option.hint)}")


def describe(hint: Any) -> str:
    """A type, in words."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(describe, arguments))
    if choices := _choices(hint):
        return "one of " + ", ".join(choices)
    if origin in (tuple, list, Sequence):
        count = f"{len(arguments)} items" if _is_fixed(hint) else "items"
        return f"a list of {count}, each {describe(arguments[0])}"
    if origin is np.ndarray:
        return "an array of " + ("whole numbers" if _element(hint).kind == "i" else "numbers")
    return _NOUNS.get(hint, "a path" if hint is Path else "text")


def coerce(value: Any, hint: Any, what: str) -> Any:
    """`value` as the type `hint`. `what` names it in the `Mistake` that is raised otherwise."""
    try:
        return _convert(value, hint)
    except (TypeError, ValueError, OverflowError):
        if (choices := _choices(hint)) and isinstance(value, str):
            raise Mistake(unknown(what, str(value), choices)) from None
        raise Mistake(f"{what} must be {describe(hint)}, not {brief(value)}") from None


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        # Any word is text, so that comes last.
        for member in sorted(arguments, key=lambda member: member in (str, Path)):
            with suppress(TypeError, ValueError):
                return _convert(value, member)
        raise TypeError
    if origin in (tuple, list, Sequence):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        items = items if isinstance(items, list | tuple) else [items]
        hints = arguments if _is_fixed(hint) else arguments[:1] * len(items)
        return tuple(_convert(item, each) for item, each in zip(items, hints, strict=True))
    if hint is Size:
        if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())):
            number, unit = size.groups("")
            return int(Fraction(number) * _UNITS[unit.lower()]) if unit else int(number)
        hint = int
    if hint in (str, Path):
        if not isinstance(value, str | Path):
            raise TypeError
        return hint(value)
    if choices := _choices(hint):
        spelled = str(value).lower() if isinstance(value, bool) else str(value)
        if spelled not in choices:
            raise ValueError
        return choices[spelled]
    if isinstance(value, list) and hint is Any:
        return tuple(_convert(item, Any) for item in value)
    value = value.literal() if isinstance(value, Word) else value
    if origin is np.ndarray:
        return _array(np.asarray(value), hint)
    if hint not in _NOUNS:
        return value
    value = value.item() if isinstance(value, np.generic) else value
    if hint is float and type(value) is int:
        return float(value)
    if type(value) is not hint or value != value:
        raise TypeError
    return value


def _array(array: Any, hint: Any) -> Any:
    element = _element(hint)
    if array.dtype.kind not in "biuf":
        raise TypeError
    with np.errstate(all="ignore"):
        converted = array if element.kind == "O" else array.astype(element, copy=False)
    if element.kind in "biu" and not np.array_equal(converted, array):
        raise ValueError
    return converted


def _element(hint: Any) -> np.dtype[Any]:
    (element,) = get_args(get_args(hint)[1])
    return np.dtype(object if element is Any else element)


def _is_fixed(hint: Any) -> bool:
    return get_origin(hint) is tuple and ... not in get_args(hint)


def _choices(hint: Any) -> dict[str, Any]:
    if get_origin(hint) is Literal:
        return {str(c).lower() if isinstance(c, bool) else str(c): c for c in get_args(hint)}
    if isinstance(hint, type) and issubclass(hint, Enum):
        return {str(member.value): member for member in hint}
    return {}
