"""Quantizers spelled with a rounding, a clip and their scaling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from qir import Layer, Match, ops, rule
from qir.ir import Array, DType, Graph, Node, Op, Rounding, round_real
from qir_frontends.builder.idioms.matching import close, scaling, snapped

MAX_THRESHOLDS = 255
_REACH = 8  # how many ops on each side of a rounding may belong to it
_ROUNDINGS: dict[type[Op], Rounding] = {
    ops.Round: "half_even",
    ops.Floor: "floor",
    ops.Ceil: "ceil",
}
_BOUNDED: dict[type[Op], ops.Clip] = {ops.Tanh: ops.Clip(-1, 1), ops.Sigmoid: ops.Clip(0, 1)}


def boundaries(lo: int, hi: int, rounding: Rounding) -> tuple[Array, Array]:
    """Where rounding steps up to each whole number above `lo`, and whether only past there."""
    above = np.arange(lo + 1, hi + 1, dtype=np.float64)
    early, late = (round_real(above - gap, rounding) >= above for gap in (0.75, 0.25))
    at = above - np.where(early, 1, np.where(late, 0.5, 0))
    return at, round_real(at, rounding) < above


def quantizer(lo: int, hi: int, rounding: Rounding) -> ops.Quantize:
    """The op that clamps to `lo` and `hi`, in the narrowest type that holds them."""
    dtype = DType.holding(lo, hi)
    return ops.Quantize(
        rounding, lo=None if lo == dtype.lo else lo, hi=None if hi == dtype.hi else hi
    )


def ignores_shift(rounding: Rounding, shift: Array) -> bool:
    """Whether adding `shift` before rounding is the same as adding it after."""
    period = {"half_even": 2, "floor": 1, "ceil": 1, "half_up": 1}.get(rounding)
    return not np.any(shift % period if period else shift)


@dataclass(frozen=True)
class _Side:
    """A node near a rounding. It is `level * scale + shift` with a positive scale, where `level`
    is what the rounding takes or gives, and the clips between them keep that within limits."""

    node: Node
    scale: Array
    shift: Array
    lo: float = -np.inf
    hi: float = np.inf

    def clipped(self, clip: ops.Clip, node: Node) -> "_Side | None":
        lo, hi = ((limit - self.shift) / self.scale for limit in (clip.lo, clip.hi))
        if (lo != lo.flat[0]).any() or (hi != hi.flat[0]).any():
            return None
        least, most = max(self.lo, float(lo.flat[0])), min(self.hi, float(hi.flat[0]))
        return replace(self, node=node, lo=least, hi=most) if least < most else None


def _rising(node: Node) -> tuple[Array, Array] | None:
    found = scaling(node)
    return found if found and (found[0] > 0).all() else None


def _before(rounding: Node) -> Iterator[_Side]:
    side: _Side | None = _Side(rounding.inputs[0], np.ones(()), np.zeros(()))
    for _ in range(_REACH):
        if side and (span := _BOUNDED.get(type(side.node.op))):
            side = side.clipped(span, side.node)
        if side is None:
            return
        yield side
        if isinstance(side.node.op, ops.Clip):
            side = side.clipped(side.node.op, side.node.inputs[0])
        elif found := _rising(side.node):
            x, (scale, shift) = side.node.variables[0], found
            side = replace(
                side, node=x, scale=snapped(side.scale / scale), shift=(side.shift - shift) / scale
            )
        else:
            return


def _after(graph: Graph, rounding: Node) -> Iterator[_Side]:
    side: _Side | None = _Side(rounding, np.ones(()), np.zeros(()))
    for _ in range(_REACH):
        if side is None or any(0 < abs(x - np.rint(x)) > 1e-4 for x in (side.lo, side.hi)):
            return
        yield side
        if (node := graph.sole_reader(side.node)) and isinstance(node.op, ops.Clip):
            side = side.clipped(node.op, node)
        elif node and (found := _rising(node)):
            scale, shift = found
            side = replace(
                side, node=node, scale=side.scale * scale, shift=side.shift * scale + shift
            )
        else:
            return


def _limits(before: _Side, after: _Side, rounding: Rounding) -> tuple[int, int] | None:
    # float32 constants can leave a limit a hair off the whole number that the source reaches.
    lo, hi = round_real(np.array([before.lo, before.hi], np.float32), rounding).astype(float)
    lo, hi = max(lo, np.rint(after.lo)), min(hi, np.rint(after.hi))
    return (int(lo), int(hi)) if -(2**31) <= lo < hi < 2**31 else None


def _narrowest(lo: int, hi: int) -> tuple[DType, int]:
    """A type for these values, with a zero point if that saves a bit."""
    plain, shifted = DType.holding(lo, hi), DType.holding(0, hi - lo)
    return (shifted, -lo) if shifted.bits < plain.bits else (plain, 0)


def _keeps_ties(before: _Side, lo: int, hi: int, rounding: Rounding) -> bool:
    """Whether dividing by the step breaks ties as the source's own scaling does."""
    if hi - lo > MAX_THRESHOLDS or before.scale.size > 1:
        return True
    at, _ = boundaries(lo, hi, rounding)
    ties = (at * before.scale).astype(np.float32)
    exact = np.abs(ties - at * before.scale) <= 1e-12 * np.abs(ties)
    steps = (before.scale.astype(np.float32), before.scale)
    return all((ties / step == at)[exact].all() for step in steps)


