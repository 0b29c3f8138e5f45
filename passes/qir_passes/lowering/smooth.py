"""Smooth activations on their way into a quantizer, in forms that vectors compute without a gather.

A vector unit has no quick way to look up in memory, but a byte shuffle picks among 16 entries in
one instruction. So these forms keep to 16-bit values, and to tables of as few segments as the
result's own rounding can hide.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qir import ops
from qir.integer_forms import I16, Affine, Grid, Lowering, Operand, add_rescale
from qir.ir import I32, Array, DType, Node, Role, Trait

Function = Callable[[Array], Array]

_TAIL_ERROR = 2.0**-17
_FARTHEST_BEND = 64
# The segments on each side of zero, and whether they are parabolas, from the fastest table on.
_STRAIGHT_SHAPES = [(half, False) for half in (8, 16, 32, 64, 128, 256)]
_SHUFFLED_SHAPES = _STRAIGHT_SHAPES[:3] + [(half, True) for half in (16, 32, 64, 128, 256)]
_BOW_FOR_AN_END = 2.5  # the parabola that is nearest to a line from 0 to 1
_POINTS = 16  # at which each segment is fitted
# The error allowed, in steps of a channel that is finer than most: a quarter of the variance that
# rounding to that step adds, in the worst segment.
_ALLOWED_ERROR, _FINE_CHANNEL = 0.5 / 12**0.5, 0.25
_GREATEST = I16.hi - 4  # with room for rounding
_WIDEST_SHORT_OPERAND = 18  # bits that a multiplier can keep up with in 32
_WIDEST_OPERAND, _PRECISE_BITS = 14, 11  # of a result, and those of them that are kept accurate
_GATE_BITS = 12
_FINE_BITS = 4  # how much finer than its result a hard-swish is computed


def straight_tails(function: Function) -> tuple[float, float, float] | None:
    """The slopes of a function far below and above zero, and the distance at which they start."""
    distances = np.arange(1.0, _FARTHEST_BEND + 1)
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


def _quantizer(node: Node, out: Lowering, bits: int) -> Node | None:
    """The quantizer that takes `node` to at most `bits`, if its rounding need not be exact."""
    reader = out.source.sole_reader(node)
    fits = reader and isinstance(reader.op, ops.Quantize) and reader.type.dtype.bits <= bits
    return reader if fits and out.precision.tolerance else None


def in_short_lanes(node: Node[ops.Pointwise], out: Lowering, operand: Operand) -> Affine | None:
    """A function that is flat below and, far above, flat or `x`: a short table of what is left
    when `max(x, 0)` is taken off. SiLU, GELU, mish, softplus, ELU, sigmoid and tanh are such."""
    reader, function = _quantizer(node, out, I32.bits), node.op.function
    result, tails = out.quantizer_grid(reader), reader and straight_tails(function)
    is_calibrated = operand.source.role is Role.PLACED
    if not (result and is_calibrated and tails and tails[0] == 0 and tails[1] in (0, 1)):
        return None
    assert reader
    slope, (lo, hi), given = tails[1], operand.extremes(), operand.source.type

    def bent(x: Array) -> Array:
        return np.asarray(function(x) - slope * np.maximum(x, 0))

    # No table need be finer than what its operand has lost, nor a gate's than its 16-bit entries.
    largest = float(np.abs(function(np.array([lo, hi]))).max())
    allowed = _allowed_error(out, reader, slope * float(given.step.min()) / 4)
    allowed = allowed if slope else max(allowed, largest / 2**16)
    reach = min(_settles_at(bent, tails[2], allowed), max(-lo, hi))
    top = slope * (hi + 2 * float(np.abs(bent(np.linspace(-reach, reach, 65))).max()))
    may_widen = slope and (result.dtype.bits > _WIDEST_OPERAND or given.dtype.bits > 16)
    is_wide = may_widen and 2 * max(reach, top) / _GREATEST > allowed  # and only the table is not
    if given.dtype.bits > 16 and reach / -I16.lo > allowed:  # calibration found that it needs more
        return None
    if (finest := top / _GREATEST) > allowed and not is_wide:
        # 16 bits are barely enough, so none is spent on fitting the table's ends to `reach`.
        reach, allowed = finest * 2 ** np.ceil(np.log2(reach / finest)), max(allowed, finest / 4)
    if not (fitted := _shortest_table(bent, reach, allowed, out.precision.shuffles)):
        return None
    entries, bows = fitted
    # The finest step that 16 bits allow, and that puts a power of two of steps between entries.
    width = 2 * reach / (len(entries) - 1)
    steps = width * (_GREATEST + 1) / max(reach, top)
    steps = -I16.lo * (width / reach) if is_wide or not slope else steps
    if (shift := int(np.floor(np.log2(steps)))) < 0:
        return None
    graph, name, step = out.graph, node.name, np.asarray(width / 2**shift)
    span = (len(entries) - 1) << shift
    dtype = DType.holding(-span // 2, max(int(top / step) + 4, span // 2)) if is_wide else I16
    if dtype.bits > I32.bits:
        return None
    peak = np.abs(entries).max() + np.abs(bows).max() / 4
    unit = step if slope else np.asarray(peak / _GREATEST)
    op = _table(entries / unit, bows / unit, shift).of(node.op, rectified=bool(slope))
    # This rescale takes the place of the 16-bit quantizer in front of the function.
    grid = Grid(dtype, step)
    value: Affine = out.value(operand.source.inputs[0])
    if is_wide or (slope and op.extremes.greatest > 0):  # or else the table's own clamp is enough
        grid = replace(grid, lo=-span // 2, hi=max(int(slope * hi / step) + 1, span // 2))
        value = value.clipped(lo, hi)
    # A fine channel of the result saturates early, so it feels little of the error at full scale.
    in_proportion = slope * _ALLOWED_ERROR * hi / 2**result.dtype.bits
    x = add_rescale(graph, value, grid, f"{name}.x", max(allowed, in_proportion) / float(step))

    y = graph.add(op, x, name=name, dtype=dtype, step=unit)
    if slope:
        zero = out.constant(np.zeros((), np.int64), f"{name}.zero")
        positive = graph.add(ops.Maximum(), x, zero, name=f"{name}.max", dtype=dtype, step=step)
        y = graph.add(ops.Add(), y, positive, name=f"{name}.sum", dtype=dtype, step=step)
        y = _by_short_multipliers(out, y, result, reader.name)
    else:  # a gate's values lie near full scale, where those would err most
        y = out.rescale(Affine.of(y), result, reader.name)
    graph.mark(y, reader.origin, Role.LAYER)
    return Affine.of(y)


def _allowed_error(out: Lowering, quantizer: Node, lost: float) -> float:
    bits = quantizer.type.dtype.bits
    allowed = _ALLOWED_ERROR * float(np.quantile(quantizer.type.step, _FINE_CHANNEL))
    # A result that weights read may be wider than a byte only to make room for outliers.
    weighted = all(x.has(Trait.WEIGHTED) for x in out.source.readers(quantizer) or [quantizer])
    if bits > (_WIDEST_OPERAND if weighted else 8):
        return max(allowed, lost)
    return allowed * 2.0 ** max(bits - _PRECISE_BITS, 0)


def _by_short_multipliers(out: Lowering, y: Node, result: Grid, name: str) -> Node:
    """Short enough for 16-bit lanes, or else for 32-bit ones. At full scale they err by about half
    a step of `y` or of the result."""
    own, bits = y.type.dtype.bits, result.dtype.bits
    if bits > 16 or own > _WIDEST_SHORT_OPERAND:
        return out.rescale(Affine.of(y), result, name)
    shift = min(own - 1 + max(8 - bits, 0), 30 - bits)
    return add_rescale(out.graph, Affine.of(y), result, name, most_shift=shift)


def _settles_at(function: Function, bend: float, allowed: float) -> float:
    """How far from zero `function` comes within `allowed` of its ends, for good."""
    x = np.linspace(0, bend, 257)
    gaps = np.maximum(*(np.abs(function(s * x) - function(s * x[-1:])) for s in (-1, 1)))
    return float(x[1:][gaps[:-1] > allowed / 2].max(initial=x[1]))


def _shortest_table(
    function: Function, reach: float, allowed: float, shuffles: bool
) -> tuple[Array, Array] | None:
    """Entries from `-reach` to `reach`, and each segment's bow, that err by at most `allowed`.

    They are fitted by least squares, which errs half as much as sampling the function. The two
    ends are not, since they also stand for all that lies beyond them.
    """
    t = (np.arange(_POINTS) + 0.5) / _POINTS
    for half, is_bowed in _SHUFFLED_SHAPES if shuffles else _STRAIGHT_SHAPES:
        knots = np.arange(-half, half + 1) * (reach / half)
        sampled = function(knots)
        # What joining the samples leaves, in each segment.
        residuals = function(knots[:-1, None] + t * (reach / half))
        residuals = residuals - (sampled[:-1, None] * (1 - t) + sampled[1:, None] * t)
        # A segment's bow takes what it can of any error, so entries are fitted to the rest.
        arch = t * (1 - t)
        bow_of = is_bowed * arch / (arch @ arch)
        falling, rising = (line - arch * (line @ bow_of) for line in (1 - t, t))
        same, neighbours, inner = 2 * rising @ rising, rising @ falling, len(knots) - 2
        normal = same * np.eye(inner) + neighbours * (np.eye(inner, k=1) + np.eye(inner, k=-1))
        change = np.linalg.solve(normal, residuals[:-1] @ rising + residuals[1:] @ falling)
        change = np.pad(change, 1)
        errors = residuals - (change[:-1, None] * (1 - t) + change[1:, None] * t)
        bows = errors @ bow_of
        if np.sqrt(((errors - bows[:, None] * arch) ** 2).mean(1).max()) <= allowed:
            return sampled + change, bows
    return None


def _table(entries: Array, bows: Array, shift: int) -> ops.Table:
    """For entries that lie evenly about zero. Half of them serve an even function."""
    half = len(bows) // 2
    mirrored = np.allclose(entries, entries[::-1], 0, 0.01)
    first = half * mirrored
    if bows.any():  # a segment is long, so its bow makes up for the rounding of its ends
        lost = entries - np.rint(entries)
        bows = bows + _BOW_FOR_AN_END * (lost[:-1] + lost[1:])
    bows = np.rint(np.append(bows[first:], 0)) * bool(shift)
    return ops.Table(
        np.rint(entries[first:]),
        first - half << shift,
        shift,
        bows=bows if bows.any() else np.zeros((), np.int64),
        mirrored=mirrored,
    )


def hard_swish_product(node: Node, out: Lowering, value: Operand) -> Affine | None:
    """Hard-swish as `x` times a gate, which needs no table at all."""
    reader = _quantizer(node, out, 8)
    if not reader or (value.single and value.terms[0][0].type.dtype.bits <= 8):
        return None
    # The operand, on a grid that is the result's times a power of two, so that a shift ends it.
    reach = np.maximum(2 * reader.bounds.magnitude * reader.type.step, 3)
    finer = np.minimum(15 - np.frexp(reach / reader.type.step)[1], _FINE_BITS)
    if np.median(finer) < 0:  # results so small that 16 bits cannot also reach the bend at -3
        return None
    fine = Grid(I16, reader.type.step * 2.0**-finer)
    fine = replace(
        fine, lo=int(fine.stored(np.asarray(-3.0)).min()), hi=int(fine.stored(reach).max())
    )
    x = add_rescale(out.graph, value, fine, f"{node.name}.x", tolerance=2**_FINE_BITS / 4)
    unit = Grid(DType.integer(_GATE_BITS + 1, signed=False), np.asarray(2.0**-_GATE_BITS))
    opening = Affine.of(x).scaled(np.asarray(1 / 6)).shifted(np.asarray(0.5)).clipped(0, 1)
    gate = add_rescale(out.graph, opening, unit, f"{node.name}.gate", tolerance=1.0)
    step = fine.step * unit.step
    return Affine.of(out.graph.add_exact(ops.Mul(), x, gate, name=node.name, step=step))
