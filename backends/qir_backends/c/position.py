"""Places in tensors, as C expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from qir.ir import Shape


def grid(shape: Shape) -> tuple[int, int, int]:
    """Any shape as rows, columns and channels. Below three axes there is one row."""
    if len(shape) < 3:
        return 1, math.prod(shape[:-1]), math.prod(shape[-1:])
    return shape[0], math.prod(shape[1:-1]), shape[-1]


def linear(*terms: tuple[str, int], offset: int = 0) -> str:
    """The sum of `offset` and of each expression times its factor, fit to be an operand."""
    parts = []
    for expression, factor in terms:
        if expression.isdigit():
            offset += int(expression) * factor
        elif factor:
            parts.append(expression if factor == 1 else f"{expression} * {factor}")
    text = " + ".join([*parts, str(offset)] if offset or not parts else parts).replace("+ -", "- ")
    return text if text.isalnum() else f"({text})"


def _flat(coordinates: Sequence[str], shape: Shape) -> str:
    return linear(*((at, math.prod(shape[i + 1 :])) for i, at in enumerate(coordinates)))


@dataclass(frozen=True)
class Position:
    """A row, column and channel in the `grid` of `shape`. Each is an operand: a name, a number or
    an expression in brackets."""

    shape: Shape
    y: str = "y"
    x: str = "x"
    c: str = "c"

    @staticmethod
    def of(shape: Shape, coordinates: Sequence[str]) -> Position:
        at = [at if length > 1 else "0" for at, length in zip(coordinates, shape, strict=True)]
        first = int(len(shape) >= 3)
        x = _flat(at[first:-1], shape[first:-1])
        return Position(shape, at[0] if first else "0", x, at[-1] if at else "0")

    @property
    def coordinates(self) -> list[str]:
        """The index on each axis of `shape`."""
        if len(self.shape) <= 3:
            return [self.y, self.x, self.c][3 - len(self.shape) :]
        middle = self.shape[1:-1]
        columns = [f"({self.x} / {math.prod(middle[i + 1 :])} % {n})" for i, n in enumerate(middle)]
        return [self.y, *columns, self.c]

    @property
    def flat(self) -> str:
        return _flat([self.y, self.x, self.c], grid(self.shape))

    def within(self, shape: Shape) -> Position:
        """The place in an operand of `shape` that broadcasts to this one."""
        if shape == self.shape:
            return self
        padded = ["0"] * len(shape) + self.coordinates
        return Position.of(shape, padded[len(padded) - len(shape) :])

    def moved(self, rows: int = 0, columns: int = 0, channels: int = 0) -> Position:
        steps = zip((self.y, self.x, self.c), (rows, columns, channels), strict=True)
        return Position(self.shape, *(linear((at, 1), offset=step) for at, step in steps))
