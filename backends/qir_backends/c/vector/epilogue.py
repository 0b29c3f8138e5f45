"""A layer's chain of elementwise nodes, on vectors of 32-bit lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Node, constant_values
from qir_backends.c.buffers import Buffer
from qir_backends.c.kernel import Declined, demand
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.schedule import Copy, Layer
from qir_backends.c.vector import rescales
from qir_backends.c.vector.emitters import Emitter, clamp, in_turn, plus
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.simd import Operation, Simd, Vector
from qir_backends.c.vector.staircases import Counting
from qir_backends.c.vector.tables import gathered_table

Pointer: TypeAlias = Callable[[Buffer, Position], str]  # the address of an operand's element

_ZERO = np.zeros((), np.int64)
BINARY: dict[type, Operation] = {
    ops.Add: "add",
    ops.Sub: "sub",
    ops.Mul: "mul",
    ops.Maximum: "max",
    ops.Minimum: "min",
}


class Epilogue:
    """It declines a chain that needs more than 32-bit lanes can do.

    A vector holds a node's values plus an *offset* that is known while compiling. A loaded operand
    so keeps its zero point, and the rescale that reads it takes that into its bias at no cost.
    """

    def __init__(
        self,
        layer: Layer,
        isa: Isa,
        *,
        head_bits: int = 0,
        free_offset: Array = _ZERO,
        flips: bool = False,
        top_bytes: bool = True,
        clamps: bool = False,
    ) -> None:
        """If the head is a sum in so many `head_bits`, its kernel adds `head_offset` to it. That
        is `free_offset`, which costs the kernel nothing, unless another saves more.

        A kernel that `flips` stores the integers of `self.result`, and if that is not the layer's
        own result, with their top bits flipped. One that `clamps` brings them into
        `self.late_limits` once they are narrowed, when that takes fewer instructions."""
        self.layer, self.isa, self.head_bits = layer, isa, head_bits
        self._may_use_top_bytes = top_bytes and isa.narrows_top_bytes
        self._may_clamp_late = clamps
        self.late_limits: tuple[int | None, int | None] = None, None
        self.in_top_bytes = False  # whether the results end in the top byte of their lanes
        self.result_bits = 32  # that the results are known to fit
        self.result = _before_flip(layer.result) if flips and layer.chain[1:] else layer.result
        self.first = layer.pool or layer.head
        # Only a staircase can read a vector of 64-bit values.
        self.wide = {x for x in layer.chain if isinstance(x.op, ops.Rescale) and _is_wide(x)}
        self.wide |= {self.first} if self.first and head_bits > 32 else set()
        self.offsets: dict[Node, Array] = {self.first: free_offset} if self.first else {}
        self.emitters: dict[Node, Emitter] = {}
        self.unclamped: dict[Node, tuple[Emitter, Rescaling]] = {}  # of each rescale
        demand(layer.result.type.dtype.storage.itemsize <= 4 and layer.result not in self.wide)
        for node in layer.chain:
            for x in node.inputs:
                self.offsets.setdefault(x, _ZERO if x.is_constant else x.type.zero)
            narrow = [x for x in (node, *node.inputs) if x not in self.wide]
            demand(all(x.bounds.signed_bits <= 32 and x.type.zero.ndim <= 1 for x in narrow))
            demand(self.wide.isdisjoint(node.inputs) or isinstance(node.op, ops.Staircase))
            self.offsets[node] = _ZERO
            self.emitters[node] = self._emitter(node)
        loaded = (buffer.node for buffer in layer.inputs if buffer.node in self.offsets)
        demand(all(x.type.dtype.hi < 2**31 for x in loaded))

    @property
    def head_offset(self) -> Array:
        return self.offsets[self.first] if self.first else _ZERO

    def run(
        self,
        simd: Simd,
        places: list[Position],
        heads: list[Vector],
        pointer: Pointer = Buffer.pointer,
    ) -> list[str]:
        """The integers to store at `places`, which all have the same channels. They still need
        saturating to their storage type."""
        values: dict[Node, list[Vector]] = {self.first: heads} if self.first else {}
        load = cache(lambda node, at: self.load(simd, node, at, pointer))
        for node, emitter in self.emitters.items():
            shared = None if varies_by_pixel(node) else emitter(simd, places[0])
            results: list[Vector] = []
            for i, at in enumerate(places):
                operands = (
                    values[x][i] if x in values else load(x, at.within(x.shape))
                    for x in node.inputs
                )
                results.append((shared or emitter(simd, at))(*operands))
            values[node] = results
        return self.stored(simd, places, values[self.result])

    def stored(self, simd: Simd, places: list[Position], results: Sequence[Vector]) -> list[str]:
        """From the vectors of `self.result` to its stored integers."""
        lift = plus(self.result.type.zero - self.offsets[self.result])
        return [lift(simd, at)(str(x)) for at, x in zip(places, results, strict=True)]

    def load(self, simd: Simd, node: Node, at: Position, pointer: Pointer) -> str:
        if node.is_constant:
            return simd.elements(constant_values(node), at)
        buffer = self.layer.buffers[node]
        if node.type.channels == 1:
            return simd.copy(f"(V){{0}} + (int32_t){buffer.load(at)}")
        return simd.widened(pointer(buffer, at), buffer.dtype)

    def _emitter(self, node: Node) -> Emitter:
        """It also sets the offset of `node`, unless that is 0."""
        op, offsets = node.op, [self.offsets[x] for x in node.inputs]
        match op:
            case Copy():
                self.offsets[node] = offsets[0]
                return lambda simd, at: lambda x: x
            case ops.Rescale() if node in self.wide:
                demand(self.isa.wide_lanes and not op.shift.any())
                return rescales.in_wide_lanes(Rescaling.of(node, offsets, _ZERO))
            case ops.Rescale(rounding="half_up" | "floor" | "half_away"):
                return self._rescale(node)
            case ops.Staircase():
                bits = 64 if node.inputs[0] in self.wide else 32
                demand(node.inputs[0].bounds.greatest + int(offsets[0].max()) < 2 ** (bits - 1) - 1)
                counting = Counting.of(node)
                self.offsets[node] = -counting.first
                return counting.emitter(offsets[0], bits)
            case ops.Table():
                return gathered_table(node, op, offsets[0])
            case _ if type(op) in BINARY:
                return _binary(BINARY[type(op)], offsets)
        raise Declined

    def _is_stored(self, node: Node) -> bool:
        """Whether `node` is the result, perhaps but for a copy."""
        result = self.result
        return node is result or (isinstance(result.op, Copy) and result.inputs[0] is node)

    def _rescale(self, node: Node) -> Emitter:
        result, is_stored = self.result, self._is_stored(node)
        storage = result.type.dtype.storage
        self.offsets[node] = lift = result.type.zero if is_stored else _ZERO
        self._absorb_bias(node, lift)
        rule = Rescaling.of(node, [self.offsets[x] for x in node.inputs], lift)
        operands, narrow = rule.operands, rule.in_32_bits()
        plain = rule.negative is None  # only sums of 32 bits can round ties away from zero
        demand(plain or narrow)
        if self._may_use_top_bytes and plain and is_stored and storage.itemsize == 1:
            clamps = narrow is not rule or rule.limits.hi.min() - rule.limits.lo.max() < 255
            if clamps and (top := rescales.in_top_byte(rule)):
                self.in_top_bytes = True
                return rescales.sum_in_32_bits(top, operands)
        own = self.isa.rescale(rule, narrow) if plain else None
        rule = rule if own else narrow or rule
        factors = (Bounds(m, m) for m in rule.multipliers)
        demand(all(bounds.signed_bits <= 32 for bounds in (rule.limits, *rule.operands, *factors)))
        if rule.shifted.signed_bits > 32:
            demand(self.isa.wide_lanes)
            return rescales.saturating(rule)
        if is_stored:
            self.result_bits = max(rule.shifted.signed_bits, rule.limits.signed_bits)
        total = rescales.sum_in_32_bits(rule, operands) if narrow else rescales.sum_in_64_bits(rule)
        self.unclamped[node] = own or total, rule
        known, (lo, hi) = self.saturated(node, rule), (rule.limits.lo, rule.limits.hi)
        is_uniform = lo.min() == lo.max() and hi.min() == hi.max()
        if self._may_clamp_late and is_stored and storage.itemsize < 4 and is_uniform:
            least, greatest = rule.limits.least, rule.limits.greatest
            self.late_limits = (
                least if known.least < least else None,
                greatest if known.greatest > greatest else None,
            )
            return own or total
        return in_turn(own or total, clamp(known, rule.limits))

    def saturated(self, node: Node, rule: Rescaling) -> Bounds:
        """What a rescale's clamp must reckon with: narrowing saturates, which may be enough."""
        known, storage = rule.shifted, self.result.type.dtype.storage
        if not self._is_stored(node) or storage.itemsize == 4:
            return known
        ends = np.iinfo(storage)
        return Bounds(np.maximum(known.lo, ends.min), np.minimum(known.hi, ends.max))

    def _absorb_bias(self, node: Node, lift: Array) -> None:
        """If all that a rescale adds is a whole number of its multiplier, the head's sums can start
        from that number, and the addition is saved."""
        (x, *others), rule = node.inputs, Rescaling.of(node, [_ZERO] * len(node.inputs), lift)
        readers = [reader for reader in self.layer.chain if x in reader.inputs]
        if x is not self.first or others or readers[1:] or not rule.multipliers[0].all():
            return
        units = rule.bias // rule.multipliers[0]
        fits = (x.bounds.exact() + Bounds(units, units)).signed_bits <= self.head_bits
        if fits and units.ndim == 1 and (units * rule.multipliers[0] == rule.bias).all():
            self.offsets[x] = units.astype(np.int64)


def _is_wide(node: Node) -> bool:
    return node.bounds.signed_bits > 32


def _before_flip(node: Node) -> Node:
    """The rescale that `node` only moves between signed and unsigned bytes, or else `node`."""
    if not (isinstance(node.op, Copy) and isinstance(node.inputs[0].op, ops.Rescale)):
        return node
    old, new = node.inputs[0].type, node.type
    ends = [np.iinfo(type.dtype.storage) for type in (old, new)]
    is_flip = {end.min for end in ends} == {0, -128} and ends[0].bits == ends[1].bits
    return (
        node.inputs[0]
        if is_flip and (old.zero - ends[0].min == new.zero - ends[1].min).all()
        else node
    )


def varies_by_pixel(node: Node) -> bool:
    op = node.op
    arrays = [*op.multipliers, op.bias, op.shift] if isinstance(op, ops.Rescale) else []
    return any(np.ndim(array) > 1 for array in arrays)


def _binary(operation: Operation, offsets: list[Array]) -> Emitter:
    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        left, right = (plus(-offset)(simd, at) for offset in offsets)
        return lambda a, b: simd.op(operation, left(a), right(b))

    return emitter
