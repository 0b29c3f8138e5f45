"""The integer form of pointwise functions."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qir import lowers
from qir.errors import UnsupportedError
from qir.integer_forms import (
    DIRECT_ENTRIES,
    HEADROOM,
    I16,
    Affine,
    Grid,
    Lowering,
    Operand,
    add_rescale,
    add_table,
    fixed_point,
    fraction_bits,
)
from qir.ir import Array, DType, Node
from qir.ops import Abs, HardSwish, LeakyRelu, Maximum, Mul, Pointwise, Power, Quantize
from qir_passes.lowering.arithmetic import multiply

Function = Callable[[Array], Array]

_GATE_BITS = 12
_FINE_BITS = 4  # how much finer than its result a hard-swish is computed
_WIDE_DOMAIN = 64.0  # past this, a table is too coarse for a bend near zero
_TAIL_ERROR = 2.0**-17
_LEAST_RESULT_BITS = 11
_INDEX = DType.integer(30, signed=True)


def _has_few_values(value: Affine) -> bool:
    """Whether a table can have an entry for each value."""
    if not (term := value.single) or any(array.ndim for array in value.arrays):
        return False
    return term[0].bounds.greatest - term[0].bounds.least < DIRECT_ENTRIES


@lowers(Pointwise, to="integer")
def _table(node: Node[Pointwise], out: Lowering, value: Operand) -> Affine:
    """Any function: a table, between straight tails if the operand's range is wide."""
    op = node.op
    term = value.single if all(array.ndim == 0 for array in value.arrays) else None
    if _has_few_values(value):
        return _direct_table(op.function, node, out, value)

    lo, hi = value.extremes()
    ranges = out.precision.ranges
    below = above = 0.0
    is_wide = max(-lo, hi) > _WIDE_DOMAIN
    is_narrow = value.single and value.terms[0][0].type.dtype.bits <= 16
    if is_wide and (tails := _straight_tails(op.function)):
        below, above, reach = tails
    elif is_narrow or not (is_wide or out.precision.narrow):
        reach = math.inf
    elif ranges.is_calibrated:
        reach = HEADROOM * ranges[node.inputs[0]].greatest
        if reach < max(-lo, hi):
            out.unproven[node.inputs[0]] = reach
    else:
        raise UnsupportedError(
            f"{node} needs a table, but its operand can be anything from {lo:.3g} to {hi:.3g}; "
            "give sample inputs with --calib"
        )
    lo, hi = (min(max(end, -reach), reach) for end in (lo, hi))

    def bent(x: Array) -> Array:
        return np.asarray(op.function(x) - np.where(x < 0, below, above) * x)

    if not (term and value.proportional and term[1] > 0 and term[0].bounds.signed_bits <= 17):
        step = np.asarray(2.0 ** -fraction_bits(max(-lo, hi), _INDEX.bits))
        index = add_rescale(out.graph, value, Grid(_INDEX, step), f"{node.name}.index")
        term = index, step
    index, step = term
    domain = math.floor(lo / step), math.ceil(hi / step)
    places = np.linspace(*domain, 4097)
    reader = None if below or above else out.source.sole_reader(node)
    grid = _result_grid(bent, places * step, node, out, reader)
    # The operand's range may be far wider than its values, and then so is the result's.
    is_loose = not (is_narrow or out.precision.narrow) and grid.dtype == I16
    if is_loose and 0 < ranges[node].usual < grid.step * 2**_LEAST_RESULT_BITS:
        grid = fixed_point(float(grid.step) * I16.hi, 31)
    table = add_table(out.graph, index, lambda v: bent(v * step), grid, node.name, domain=domain)
    if not (below or above):
        return Affine.of(table)
    return Affine.of(table).plus(
        _two_slopes(node, out, value, np.asarray(below), np.asarray(above))
    )


def _direct_table(function: Function, node: Node, out: Lowering, value: Affine) -> Affine:
    """An entry for each value of the operand: if a quantizer follows, its very result."""
    ((x, coefficient),) = value.terms

    def of_values(v: Array) -> Array:
        return function(np.clip(v * coefficient + value.offset, value.lo, value.hi))

    reader = out.source.sole_reader(node)
    grid = out.quantizer_grid(reader)
    if not grid or grid.step.ndim or grid.zero.ndim or grid.dtype.bits > 24:
        places = np.arange(x.bounds.least, x.bounds.greatest + 1.0)
        grid = _result_grid(of_values, places, node, out, reader)
    return Affine.of(add_table(out.graph, x, of_values, grid, node.name))


