"""The `compact` pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qir import Context, Pass
from qir.ir import (
    BIPOLAR,
    Array,
    Bounds,
    Graph,
    Ints,
    Node,
    Op,
    ShiftRounding,
    collapsed,
    rounding_term,
)
from qir.ops import IntThreshold, Rescale, SpacedThreshold
from qir_passes.folding.lines import Limit, fit_lines

_MAX_DENOMINATOR = 64  # of the ratios between thresholds
_MAX_SHIFT = 12
_LANE_SHIFT = 22  # up to here, an 8-bit rescale fits 32-bit vector lanes


@dataclass(frozen=True)
class Compact(Pass):
    """Store evenly spaced thresholds as a base and a shift per channel, and their ratios once.

    A layer changes only if that gives the same level for every value that it can reach, and
    takes less space.
    """

    name = "compact"

    def run(self, graph: Graph, context: Context) -> None:
        for node in graph.nodes:
            compact(graph, node)


def compact(graph: Graph, node: Node) -> None:
    op = node.op
    if not isinstance(op, IntThreshold) or node.type.dtype == BIPOLAR or op.at.shape[-1] < 3:
        return
    steps = _Steps.of(op, node)
    if node.inputs[0].bounds.signed_bits > 48:  # no bits would be left for a slope
        return
    for form in (_as_rescale, _as_spaced):
        found = form(op, node, steps)
        if found and _bytes(*found.attributes().values()) < _bytes(op.at, op.sign):
            graph.update(node, found)
            return


def _bytes(*attributes: Any) -> int:
    arrays: list[Array] = []
    for value in attributes:
        arrays += [a for a in (value if isinstance(value, tuple) else [value]) if np.ndim(a)]
    return sum(a.size * Bounds(a, a).dtype.storage.itemsize for a in arrays)


@dataclass(frozen=True, eq=False)
class _Steps:
    """Thresholds as [channels, count], those out of reach brought to the edge of the range."""

    at: Ints
    reachable: Array  # some input reaches the threshold
    missable: Array  # some input stays below it

    @staticmethod
    def of(op: IntThreshold, node: Node) -> "_Steps":
        x = node.inputs[0].bounds * Bounds(op.sign, op.sign)
        lo, hi = x.lo[:, None], x.hi[:, None]
        if op.at.ndim == 1:
            lo, hi = lo.min(keepdims=True), hi.max(keepdims=True)
        at = np.clip(op.at, lo, hi + 1)
        return _Steps(at, at <= hi, at > lo)


def _as_rescale(op: IntThreshold, node: Node, steps: _Steps) -> Op | None:
    """Thresholds a constant distance apart are a multiplication, with no comparing at all."""
    if node.type.zero.ndim:
        return None
    at, count = steps.at, steps.at.shape[1]
    levels = op.base + 1 + np.arange(count)
    # The slope is near 2**shift / spacing, where the spacing is at least this.
    inner = steps.reachable & steps.missable
    span = at.max(1, where=inner, initial=-(2**48)) - at.min(1, where=inner, initial=2**48)
    spacing = np.maximum(span, 1) / np.maximum(inner.sum(1) - 1, 1)
    steepest = min(2**31 - 1, 2**60 // (node.inputs[0].bounds.magnitude + 2))
    finest = np.minimum(
        steepest.bit_length() - 3 + np.frexp(spacing)[1],
        59 - int(np.abs(levels).max()).bit_length(),
    )

    roundings: tuple[ShiftRounding, ...] = ("half_up", "half_even", "half_away")
    for rounding in roundings:
        for shift in (np.minimum(finest, _LANE_SHIFT), finest, np.maximum(finest - 3, 1)):
            shift = shift.astype(np.int64)
            # The least sum that rounds to each level.
            loses_tie = {"half_up": 0, "half_even": levels & 1, "half_away": levels <= 0}[rounding]
            sums = (levels << shift[:, None]) - rounding_term(shift, rounding)[:, None] + loses_tie
            limits = Limit(at, sums, steps.reachable), Limit(at - 1, sums - 1, steps.missable)
            if line := fit_lines(*limits, steepest):
                lo = op.base + int(node.type.zero)
                lo, hi = max(lo, node.type.dtype.lo), min(lo + count, node.type.dtype.hi)
                multiplier, shift, bias = map(collapsed, (line[0] * op.sign, shift, line[1]))
                return Rescale((multiplier,), shift, bias, rounding, lo=lo, hi=hi)
    return None


def _as_spaced(op: IntThreshold, node: Node, steps: _Steps) -> Op | None:
    at = steps.at
    for ratios in _ratios(steps):
        for shift in range(_MAX_SHIFT + 1):
            if (int(np.abs(at).max()) + 1) << shift >= 2**29:
                break
            at_least = Limit(ratios, at << shift, steps.missable)
            at_most = Limit(ratios, ((at + 1) << shift) - 1, steps.reachable)
            if line := fit_lines(at_least, at_most, 2**30 // int(ratios[-1])):
                if np.abs(line[1]).max() < 2**30:
                    return SpacedThreshold(ratios, *line, shift, sign=op.sign, base=op.base)
                break
    return None


def _ratios(steps: _Steps) -> Iterator[Ints]:
    """Whole ratios that every channel's thresholds keep, to within their rounding."""
    rises = steps.at[(steps.reachable & steps.missable).all(1)].astype(np.float64)
    rises -= rises[:, :1]
    spans = rises[:, -1:]
    if not spans.any():
        return
    shares = (rises * spans).sum(0) / (spans**2).sum()
    count, tried = rises.shape[1], 0
    for denominator in range(count - 1, max(_MAX_DENOMINATOR, 2 * count)):
        ratios = np.rint(shares * denominator)
        if (np.abs(rises - ratios * spans / denominator) < 1).all() and (tried := tried + 1) <= 3:
            yield ratios.astype(np.int64)
