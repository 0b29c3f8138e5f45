"""A layer's chain of elementwise nodes, on vectors of 32-bit lanes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.ir import BIPOLAR, Array, Bounds, Node
from qir.ir.evaluate import constant_values
from qir_backends.c.code import wrapped
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.schedule import Copy, Layer
from qir_backends.c.x86.simd import Isa, Simd


class Wide(NamedTuple):
    """Values of 64 bits: those of the even lanes, and those of the odd ones."""

    even: str
    odd: str


Vector: TypeAlias = str | Wide
# Given the place of some channels, loads their constants and returns the code for one pixel.
Step: TypeAlias = Callable[[Simd, Position], Callable[..., str]]

_ZERO = np.zeros((), np.int64)
MOST_THRESHOLDS = 15
_BINARY: dict[type, str] = {
    ops.Add: "vpaddd",
    ops.Sub: "vpsubd",
    ops.Mul: "vpmulld",
    ops.Maximum: "vpmaxsd",
    ops.Minimum: "vpminsd",
}


class Counting(NamedTuple):
    """A staircase as `(u ^ flip) * scale + first`, where `-u` of the `ends` exceed its operand."""

    ends: list[Array]
    flip: Array
    scale: int
    first: Array

    @staticmethod
    def of(node: Node, op: ops.Staircase) -> Counting:
        x, rising = node.inputs[0].bounds.exact(), op.sign > 0
        columns = np.atleast_2d(op.thresholds()).T.astype(object)
        # -x reaches t exactly when x is under 1 - t.
        ends = [np.clip(np.where(rising, t, 1 - t), x.lo, x.hi + 1) for t in columns]
        scale, base = (2, -1) if node.type.dtype == BIPOLAR else (1, op.base)
        # If rising, all but -u thresholds are reached. If not, -u are, which is ~u + 1.
        first = base + scale * np.where(rising, len(ends), 1)
        return Counting(ends, np.where(rising, 0, -1), scale, first)


class NotInLanes(Exception):
    """The chain needs more than 32-bit lanes can do."""


class Epilogue:
    """Each vector holds a node's values plus an offset, which spares work on zero points."""

    def __init__(self, layer: Layer, isa: Isa, *, head_bits: int = 0) -> None:
        """If the head is a sum in so many `head_bits`, its kernel adds `head_offset` to it."""
        self.layer, self.isa = layer, isa
        self.in_top_bytes = False  # whether the results end in the top byte of their lanes
        self.first = layer.pool or layer.head
        self.wide, self.head_bits = self.first if head_bits > 32 else None, head_bits
        self.offsets: dict[Node, Array] = {self.first: _ZERO} if self.first else {}
        self.steps: dict[Node, Step] = {}
        if layer.result.type.dtype.storage.itemsize > 4 or layer.result is self.wide:
            raise NotInLanes
        for node in layer.chain:
            for x in node.inputs:
                self.offsets.setdefault(x, _ZERO if x.is_constant else x.type.zero)
            narrow = [x for x in (node, *node.inputs) if x is not self.wide]
            if any(x.bounds.signed_bits > 32 or x.type.zero.ndim > 1 for x in narrow):
                raise NotInLanes
            if self.wide in node.inputs and not isinstance(node.op, ops.Staircase):
                raise NotInLanes
            self.offsets[node] = _ZERO
            self.steps[node] = self._step(node)
        for buffer in layer.inputs:
            if buffer.node in self.offsets and buffer.node.type.dtype.hi >= 2**31:
                raise NotInLanes

    @property
    def head_offset(self) -> Array:
        return self.offsets[self.first] if self.first else _ZERO

    def _absorb_bias(self, node: Node, lift: Array) -> None:
        """Move what a rescale adds to the start of the head's sums, if that is exact."""
        (x, *others), rule = node.inputs, Rescaling.of(node, [_ZERO] * len(node.inputs), lift)
        readers = [reader for reader in self.layer.chain if x in reader.inputs]
        if x is not self.first or others or readers[1:] or not rule.multipliers[0].all():
            return
        units = rule.bias // rule.multipliers[0]
        fits = (x.bounds.exact() + Bounds(units, units)).signed_bits <= self.head_bits
        if fits and units.ndim == 1 and (units * rule.multipliers[0] == rule.bias).all():
            self.offsets[x] = units.astype(np.int64)

    def run(self, simd: Simd, places: list[Position], heads: list[Vector]) -> list[str]:
        """The integers to store at `places`, which all have the same channels. They still need
        saturating to their storage type."""
        values: dict[Node, list[Vector]] = {self.first: heads} if self.first else {}
        load = cache(lambda node, at: self._load(simd, node, at))
        for node, step in self.steps.items():
            uniform = all(np.ndim(a) <= 1 for a in _arrays(node))
            apply = step(simd, places[0]) if uniform else None
            results: list[Vector] = []
            for i, at in enumerate(places):
                operands = (
                    values[x][i] if x in values else load(x, at.within(x.shape))
                    for x in node.inputs
                )
                results.append((apply or step(simd, at))(*operands))
            values[node] = results
        result = self.layer.result
        lift = result.type.zero - self.offsets[result]
        return [_plus(simd, lift, at)(str(v)) for at, v in zip(places, values[result], strict=True)]

    def _load(self, simd: Simd, node: Node, at: Position) -> str:
        if node.is_constant:
            return simd.elements(constant_values(node), at)
        buffer = self.layer.buffers[node]
        if node.type.channels == 1:
            return simd.copy(f"(V){{0}} + (int32_t){buffer.load(at)}")
        return simd.widened(buffer.pointer(at), buffer.dtype)

    def _step(self, node: Node) -> Step:
        op, offsets = node.op, [self.offsets[x] for x in node.inputs]
        if isinstance(op, Copy):
            self.offsets[node] = offsets[0]
            return lambda simd, at: lambda x: x
        if isinstance(op, ops.Rescale) and op.rounding in ("half_up", "floor"):
            return self._rescale(node)
        if isinstance(op, ops.Staircase) and op.thresholds().shape[-1] <= MOST_THRESHOLDS:
            return self._staircase(node, op, offsets[0])
        if isinstance(op, ops.Table):
            return _table(node, op, offsets[0])
        if not (mnemonic := _BINARY.get(op.__class__)):
            raise NotInLanes

        def step(simd: Simd, at: Position) -> Callable[..., str]:
            left, right = (_plus(simd, -offset, at) for offset in offsets)
            return lambda a, b: simd.op(mnemonic, left(a), right(b))

        return step

    def _is_stored(self, node: Node) -> bool:
        """Whether `node` is the result, perhaps but for a copy."""
        result = self.layer.result
        return node is result or (isinstance(result.op, Copy) and result.inputs[0] is node)

    def _rescale(self, node: Node) -> Step:
        result = self.layer.result
        lift = result.type.zero if self._is_stored(node) else _ZERO
        self.offsets[node] = lift
        self._absorb_bias(node, lift)
        offsets = [self.offsets[x] for x in node.inputs]
        rule = Rescaling.of(node, offsets, lift)
        is_bytes = self._is_stored(node) and result.type.dtype.storage.itemsize == 1
        narrow = rule.in_32_bits()
        clamps = narrow is not rule or rule.limits.hi.min() - rule.limits.lo.max() < 255
        if self.isa.is_512 and is_bytes and clamps and (top := _in_top_byte(rule)):
            self.in_top_bytes = True
            return _sum_in_32_bits(top, node, offsets)
        rule = narrow or rule
        factors = (Bounds(m, m) for m in rule.multipliers)
        if max(b.signed_bits for b in (rule.shifted, rule.limits, *rule.operands, *factors)) > 32:
            raise NotInLanes
        known, storage = rule.shifted, result.type.dtype.storage
        if self._is_stored(node) and storage.itemsize < 4:  # packing saturates
            ends = np.iinfo(storage)
            known = Bounds(np.maximum(known.lo, ends.min), np.minimum(known.hi, ends.max))
        total = _sum_in_32_bits(rule, node, offsets) if narrow else _sum_in_64_bits(rule)
        clamp = _clamp(known, rule.limits)

        def step(simd: Simd, at: Position) -> Callable[..., str]:
            shifted, clamped = total(simd, at), clamp(simd, at)
            return lambda *operands: clamped(shifted(*operands))

        return step

    def _staircase(self, node: Node, op: ops.Staircase, offset: Array) -> Step:
        """Counts the thresholds that the operand is under."""
        is_wide = node.inputs[0] is self.wide
        bits = 64 if is_wide else 32
        if node.inputs[0].bounds.greatest + int(offset.max()) >= 2 ** (bits - 1) - 1:
            raise NotInLanes
        ends, flip, scale, first = Counting.of(node, op)
        columns = [wrapped(end + offset, bits) for end in ends]
        self.offsets[node] = -first

        def step(simd: Simd, at: Position) -> Callable[..., str]:
            halves = (0, 1) if is_wide else (0,)
            limits = [[simd.elements(t, at, bits, half) for half in halves] for t in columns]
            flips = simd.elements(flip, at) if flip.any() else None

            def apply(value: Vector) -> str:
                lanes = value if isinstance(value, Wide) else [value]
                counts = [simd.copy("{0}") for _ in lanes]
                for limit in limits:
                    for total, lane, end in zip(counts, lanes, limit, strict=True):
                        simd.count_down_if_greater(total, end, lane, "q" if is_wide else "d")
                under = counts[0]
                if is_wide:
                    under = simd.odd_from(under, simd.op("vpsllq", counts[1], immediate=32))
                under = simd.bitwise("xor", under, flips) if flips else under
                return simd.op("vpaddd", under, under) if scale == 2 else under

            return apply

        return step


