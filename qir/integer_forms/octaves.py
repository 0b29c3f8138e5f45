"""Logarithms, powers and exponentials that are accurate over many octaves.

A uniform table cannot follow these near zero. So a number is first normalised by its leading bit,
as floating point does: a short table then covers one octave, and the rest is a count or a shift.
Relative errors are about 1e-4.
"""

import math
from dataclasses import dataclass

import numpy as np

from qir.integer_forms.affine import Affine
from qir.integer_forms.scaling import Grid, add_rescale
from qir.integer_forms.tables import add_table
from qir.ir import Array, Bounds, DType, Floats, Graph, Node, collapsed
from qir.ops import MAX_SHIFT, BitLength, Maximum, Mul, Rescale, Shift, Table

FRACTION_BITS = 16  # of a normalised number, and of the fraction that `add_fraction` leaves
_RESULT_BITS = 15  # the fraction bits of a table's entries
_TOLERANCE = 2.0  # in their steps: it gives 65 entries or so
_EXPONENT_LIMIT = 256  # beyond float32, either way


@dataclass(frozen=True, eq=False)
class Floating:
    """`mantissa * 2**exponent * coefficient`, where the first two are integer tensors."""

    mantissa: Node
    exponent: Node
    coefficient: Floats

    def times(self, graph: Graph, x: Node, coefficient: Floats, name: str) -> "Floating":
        """The product with `x * coefficient`, before any bit is shifted out."""
        product = graph.add_exact(Mul(), x, self.mantissa, name=f"{name}.product")
        return Floating(product, self.exponent, self.coefficient * coefficient)

    @property
    def magnitude(self) -> float:
        largest = self.mantissa.bounds.magnitude * np.abs(self.coefficient).max()
        return float(largest * 2.0 ** min(self.exponent.bounds.greatest, _EXPONENT_LIMIT))

    def fixed(self, graph: Graph, magnitude: Floats | float, bits: int, name: str) -> Affine:
        """As integers of `bits`, with the finest step that leaves room for `magnitude`."""
        size = np.where(self.coefficient == 0, 1, np.abs(self.coefficient))
        room = np.where(magnitude == 0, 1, magnitude)
        lift = collapsed(bits - 1 + np.floor(np.log2(size / room)).astype(np.int64))
        if lift.ndim > len(self.exponent.shape):
            lift = lift.min(tuple(range(lift.ndim - len(self.exponent.shape))))
        op = Rescale((np.asarray(1),), bias=lift, lo=-MAX_SHIFT, hi=MAX_SHIFT)
        dtype, coefficient = DType.integer(bits, signed=True), self.coefficient * 2.0**-lift
        n = graph.add(op, self.exponent, name=f"{name}.shift", dtype=DType.parse("i8"))
        step = collapsed(size * 2.0**-lift)
        shifted = graph.add(Shift(), self.mantissa, n, name=name, dtype=dtype, step=step)
        return Affine.of(shifted, coefficient)


def _normalised(graph: Graph, x: Node, name: str) -> tuple[Node, Node]:
    """`fraction` and `length` with `x = fraction * 2**(length - 16)`: the fraction is from a half
    to one, with 16 bits. What is 0 or less counts as a half."""
    length = graph.add(BitLength(), x, name=f"{name}.length", dtype=DType.parse("u8"))
    op = Rescale((np.asarray(-1),), bias=np.asarray(FRACTION_BITS))
    n = graph.add(op, length, name=f"{name}.lift", dtype=DType.parse("i8"))
    dtype = DType.integer(FRACTION_BITS, signed=False)
    fraction = graph.add(Shift(), x, n, name=f"{name}.fraction", dtype=dtype)
    return fraction, length


_ONE = 1 << FRACTION_BITS
_OCTAVE = _ONE // 2, _ONE


def add_log(graph: Graph, x: Node, coefficient: Floats, name: str) -> Affine:
    """The natural logarithm of `x * coefficient`, where the coefficient is positive."""
    fraction, length = _normalised(graph, x, name)
    grid = Grid(DType.parse("i16"), np.asarray(2.0**-_RESULT_BITS))
    table = add_table(graph, fraction, lambda v: np.log2(v / _ONE), grid, name, _TOLERANCE, _OCTAVE)
    octaves = Affine.of(table).plus(Affine.of(length))
    return octaves.scaled(np.log(np.asarray(2.0))).shifted(np.log(coefficient))


