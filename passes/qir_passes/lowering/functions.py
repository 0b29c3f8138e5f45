"""The integer form of pointwise functions: tables, and what is exact without one."""

import math
from collections.abc import Callable

import numpy as np

from qir import lowers, ops
from qir.errors import UnsupportedError
from qir.integer_forms import (
    DIRECT_ENTRIES,
    HEADROOM,
    I16,
    WIDE_BITS,
    Affine,
    Grid,
    Lowering,
    Operand,
    add_fraction,
    add_rescale,
    add_table,
    fixed_point,
)
from qir.ir import Array, DType, Node, ShiftRounding
from qir_passes.lowering.smooth import hard_swish_product, in_short_lanes, straight_tails

Function = Callable[[Array], Array]

_WIDE_DOMAIN = 64.0  # past this, a table is too coarse for a bend near zero
_LEAST_RESULT_BITS = 11  # at a result's usual peak, or else it takes 31 bits
_INDEX_BITS = 30
_WORST_ERROR = 2.0**-7  # of a table, as a share of its results, in the mean square


def has_few_values(value: Affine) -> bool:
    """Whether a table can have an entry for each value."""
    if not (term := value.single) or any(array.ndim for array in value.arrays):
        return False
    return term[0].bounds.greatest - term[0].bounds.least < DIRECT_ENTRIES


def direct_table(node: Node[ops.Pointwise], out: Lowering, value: Affine) -> Affine:
    """An entry for each value of the operand: if a quantizer follows, its very result."""
    ((x, coefficient),) = value.terms

    def of_values(v: Array) -> Array:
        return node.op.function(np.clip(v * coefficient + value.offset, value.lo, value.hi))

    reader = out.source.sole_reader(node)
    grid = out.quantizer_grid(reader)
    if not grid or grid.step.ndim or grid.zero.ndim or grid.dtype.bits > 24:
        places = np.arange(x.bounds.least, x.bounds.greatest + 1.0)
        grid = _result_grid(node, out, of_values, places, reader)
    source = node.op if value.is_meaning_of(x) else None
    return Affine.of(add_table(out.graph, x, of_values, grid, node.name, source=source))


@lowers(ops.Pointwise, to="integer")
def table(node: Node[ops.Pointwise], out: Lowering, value: Operand) -> Affine:
    """Any function: a table, between straight tails if the operand's range is wide."""
    if has_few_values(value):
        return direct_table(node, out, value)
    if short := in_short_lanes(node, out, value):
        return short

    term = value.proportional if all(array.ndim == 0 for array in value.arrays) else None
    is_short = bool(value.single) and value.terms[0][0].type.dtype.bits <= 16
    below, above, reach = _reach(node, out, value, is_short=is_short)
    lo, hi = (min(max(end, -reach), reach) for end in value.extremes())
    is_index = term and term[1] > 0 and term[0].bounds.signed_bits <= 32
    if not (term and is_index and max(-lo, hi) < term[1] * 2 ** (_INDEX_BITS - 1)):
        grid = fixed_point(max(-lo, hi), _INDEX_BITS)
        term = add_rescale(out.graph, value, grid, f"{node.name}.index"), grid.step
    index, step = term

    def bent(v: Array) -> Array:
        return np.asarray(node.op.function(v * step) - np.where(v < 0, below, above) * v * step)

    domain = math.floor(lo / step), math.ceil(hi / step)
    reader = None if below or above else out.source.sole_reader(node)
    grid = _result_grid(node, out, bent, np.linspace(*domain, 4097), reader)
    # The operand's range may be far wider than its values, and then so is the result's.
    is_loose = not (is_short or out.precision.narrow) and grid.dtype == I16
    if is_loose and 0 < out.precision.ranges[node].usual < grid.step * 2**_LEAST_RESULT_BITS:
        grid = fixed_point(float(grid.step) * I16.hi, 31)
    source = node.op if np.array_equal(step, index.type.step) and not (below or above) else None
    looked_up = add_table(out.graph, index, bent, grid, node.name, domain=domain, source=source)
    _check_table(node, looked_up, bent, domain)
    if not (below or above):
        return Affine.of(looked_up)
    tails = _two_slopes(node, out, value, np.asarray(below), np.asarray(above))
    return Affine.of(looked_up).plus(tails)


def _reach(
    node: Node[ops.Pointwise], out: Lowering, value: Operand, *, is_short: bool
) -> tuple[float, float, float]:
    """The slopes of the tails that a table leaves out, and how far from zero it must go."""
    is_wide, precision = value.magnitude > _WIDE_DOMAIN, out.precision
    if is_wide and (tails := straight_tails(node.op.function)):
        return tails
    if is_short or not (is_wide or precision.narrow):
        return 0.0, 0.0, math.inf
    if not precision.ranges.is_calibrated:
        raise _too_wide(node, *value.extremes(), "give sample inputs with --calib")
    reach = HEADROOM * precision.ranges[value.source].greatest
    if reach < value.magnitude:
        out.unproven[value.source] = reach
    return 0.0, 0.0, reach