def _arrays(node: Node) -> list[Array]:
    op = node.op
    return [*op.multipliers, op.bias, op.shift] if isinstance(op, ops.Rescale) else []


def _with(mnemonic: str, array: Array, needed: ArrayLike = True) -> Step:
    """An instruction whose second operand is constant."""
    constant = wrapped(array)

    def step(simd: Simd, at: Position) -> Callable[..., str]:
        if not np.any(needed):
            return lambda x: x
        operand = simd.elements(constant, at)
        return lambda x: simd.op(mnemonic, x, operand)

    return step


def _plus(simd: Simd, array: Array, at: Position) -> Callable[..., str]:
    return _with("vpaddd", array, array)(simd, at)


def _in_turn(*steps: Step) -> Step:
    def step(simd: Simd, at: Position) -> Callable[..., str]:
        functions = [each(simd, at) for each in steps]

        def apply(x: str) -> str:
            for function in functions:
                x = function(x)
            return x

        return apply

    return step


def _clamp(known: Bounds, limits: Bounds) -> Step:
    raised = _with("vpmaxsd", limits.lo, known.lo < limits.lo)
    return _in_turn(raised, _with("vpminsd", limits.hi, known.hi > limits.hi))


def _in_top_byte(rule: Rescaling) -> Rescaling | None:
    """If clamping its operand alone keeps a result within its limits, it needs no shift either."""
    if len(rule.operands) > 1 or rule.shift.max() > 24 or rule.operands[0].signed_bits > 32:
        return None
    rule = rule.saturated()
    if (rule.shifted.lo < rule.limits.lo).any() or (rule.shifted.hi > rule.limits.hi).any():
        return None
    up = 24 - rule.shift
    return replace(
        rule, multipliers=[rule.multipliers[0] << up], bias=rule.bias << up, shift=0 * up
    )


