"""The operators that compute, in integers, each by the recipe of TFLite-Micro's reference kernel.

Where a recipe multiplies or divides scales in float32, so does this: it changes the multipliers.
"""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from qir import ops
from qir.errors import ModelError, UnsupportedError
from qir.integer_forms import Affine, add_rescale, add_softmax, add_table
from qir.ir import I32, Array, Bounds, DType
from qir_frontends.builder import Const, Tensor, Value, elementwise, layers, movement
from qir_frontends.builder.reductions import reduce as reduce_axes
from qir_frontends.builder.values import axis_indices, integers
from qir_frontends.tflite import fixed_point, float_ops
from qir_frontends.tflite.fixed_point import (
    Multiplier,
    averaged,
    exactly,
    multiplied,
    requantized,
    requantized_sums,
    rescaled,
    step_of,
    wide,
)
from qir_frontends.tflite.site import Rule, Site

_MOST_DIVISORS = 2**20  # one for each window of a padded average pool
_RESIZE_BITS = 10  # the fraction bits of a position


def _whole(numbers: Array) -> Const:
    return Const(numbers, dtype=Bounds(numbers, numbers).dtype)


def _linear(site: Site, *operands: Value | None) -> Value:
    kind, grid = site.operator.kind, site.grid()
    first, operands = (operands[:1], operands[1:]) if kind == "TRANSPOSE_CONV" else ((), operands)
    x, weights, bias = (*operands, None)[:3]
    if first:
        x, weights = weights, x
    if not (x and weights):
        raise ModelError("it needs an input and weights")
    step = step_of(x) * step_of(weights).ravel()
    if kind in ("FULLY_CONNECTED", "BATCH_MATMUL") and step.size == 1:
        step = step.astype(np.float32).astype(np.float64)
    if isinstance(bias, Const):  # it counts in the sum's steps, whatever scale it has or lacks
        dtype = DType.integer(8 * bias.stored.itemsize, signed=True)
        bias = replace(bias, dtype=dtype, step=bias.step if bias.dtype else step.squeeze(), zero=0)
        operands = (*operands[:2], bias)
    sums = exactly(site.b, float_ops.FLOAT_RULES[kind](site, *first, *operands), step.squeeze())
    is_long = grid.dtype.bits == 16 and not (isinstance(bias, Const) and bias.dtype == I32)
    return requantized_sums(site.b, sums, step, grid, is_long=is_long)


def _aligned(site: Site, operands: tuple[Value, ...], left: int) -> tuple[list[Tensor], Array]:
    """The operands on one fine step, and that step."""
    common = 2 * max(map(step_of, operands))
    grid, b = wide(common / 2**left), site.b
    factors = [Multiplier.of(step_of(x) / common) for x in operands]
    pairs = zip(operands, factors, strict=True)
    return [multiplied(b, b.tensor(x), factor, grid, left) for x, factor in pairs], grid.step


def _add(site: Site, *operands: Value) -> Value:
    grid, op = site.grid(), ops.Sub() if site.operator.kind == "SUB" else ops.Add()
    terms, step = _aligned(site, operands, 15 if grid.dtype.bits == 16 else 20)
    total = reduce(lambda x, y: exactly(site.b, elementwise.binary(site.b, op, x, y), step), terms)
    return requantized(site.b, total, grid)


def _squared_difference(site: Site, *operands: Value) -> Value:
    grid, b = site.grid(), site.b
    (x, y), step = _aligned(site, operands, 0 if grid.dtype.bits == 16 else 7)
    gap = exactly(b, elementwise.sub(b, x, y), step)
    return requantized(b, exactly(b, elementwise.mul(b, gap, gap), step**2), grid)


def _product(site: Site, x: Value, y: Value) -> Tensor:
    b = site.b
    return exactly(b, elementwise.mul(b, b.tensor(x), b.tensor(y)), step_of(x) * step_of(y))


def _extremum(op: ops.Binary, site: Site, *operands: Value) -> Value:
    grid, b = site.grid(), site.b
    x, y = (requantized(b, b.tensor(operand), grid) for operand in operands)
    result = b.tensor(elementwise.binary(b, op, x, y))
    b.graph.update(result.node, dtype=grid.dtype, step=grid.step, zero=grid.zero)
    return result


def _average_pool(site: Site, x: Tensor) -> Value:
    window, b, grid = site.pool_window(x), site.b, site.grid()
    x = requantized(b, x, replace(grid, lo=None, hi=None))
    op = ops.SumPool(tuple(window.size), **window.attributes)
    if tuple(window.size) == x.shape[1:3] and not any(window.pads):
        sums = reduce_axes(b, "sum", x, (1, 2))
    else:
        sums = site.on_planes(x, lambda v: layers.on_images(b, v, window, partial(b.emit, op)))
    total = exactly(b, sums, grid.step)
    if not any(window.pads):
        return averaged(b, total, np.asarray(math.prod(window.size)), grid)
    if math.prod(total.shape[1:3]) > _MOST_DIVISORS:
        raise UnsupportedError(f"with padding, it may have at most {_MOST_DIVISORS} windows")
    return averaged(b, total, total.spread(op.counts(x.shape[1:])), grid)