def add_power(graph: Graph, x: Node, coefficient: Floats, exponent: float, name: str) -> Floating:
    """`(x * coefficient) ** exponent`. Unless the exponent is whole, the coefficient must be
    positive, and `x` counts as 0 where it is negative."""
    is_signed = exponent == round(exponent) and x.bounds.least < 0
    size = x
    if is_signed:
        negated = graph.add_exact(Rescale((np.asarray(-1),)), x, name=f"{name}.negated")
        size = graph.add_exact(Maximum(), x, negated, name=f"{name}.size")
    fraction, length = _normalised(graph, size, name)

    # Over an octave the power spans `2**|exponent|`, and its least value too needs its bits.
    bits = min(_RESULT_BITS + math.ceil(max(abs(exponent) - 1, 0)), 29)
    step = 2.0 ** (max(-exponent, 0) - bits)
    grid = Grid(DType.integer(bits + 1, signed=False), np.asarray(step))
    tolerance = _TOLERANCE * 2.0 ** (bits - _RESULT_BITS)
    mantissa = add_table(
        graph, fraction, lambda v: (v / _ONE) ** exponent, grid, f"{name}.table", tolerance, _OCTAVE
    )

    # `2**(length * exponent)` is a shift, and for a root also a factor from a half to one.
    octaves = np.arange(length.bounds.greatest + 1) * exponent
    shifts = np.clip(np.ceil(octaves), -(2**30), 2**30)
    factors = np.rint(2 ** (octaves - shifts + _RESULT_BITS))
    if exponent > 0:
        shifts[0] = -_EXPONENT_LIMIT  # so that zero stays zero
    result = Floating(
        mantissa,
        _by_length(graph, length, shifts, f"{name}.exponent"),
        coefficient**exponent * step,
    )
    if exponent != round(exponent):
        factor = _by_length(graph, length, factors, f"{name}.factor")
        result = result.times(graph, factor, np.asarray(2.0**-_RESULT_BITS), name)
    if is_signed and exponent % 2:
        op = Rescale((np.asarray(1),), lo=-1, hi=1)
        sign = graph.add(op, x, name=f"{name}.sign", dtype=DType.parse("i8"))
        result = result.times(graph, sign, np.ones(()), name)
    return result


def _by_length(graph: Graph, length: Node, entries: Array, name: str) -> Node:
    return graph.add(Table(entries), length, name=name, dtype=Bounds(entries, entries).dtype)


def add_fraction(graph: Graph, value: Affine, name: str) -> tuple[Node, Node]:
    """The floor of `value`, and what is left of it, from 0 to 1 with 16 fraction bits."""
    bits = min(max(math.frexp(value.magnitude + 1)[1] + FRACTION_BITS + 1, 32), 62)
    step = np.asarray(1 / _ONE)
    fixed = add_rescale(graph, value, Grid(DType.integer(bits, signed=True), step), f"{name}.x")
    floor = Rescale((np.asarray(1),), np.asarray(FRACTION_BITS), rounding="floor")
    whole = graph.add_exact(floor, fixed, name=f"{name}.whole")
    rest, dtype = Rescale((np.asarray(1), np.asarray(-_ONE))), DType.parse("u16")
    return whole, graph.add(rest, fixed, whole, name=f"{name}.fraction", dtype=dtype, step=step)


def add_exp(graph: Graph, value: Affine, name: str) -> Floating:
    """`exp(value)`, as two to the power of a whole number and of a fraction."""
    octaves = value.scaled(np.log2(np.asarray(np.e))).clipped(-_EXPONENT_LIMIT, _EXPONENT_LIMIT)
    whole, fraction = add_fraction(graph, octaves, name)
    grid = Grid(DType.parse("u16"), np.asarray(2.0 ** (1 - _RESULT_BITS)))
    mantissa = add_table(graph, fraction, lambda v: np.exp2(v / _ONE), grid, f"{name}.table")
    return Floating(mantissa, whole, grid.step)