def _as_quantize(graph: Graph, before: _Side, after: _Side, rounding: Rounding) -> Node | None:
    """One `quantize`, if the scaling after the rounding undoes the scaling before it."""
    limits, offset = _limits(before, after, rounding), np.rint(-before.shift / before.scale)
    if not limits or not close(before.scale, after.scale) or np.ptp(offset):
        return None
    if any((np.abs(s.shift / s.scale + offset) > 1e-4).any() for s in (before, after)):
        return None
    lo, hi = (limit - int(offset.flat[0]) for limit in limits)
    if hi - lo == 1:
        return None  # as a threshold, it may yet turn out to be bipolar
    if not ignores_shift(rounding, offset) or not _keeps_ties(before, lo, hi, rounding):
        return None
    dtype, zero = _narrowest(lo, hi)
    op = quantizer(lo + zero, hi + zero, rounding)
    return graph.add(op, before.node, dtype=dtype, step=before.scale, zero=zero)


def _as_threshold(graph: Graph, before: _Side, after: _Side, rounding: Rounding) -> Node | None:
    """One `threshold`, for the scalings that `quantize` cannot express."""
    limits, base = _limits(before, after, rounding), np.rint(after.shift / after.scale)
    if not limits or limits[1] - limits[0] > MAX_THRESHOLDS or np.ptp(base):
        return None
    if (np.abs(after.shift / after.scale - base) > 1e-4).any():
        return None
    if max(a.ndim for s in (before, after) for a in (s.scale, s.shift)) > 1:
        return None
    at, strict = boundaries(*limits, rounding)
    lo, hi = (limit + int(base.flat[0]) for limit in limits)
    op = ops.Threshold(at * before.scale[..., None] + before.shift[..., None], strict, base=lo)
    dtype, zero = _narrowest(lo, hi)
    return graph.add(op, before.node, dtype=dtype, step=after.scale, zero=zero)


@rule(Layer(ops.Pointwise, where=lambda node: type(node.op) in _ROUNDINGS))
def merge_rounding(graph: Graph, match: Match) -> Node | None:
    node, rounding = match.root, _ROUNDINGS[type(match.root.op)]
    befores, afters = list(_before(node)), list(_after(graph, node))
    # Take in as much as possible. But a scaling before the rounding is itself rounded in float32,
    # which may decide a tie, so powers of two are tried first.
    exact = [side for side in befores if (np.frexp(side.scale)[0] == 0.5).all()]
    befores = [*reversed(exact), *befores]
    for after, build, before in product(afters[::-1], (_as_quantize, _as_threshold), befores):
        if new := build(graph, before, after, rounding):
            graph.substitute(after.node, new)
            return node
    return None