def _too_wide(node: Node, lo: float, hi: float, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"{node} needs a table, but its operand can be anything from {lo:.3g} to {hi:.3g}; {remedy}"
    )


def _check_table(node: Node, table: Node, function: Function, domain: tuple[int, int]) -> None:
    """Refuse a function that bends too often for the longest table to follow."""
    places = np.random.default_rng(0).integers(*domain, (4096, 1), endpoint=True)
    with np.errstate(all="ignore"):
        wanted = np.nan_to_num(function(places.astype(np.float64)) / table.type.step)
    wanted = np.clip(wanted, table.bounds.least, table.bounds.greatest)
    # A pole or a jump spoils a few places, however fine the table is.
    error = np.quantile(np.abs(table.op.kernel(table)(places) - wanted), 0.9)
    if error > max(_WORST_ERROR * np.sqrt(np.mean(wanted**2)), 2):
        lo, hi = (end * float(table.inputs[0].type.step.max()) for end in domain)
        raise _too_wide(
            node, lo, hi, "no table follows it that far, so give the op an integer rule"
        )


def _result_grid(
    node: Node, out: Lowering, function: Function, places: Array, reader: Node | None
) -> Grid:
    """16 bits for what `function` gives at `places`, as far as its reader can tell them apart."""
    with np.errstate(all="ignore"):
        results = np.abs(function(places))
    magnitude = float(results.max(where=np.isfinite(results), initial=0))
    if is_quantized := reader is not None and isinstance(reader.op, ops.Quantize):
        magnitude = min(magnitude, 4 * Affine.of(reader).magnitude)
    if node in out.spanning or (is_quantized and magnitude > _WIDE_DOMAIN):
        return fixed_point(magnitude, 31)
    if magnitude > _WIDE_DOMAIN:  # small results matter too, and perhaps only they occur
        return out.grid(node, magnitude, (31,))
    return fixed_point(magnitude, 16)


def _two_slopes(node: Node, out: Lowering, operand: Operand, below: Array, above: Array) -> Affine:
    """`operand` times one slope where it is negative, and another elsewhere."""
    value = out.rising(
        operand if operand.proportional else Affine.of(out.stored(operand)), node.name
    )
    ((x, _),) = value.terms
    zero = out.constant(np.zeros((), np.int64), f"{node.name}.zero")
    positive = out.graph.add_exact(
        ops.Maximum(), x, zero, name=f"{node.name}.max", step=x.type.step
    )
    result = value.with_integers(positive).scaled(above - below)
    return result.plus(value.scaled(below)) if below.any() else result


@lowers(ops.LeakyRelu, to="integer")
def _leaky_relu(node: Node[ops.LeakyRelu], out: Lowering, x: Operand) -> Affine:
    return _two_slopes(node, out, x, node.op.slope, np.ones(()))


@lowers(ops.Abs, to="integer")
def _abs(node: Node[ops.Pointwise], out: Lowering, x: Operand) -> Affine:
    if has_few_values(x):
        return direct_table(node, out, x)
    return _two_slopes(node, out, x, -np.ones(()), np.ones(()))


@lowers(ops.Floor, ops.Ceil, ops.Round, to="integer")
def _whole(node: Node[ops.Pointwise], out: Lowering, x: Operand) -> Affine:
    """A rescale to a step of one. A ceiling is the floor of the negative, negated."""
    if has_few_values(x):
        return direct_table(node, out, x)
    sign = np.asarray(-1.0 if isinstance(node.op, ops.Ceil) else 1.0)
    rounding: ShiftRounding = "half_even" if isinstance(node.op, ops.Round) else "floor"
    value: Affine = x if x.magnitude < 2**31 else Affine.of(out.fixed(x))
    if value.magnitude >= 2**WIDE_BITS:  # its step is whole already
        return value
    dtype = DType.integer(math.frexp(value.magnitude + 1)[1] + 1, signed=True)
    grid = Grid(dtype, np.ones(()), rounding=rounding)
    return Affine.of(add_rescale(out.graph, value.scaled(sign), grid, node.name), sign)


@lowers(ops.Sin, ops.Cos, to="integer")
def _periodic(node: Node[ops.Pointwise], out: Lowering, x: Operand) -> Affine:
    """A table over one turn, however many the operand makes."""
    if has_few_values(x) or x.magnitude <= 2 * math.pi:
        return table(node, out, x)
    angle = Affine.of(out.fixed(x)) if x.magnitude > 2**32 else x
    _, turn = add_fraction(out.graph, angle.scaled(np.asarray(0.5 / math.pi)), node.name)

    def of_turn(v: Array) -> Array:
        return node.op.function(2 * math.pi * v * turn.type.step)

    return Affine.of(add_table(out.graph, turn, of_turn, fixed_point(1, 16), node.name))


@lowers(ops.HardSwish, to="integer")
def _hard_swish(node: Node[ops.Pointwise], out: Lowering, x: Operand) -> Affine:
    return hard_swish_product(node, out, x) or table(node, out, x)