def _sum_in_32_bits(rule: Rescaling, node: Node, offsets: list[Array]) -> Step:
    terms = []
    for i, multiplier in enumerate(rule.multipliers):
        known = node.inputs[i].bounds + Bounds(offsets[i], offsets[i])
        scaled = _with("vpmulld", multiplier, multiplier != 1)
        terms.append(_in_turn(_clamp(known, rule.operands[i]), scaled))
    ending = _in_turn(
        _with("vpaddd", rule.bias, rule.bias), _with("vpsravd", rule.shift, rule.shift)
    )

    def step(simd: Simd, at: Position) -> Callable[..., str]:
        functions, end = [term(simd, at) for term in terms], ending(simd, at)

        def apply(*operands: str) -> str:
            total, *others = (f(x) for f, x in zip(functions, operands, strict=True))
            for product in others:
                total = simd.op("vpaddd", total, product)
            return end(total)

        return apply

    return step


def _sum_in_64_bits(rule: Rescaling) -> Step:
    """Even lanes end in the low half of their 64 bits, and odd ones in the high half."""
    first = np.minimum(rule.shift, 32)
    rest = _with("vpsravd", rule.shift - first, rule.shift > 32)
    multipliers, bias = [wrapped(m, 64) for m in rule.multipliers], wrapped(rule.bias, 64)
    shifts = ("vpsrlvq", wrapped(first, 64)), ("vpsllvq", wrapped(32 - first, 64))

    def step(simd: Simd, at: Position) -> Callable[..., str]:
        constants = [
            [simd.elements(array, at, 64, half) for array in (bias, shifts[half][1], *multipliers)]
            for half in (0, 1)
        ]
        end = rest(simd, at)

        def apply(*operands: str) -> str:
            halves = []
            for half, (total, shift, *factors) in enumerate(constants):
                for x, factor in zip(operands, factors, strict=True):
                    lanes = simd.op("vpsrlq", x, immediate=32) if half else x
                    total = simd.op("vpaddq", total, simd.op("vpmuldq", lanes, factor))
                halves.append(simd.op(shifts[half][0], total, shift))
            return end(simd.odd_from(*halves))

        return apply

    return step


