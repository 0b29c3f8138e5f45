"""The pieces that an epilogue is made of.

An emitter works in two stages. Given a place, it loads the constants of the channels there. It
returns a function that writes the code for one vector, and which serves every pixel of the tile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from qir.ir import Array, Bounds
from qir_backends.c.code import wrapped
from qir_backends.c.position import Position
from qir_backends.c.vector.simd import Operation, Simd

Emitter: TypeAlias = Callable[[Simd, Position], Callable[..., str]]


def with_constant(operation: Operation, array: Array, needed: ArrayLike = True) -> Emitter:
    """An operation whose second operand is constant, left out if no channel has `needed` it."""
    constant = wrapped(array)

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        if not np.any(needed):
            return lambda x: x
        operand = simd.elements(constant, at)
        return lambda x: simd.op(operation, x, operand)

    return emitter


def plus(array: Array) -> Emitter:
    return with_constant("add", array, array)


def clamp(known: Bounds, limits: Bounds) -> Emitter:
    """Bring values that lie within `known` into `limits`."""
    raised = with_constant("max", limits.lo, known.lo < limits.lo)
    return in_turn(raised, with_constant("min", limits.hi, known.hi > limits.hi))


def in_turn(*emitters: Emitter) -> Emitter:
    """The first takes the operands, and each other one the result of the one before."""

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        first, *others = [each(simd, at) for each in emitters]

        def apply(*operands: str) -> str:
            x = first(*operands)
            for function in others:
                x = function(x)
            return x

        return apply

    return emitter