def _mean_or_sum(site: Site, x: Tensor, axes: Value) -> Value:
    grid = site.grid()
    sums = exactly(site.b, float_ops.reduction("sum", site, x, axes), step_of(x))
    factor = Multiplier.of(step_of(x) / grid.step)
    if site.operator.kind == "MEAN":
        count = math.prod(x.shape) // math.prod(sums.shape)
        shift = min(count.bit_length() - 1, 31 + int(factor.exponent))
        factor = Multiplier((factor.mantissa << shift) // count, factor.exponent - shift)
    return multiplied(site.b, sums, factor, grid)


def _resize_bilinear(site: Site, x: Tensor, sizes: Value) -> Value:
    b, grid, one = site.b, site.grid(), 1 << _RESIZE_BITS
    x = requantized(b, x, grid)
    for axis, size in enumerate(integers(sizes, "size"), 1):
        length, corners = x.shape[axis], int(site.option("align_corners") and size > 1)
        stride = (one * (length - corners) + (size - corners) // 2) // (size - corners)
        at = axis_indices(size) * stride + (stride // 2 - one // 2) * site.option(
            "half_pixel_centers"
        )
        below, fraction = np.divmod(at.clip(0, one * (length - 1)), one)
        taps = (below, one - fraction), (np.minimum(below + 1, length - 1), fraction)
        terms = []
        for indices, weights in taps:
            shaped = _whole(weights.reshape(-1, *(1,) * (3 - axis)))
            terms.append(
                _product(site, movement.take(b, x, axis, indices), replace(shaped, step=1 / one))
            )
        x = exactly(b, elementwise.add(b, *terms), step_of(terms[0]))
    stored = replace(grid, zero=np.zeros((), np.int64))  # ties go away from the stored number 0
    y = rescaled(b, x, stored, 1, 2 * _RESIZE_BITS, grid.zero * one**2, "half_away")
    return rescaled(b, y, grid, bias=-grid.zero) if grid.zero else y


def _clip(op: ops.Clip, site: Site, x: Tensor) -> Value:
    grid = site.grid((op.lo, op.hi))
    return multiplied(site.b, x, Multiplier.of(np.float32(step_of(x) / grid.step)), grid)


def _two_slopes(site: Site, x: Tensor, slope: Value | None = None) -> Value:
    """Leaky ReLU, or PReLU with its tensor of slopes."""
    b, grid, zero = site.b, site.grid(), site.b.tensor(_whole(np.zeros((), np.int64)))
    above, below = (
        exactly(b, elementwise.binary(b, op, x, zero), step_of(x))
        for op in (ops.Maximum(), ops.Minimum())
    )
    if slope:
        below = _product(site, below, slope)
        factors = [step_of(side) / grid.step for side in (above, below)]
    else:
        factors = [step_of(x) * alpha / grid.step for alpha in (1, site.option("alpha"))]
    pairs = zip((above, below), factors, strict=True)
    sides = [multiplied(b, side, Multiplier.of(f), wide(grid.step)) for side, f in pairs]
    return rescaled(b, exactly(b, elementwise.add(b, *sides), grid.step), grid)


def _table(site: Site, x: Tensor) -> Value:
    grid, step, op = site.grid(), float(step_of(x)), float_ops.function_of(site)

    def function(values: Array) -> Array:
        if isinstance(op, ops.HardSwish) and grid.dtype.bits == 8:
            return np.asarray(fixed_point.hard_swish(values, step, float(grid.step)) * grid.step)
        return op.function(values * step)

    name = site.operator.outputs[0].name
    return x.holding(add_table(site.b.graph, x.node, function, grid, name, source=op))


def _softmax(site: Site, x: Tensor) -> Value:
    graph, name = site.b.graph, site.operator.outputs[0].name
    node, (axis,) = movement.along(site.b, x, [x.rank - 1])
    scale, grid = float(step_of(x)) * site.option("beta"), replace(site.grid(), rounding="half_up")
    bits = grid.dtype.bits
    is_usual = grid.zero == grid.dtype.lo and math.isclose(grid.step, 2.0**-bits, rel_tol=1e-3)
    if (
        is_usual
        and node.type.dtype.bits == 8
        and x.shape[-1] < ops.NewtonSoftmax.LIMIT
        and scale > 2**-26
    ):
        op = ops.NewtonSoftmax(axis, fixed_point.exponentials(scale), scale)
        return x.laid_out(
            site.b.emit(op, node, dtype=grid.dtype, step=grid.step, zero=grid.zero), x.layout
        )
    shares = add_softmax(graph, node, scale, axis, f"{name}.wide")
    return x.laid_out(add_rescale(graph, Affine.of(shares), grid, name), x.layout)


INTEGER_RULES: dict[str, Rule] = {
    **{
        kind: partial(_clip, op) if isinstance(op, ops.Clip) else _table
        for kind, op in float_ops.FUNCTIONS.items()
    },
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), _linear),
    **dict.fromkeys(("FULLY_CONNECTED", "BATCH_MATMUL"), _linear),
    **dict.fromkeys(("ADD", "SUB", "ADD_N"), _add),
    **dict.fromkeys(("MEAN", "SUM"), _mean_or_sum),
    **dict.fromkeys(("LEAKY_RELU", "PRELU"), _two_slopes),
    "AVERAGE_POOL_2D": _average_pool,
    "MAXIMUM": partial(_extremum, ops.Maximum()),
    "MINIMUM": partial(_extremum, ops.Minimum()),
    "MUL": lambda site, x, y: requantized(site.b, _product(site, x, y), site.grid()),
    "QUANTIZE": lambda site, x: requantized(site.b, x, site.grid()),
    "RESIZE_BILINEAR": _resize_bilinear,
    "SOFTMAX": _softmax,
    "SQUARED_DIFFERENCE": _squared_difference,
}
