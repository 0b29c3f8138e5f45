"""Writing C: types, literals, statements and constant arrays."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qir.ir import Array, Bounds, DType, collapsed
from qir_backends.c.position import Position

CONTENT_NAME = re.compile(r"\b[a-z]+_[0-9a-f]{12}\b")  # what `content_name` gives


def c_type(dtype: np.dtype[Any]) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype.name, f"{dtype.name}_t")


def arithmetic_type(*bounds: Bounds) -> str:
    """The type in which to compute within `bounds`."""
    return "int32_t" if max(b.signed_bits for b in bounds) <= 32 else "int64_t"


def promoted(element: str, dtype: np.dtype[Any]) -> str:
    """An element of an array, as an operand that C computes with as a signed number. It would not
    for `uint32_t`, nor for `uint16_t` where `int` has 16 bits."""
    return {"uint16": "(int32_t)", "uint32": "(int64_t)"}.get(dtype.name, "") + element


def narrowed(array: ArrayLike) -> Array:
    """Integers in the narrowest type that holds them."""
    array = np.asarray(array)
    return array.astype(DType.holding(int(array.min()), int(array.max())).storage)


def wrapped(array: ArrayLike, bits: int = 32) -> Array:
    """Integers of any size, modulo `2**bits`, as signed ones."""
    exact = np.asarray(array)
    if exact.dtype == object:
        exact = np.asarray(exact % 2**64, np.uint64)
    return exact.astype(f"i{bits // 8}")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def literal(value: int) -> str:
    if value in (-(2**31), -(2**63)):  # their magnitudes do not fit their types
        return f"({value + 1} - 1)"
    return f"({value})" if value < 0 else str(value)


def identifier(name: str) -> str:
    """`name` as the start of a C identifier."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    word = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def content_name(stem: str, lines: Iterable[str]) -> str:
    """A name for a helper function, which equal ones share."""
    digest = hashlib.sha1("\n".join(lines).encode(), usedforsecurity=False)
    return f"{stem}_{digest.hexdigest()[:12]}"


def comment(text: str) -> str:
    """A comment of one line that `text` cannot end, nest or turn into a trigraph."""
    return "/* " + re.sub(r"(?<=[*?])(?=[/?])|(?<=/)(?=\*)", " ", json.dumps(text)[1:-1]) + " */"


def string(text: str) -> str:
    """A string literal of the UTF-8 bytes of `text`."""
    plain = re.compile(rb"[\w .:/+-]")
    codes = text.encode(errors="replace")
    return '"' + "".join(chr(b) if plain.match(bytes([b])) else f"\\{b:03o}" for b in codes) + '"'


@dataclass
class Unit:
    """What the functions of one C file share."""

    constants: dict[str, Array] = field(default_factory=dict)
    helpers: dict[str, None] = field(default_factory=dict)  # definitions, in order of first use
    names: dict[tuple[str, bytes], str] = field(default_factory=dict)  # of constants, by content
    longest: int = 0  # of the constants, in the elements or bits that an `int` counts


class Code:
    """The statements of one function, and a count of the constants that it brought in."""

    def __init__(self, unit: Unit, label: str = "shared") -> None:
        """`label` starts the names of the constants."""
        self.unit, self.label = unit, label
        self.lines: list[str] = []
        self.weight_bytes = 0
        self.constant_bytes = 0
        self._depth = 1
        self._variables = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def loop(
        self, index: str, stop: int | str, start: int | str = 0, step: int = 1, type: str = "int"
    ) -> AbstractContextManager[None]:
        return self.block(f"for ({type} {index} = {start}; {index} < {stop}; {index} += {step})")

    def name(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def variable(self, type: str, value: str) -> str:
        """Declare a variable, and give its name."""
        name = self.name()
        if narrowest := re.search(r"u?int(32_t)?$", type):  # the value may be a wider expression
            value = f"({narrowest[0]})({value})"
        self.line(f"{type} {name} = {value};")
        return name

    def helper(self, definition: str) -> None:
        """Put a macro or function at the top of the file, once."""
        self.unit.helpers[definition] = None

    def constant(self, array: Array, *, weights: bool = False) -> str:
        """The name of a flat constant array with the elements and the type of `array`."""
        flat = np.ascontiguousarray(array).reshape(-1)
        key = flat.dtype.str, hashlib.sha1(flat.data, usedforsecurity=False).digest()
        if key not in self.unit.names:
            kind = "weights" if weights else "data"
            name = self.unit.names[key] = f"{self.label}_{kind}{len(self.unit.names)}"
            self.unit.constants[name] = flat
            self.unit.longest = max(self.unit.longest, flat.size)
            self.constant_bytes += flat.nbytes
            self.weight_bytes += flat.nbytes * weights
        return self.unit.names[key]

    def element(self, array: ArrayLike, at: Position) -> str:
        """The element at `at` of constant integers that broadcast to its shape."""
        values = collapsed(np.asarray(array))
        if values.size == 1:
            return literal(int(values.item()))
        stored = narrowed(values)
        return promoted(f"{self.constant(stored)}[{at.within(values.shape).flat}]", stored.dtype)

    def plus(self, value: str, array: ArrayLike, at: Position) -> str:
        """`value` plus the element at `at` of `array`."""
        if not np.any(array):
            return value
        type = arithmetic_type(Bounds.spanning(np.asarray(array)))  # `int` may have only 16 bits
        return f"({value} + ({type}){self.element(array, at)})"

    def function(self, signature: str) -> str:
        return "\n".join([signature, "{", *self.lines, "}"])


def cut(length: int, size: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size."""
    return [pair for pair in ((length // size, size), (1, length % size)) if all(pair)]


def in_pieces(code: Code, index: str, length: int, size: int) -> Iterator[int]:
    """Open a loop over whole pieces and then one for the rest, and yield their sizes."""
    start = 0
    for count, piece in cut(length, size):
        with code.loop(index, start + count * piece, start, piece):
            yield piece
        start += count * piece