def _result_grid(
    function: Function, places: Array, node: Node, out: Lowering, reader: Node | None
) -> Grid:
    """16 bits for what `function` gives at `places`, as far as its reader can tell them apart."""
    with np.errstate(all="ignore"):
        results = np.abs(function(places))
    magnitude = float(results.max(where=np.isfinite(results), initial=0))
    if reader and isinstance(reader.op, Quantize):
        magnitude = min(magnitude, 4 * Affine.of(reader).magnitude)
    if magnitude > _WIDE_DOMAIN:  # small results matter too, and perhaps only they occur
        return out.grid(node, magnitude, (31,))
    return fixed_point(magnitude, 16)


def _straight_tails(function: Function) -> tuple[float, float, float] | None:
    """The slopes of a function far below and above zero, and the distance at which they start."""
    distances = np.arange(1.0, _WIDE_DOMAIN + 1)
    slopes, bend = [], 1.0
    for x in (-distances, distances):
        with np.errstate(all="ignore"):
            y = function(np.append(x, 2 * x[-1]))
            slope = (y[-1] - y[-2]) / x[-1]
            curved = ~(np.abs(y[:-1] - y[-2] - slope * (x - x[-1])) <= _TAIL_ERROR)
        if curved[len(x) // 2 :].any():
            return None
        slopes.append(round(float(slope), 9))
        bend = max(bend, distances[curved].max(initial=0) + 1)
    return slopes[0], slopes[1], bend


def _two_slopes(node: Node, out: Lowering, operand: Operand, below: Array, above: Array) -> Affine:
    """`operand` times one slope where it is negative, and another elsewhere."""
    value = out.rising(
        operand if operand.proportional else Affine.of(out.stored(operand)), node.name
    )
    ((x, _),) = value.terms
    zero = out.constant(np.zeros((), np.int64), f"{node.name}.zero")
    positive = out.graph.add_exact(Maximum(), x, zero, name=f"{node.name}.max", step=x.type.step)
    result = value.with_integers(positive).scaled(above - below)
    return result.plus(value.scaled(below)) if below.any() else result


@lowers(LeakyRelu, to="integer")
def _leaky_relu(node: Node[LeakyRelu], out: Lowering, x: Operand) -> Affine:
    return _two_slopes(node, out, x, node.op.slope, np.ones(()))


@lowers(Abs, to="integer")
def _abs(node: Node[Pointwise], out: Lowering, x: Operand) -> Affine:
    if _has_few_values(x):
        return _table(node, out, x)
    return _two_slopes(node, out, x, -np.ones(()), np.ones(()))


@lowers(Power, to="integer")
def _power(node: Node[Power], out: Lowering, x: Operand) -> Affine:
    return multiply(node, out, x, x) if node.op.exponent == 2 else _table(node, out, x)


@lowers(HardSwish, to="integer")
def _hard_swish(node: Node[HardSwish], out: Lowering, value: Operand) -> Affine:
    """As a product, since a vector unit multiplies faster than it looks up."""
    reader = out.source.sole_reader(node)
    is_narrow = value.single and value.terms[0][0].type.dtype.bits <= 8
    into_bytes = reader and isinstance(reader.op, Quantize) and reader.type.dtype.bits <= 8
    if is_narrow or not (reader and into_bytes and out.precision.tolerance):
        return _table(node, out, value)

    # The operand, on a grid that is the result's times a power of two, so that a shift ends it.
    reach = np.maximum(2 * reader.bounds.magnitude * reader.type.step, 3)
    finer = np.minimum(15 - np.frexp(reach / reader.type.step)[1], _FINE_BITS)
    if np.median(finer) < 0:  # results so small that 16 bits cannot also reach the bend at -3
        return _table(node, out, value)
    fine = Grid(I16, reader.type.step * 2.0**-finer)
    fine = replace(
        fine, lo=int(fine.stored(np.asarray(-3.0)).min()), hi=int(fine.stored(reach).max())
    )
    x = add_rescale(out.graph, value, fine, f"{node.name}.x", tolerance=2**_FINE_BITS / 4)
    unit = Grid(DType.integer(_GATE_BITS + 1, signed=False), np.asarray(2.0**-_GATE_BITS))
    opening = Affine.of(x).scaled(np.asarray(1 / 6)).shifted(np.asarray(0.5)).clipped(0, 1)
    gate = add_rescale(out.graph, opening, unit, f"{node.name}.gate", tolerance=1.0)
    step = fine.step * unit.step
    return Affine.of(out.graph.add_exact(Mul(), x, gate, name=node.name, step=step))