def _table(node: Node, op: ops.Table, offset: Array) -> Step:
    entries = np.atleast_2d(op.entries)
    rises = np.diff(entries, append=entries[:, -1:])
    if (int(abs(rises).max()) + 1) << op.shift >= 2**31 or op.start + op.span >= 2**31:
        raise NotInLanes
    ends = Bounds(np.array(op.start), np.array(op.start + op.span))
    start = np.array(-op.start)
    position = _in_turn(
        _with("vpsubd", offset, offset),
        _clamp(node.inputs[0].bounds, ends),
        _with("vpaddd", start, start),
    )
    rows = np.arange(len(entries)) * entries.shape[1]
    # Lanes past the last channel hold anything, so every index is forced into the table.
    index = _in_turn(_with("vpaddd", rows, rows), _with("vpminud", np.array(entries.size - 1)))

    def step(simd: Simd, at: Position) -> Callable[..., str]:
        position_of, index_of = position(simd, at), index(simd, at)

        def apply(x: str) -> str:
            place = position_of(x)
            entry = index_of(simd.op("vpsrld", place, immediate=op.shift) if op.shift else place)
            below = simd.gather(simd.code.constant(wrapped(entries)), entry)
            if not op.shift:
                return below
            fraction = simd.bitwise("and", place, simd.splat((1 << op.shift) - 1))
            rise = simd.op(
                "vpmulld", simd.gather(simd.code.constant(wrapped(rises)), entry), fraction
            )
            rise = simd.op("vpaddd", rise, simd.splat(1 << op.shift >> 1))
            return simd.op("vpaddd", below, simd.op("vpsrad", rise, immediate=op.shift))

        return apply

    return step
