"""Sums, products and selections of comparisons of one value are one multi-threshold quantizer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, Array, DType, Graph, Node, collapsed, kernel_of
from qir_frontends.builder.idioms.matching import close, scaling
from qir_frontends.builder.idioms.rounding import MAX_THRESHOLDS

_MAX_PRODUCT_TERMS = 64


@dataclass(frozen=True)
class Stairs:
    """`offset`, plus `jumps[k]` for each `k` where `source` reaches `at[k]`, or exceeds it if
    `strict[k]`. The arrays are [terms, channels or 1]."""

    source: Node
    at: Array
    strict: Array
    jumps: Array
    offset: Array

    @staticmethod
    def of(node: Node, op: ops.Threshold) -> Stairs | None:
        if node.type.step.ndim > 1:
            return None
        at, strict = (np.atleast_2d(a).T for a in np.broadcast_arrays(op.at, op.strict))
        falling, step = op.sign < 0, np.atleast_1d(node.type.step)
        lowest, highest = op.levels(node, np.array([0, len(at)]))
        jumps = np.ones((len(at), 1)) * (highest - lowest) / len(at) * op.sign * step
        offset = np.where(falling, highest, lowest) * step
        return Stairs(node.inputs[0], at * op.sign, strict ^ falling, jumps, offset)

    @staticmethod
    def from_samples(source: Node, edges: Array, probes: Array, values: Array) -> Stairs | None:
        """The function with these values, if it is constant between `edges`."""
        probes, first = np.unique(probes, return_index=True)
        jumps = np.diff(values[first])
        (places,) = np.nonzero(jumps)
        below, above = probes[places], probes[places + 1]
        strict = np.isin(below, edges)
        sharp = (np.nextafter(below, np.inf) == above) & (strict | np.isin(above, edges))
        if not (len(places) and sharp.all() and np.isfinite(values).all()):
            return None
        columns = (a[:, None] for a in (np.where(strict, below, above), strict, jumps[places]))
        at, strict, jumps = columns
        return Stairs(source, at, strict, jumps, values[first[:1]])

    def scaled(self, scale: Array, shift: Array | float = 0.0) -> Stairs:
        offset = self.offset * scale + shift
        return Stairs(self.source, self.at, self.strict, self.jumps * scale, offset)

    def __add__(self, other: Stairs) -> Stairs:
        width = max(a.shape[1] for x in (self, other) for a in (x.at, x.strict, x.jumps))
        terms: dict[bytes, tuple[Array, Array, Array]] = {}
        for x in (self, other):
            columns = (np.broadcast_to(a, (len(a), width)) for a in (x.at, x.strict, x.jumps))
            for at, strict, jump in zip(*columns, strict=True):
                key = (at + 0.0).tobytes() + strict.tobytes()
                terms[key] = at, strict, jump + (terms[key][2] if key in terms else 0)
        at, strict, jumps = map(np.array, zip(*terms.values(), strict=True))
        return Stairs(self.source, at, strict, jumps, self.offset + other.offset)

    def __mul__(self, other: Stairs) -> Stairs:
        total = self.scaled(other.offset) + other.scaled(self.offset, -self.offset * other.offset)
        for at, strict, jump in zip(other.at, other.strict, other.jumps, strict=True):
            # Both thresholds are reached where the higher one is.
            both = (self.strict & (self.at >= at)) | (strict & (at >= self.at))
            total += Stairs(self.source, np.maximum(self.at, at), both, self.jumps * jump, 0 * jump)
        return total

    def through(self, node: Node) -> Stairs | None:
        """After `node`, a function of each element, as in `sign(sign(x) + 0.1)`."""
        if self.at.shape[1] > 1 or self.strict.shape[1] > 1 or len(self.at) > _MAX_PRODUCT_TERMS:
            return None
        order = np.lexsort((self.strict[:, 0], self.at[:, 0]))
        rises = np.cumsum(np.vstack([0 * self.jumps[:1], self.jumps[order]]), 0)
        levels = np.broadcast_to(self.offset + rises, (len(rises), node.type.channels))
        operand = node.inputs[0]
        values = levels if operand.is_float else np.rint(levels / operand.type.step)
        levels = node.type.real(kernel_of(node, np.float64)(values), np.float64)
        at, strict = self.at[order], self.strict[order]
        return Stairs(self.source, at, strict, np.diff(levels, axis=0), levels[0])

    def build(self, graph: Graph) -> Node | None:
        """One `threshold` that computes this, if it is monotone with evenly spaced levels."""
        real = np.abs(self.jumps).max(1) > 1e-9 * np.abs(self.jumps).max()
        if not real.any():
            return None
        at, strict, jumps = self.at[real], self.strict[real], self.jumps[real]
        step, sign = np.abs(jumps).min(0), np.sign(jumps[0])
        lowest = self.offset + np.where(sign < 0, jumps.sum(0), 0)
        counts = np.rint(jumps * sign / step)[:, 0]
        if not (counts > 0).all() or not close(counts[:, None] * step, jumps * sign):
            return None
        if counts.sum() > max(MAX_THRESHOLDS, len(counts)):
            return None
        base = np.rint(lowest / step).flat[0]
        if counts.sum() == 1 and close(lowest, -step / 2):
            dtype, step, base = BIPOLAR, step / 2, 0
        elif abs(base) < 2**16 and close(lowest + step, (base + 1) * step) | close(
            lowest, base * step
        ):
            dtype = DType.holding(int(base), int(base + counts.sum()))
        else:
            return None
        at, strict = np.broadcast_arrays(at * sign, strict ^ (sign < 0))
        at, strict = (np.repeat(a, counts.astype(int), 0).T for a in (at, strict))
        order = np.lexsort((strict, at))
        at, strict = (np.take_along_axis(a, order, -1) for a in (at, strict))
        if (at == at[0]).all() and (strict == strict[0]).all():
            at, strict = at[0], strict[0]
        op = ops.Threshold(at, collapsed(strict), sign=collapsed(sign), base=int(base))
        return graph.add(op, self.source, dtype=dtype, step=step)


def _stairs(node: Node, known: dict[Node, Stairs]) -> Stairs | None:
    if isinstance(node.op, ops.Threshold | ops.Clip | ops.Round | ops.Abs):
        spelled = (x := node.inputs[0]) in known and node.type.step.ndim <= 1
        if spelled and (stairs := known[x].through(node)):
            return stairs
        return Stairs.of(node, node.op) if isinstance(node.op, ops.Threshold) else None
    if not node.variables or not all(x in known for x in node.variables):
        return None
    if found := scaling(node):
        return known[node.variables[0]].scaled(*found) if max(map(np.ndim, found)) <= 1 else None
    if len(node.inputs) != 2 or len(node.variables) != 2:
        return None
    a, b = (known[x] for x in node.inputs)
    if a.source is not b.source or len(a.at) + len(b.at) > 2 * MAX_THRESHOLDS:
        return None
    match node.op:
        case ops.Add():
            return a + b
        case ops.Sub():
            return a + b.scaled(np.asarray(-1.0))
        case ops.Mul() if len(a.at) * len(b.at) <= _MAX_PRODUCT_TERMS:
            return a * b
    return None


def merge_staircases(graph: Graph) -> None:
    known: dict[Node, Stairs] = {}
    for node in graph.nodes:
        if stairs := _stairs(node, known):
            known[node] = stairs
    # From the end, so that each spelling is replaced whole and its parts fall away.
    for node, stairs in reversed(known.items()):
        spelled = node in graph and node.inputs != (stairs.source,)
        if spelled and (new := stairs.build(graph)):
            graph.substitute(node, new)
