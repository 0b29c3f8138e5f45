"""Epilogues that run partly in 16-bit lanes, where a byte shuffle can stand in for a gather.

A *pair* is two vectors of 32-bit lanes packed into one of 16-bit lanes. A short table is looked up
for two pairs at once, and the nodes after it stay in pairs for as long as they can.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qir import ops
from qir.integer_forms import I16
from qir.ir import Array, Bounds, Node, collapsed, constant_values
from qir_backends.c.code import round_up, wrapped
from qir_backends.c.kernel import Declined, demand
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.schedule import Copy, Layer
from qir_backends.c.vector.emitters import Emitter
from qir_backends.c.vector.epilogue import BINARY, Epilogue, Pointer, varies_by_pixel
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.simd import Operation, Simd, Vector


class Pair(NamedTuple):
    at: Position  # of its first vector
    further: int  # channels from there to its second


# Given the places of one or two pairs, and each operand's pairs there, writes the result's.
PairEmitter: TypeAlias = Callable[..., list[str]]


class Step(NamedTuple):
    """An operation on 16-bit lanes with a constant, which is per channel at most."""

    operation: Operation
    constant: Array


class WordEpilogue(Epilogue):
    """It declines a chain without a table that is short enough."""

    def __init__(self, layer: Layer, isa: Isa, **options: Any) -> None:
        demand(isa.word_lanes and any(isinstance(x.op, ops.Table) for x in layer.chain))
        super().__init__(layer, isa, top_bytes=False, **options)
        self.paired: dict[Node, PairEmitter] = {}
        for node in layer.chain:
            packed = {x for other in self.paired for x in (other, *other.inputs)}
            with suppress(Declined):
                demand(isinstance(node.op, ops.Table) or packed.intersection(node.inputs))
                self.paired[node] = self._pair_emitter(node)
        demand(self.paired)

    def packed(
        self,
        simd: Simd,
        places: list[Position],
        channels: list[int],
        heads: list[Vector],
        pointer: Pointer,
    ) -> tuple[list[str], int]:
        """The results of up to four vectors, and the bits of their lanes. `channels` are those of
        `places`, less any one number."""
        halves = [(i, min(i + 1, len(places) - 1)) for i in range(0, len(places), 2)]
        pairs = [Pair(places[i], channels[j] - channels[i]) for i, j in halves]

        @cache
        def lanes(node: Node) -> Sequence[Vector]:
            if node is self.first:
                return heads
            if node in self.paired:
                return [x for pair in words(node) for x in simd.unpack_words(pair)][: len(places)]
            if node not in self.emitters:
                return [self.load(simd, node, at.within(node.shape), pointer) for at in places]
            return computed(node, self.emitters[node])

        def computed(node: Node, emitter: Emitter) -> list[str]:
            operands = [lanes(x) for x in node.inputs]
            keys: list[Any] = places if varies_by_pixel(node) else channels
            function = cache(lambda key: emitter(simd, places[keys.index(key)]))
            return [function(key)(*given) for key, *given in zip(keys, *operands, strict=True)]

        def in_pairs(vectors: Sequence[Vector]) -> list[str]:
            return [simd.pack_words(str(vectors[i]), str(vectors[j])) for i, j in halves]

        @cache
        def words(node: Node) -> list[str]:
            if node in self.paired:
                return self.paired[node](simd, pairs, *map(words, node.inputs))
            if node.is_constant and collapsed(constant_values(node)).ndim <= 1:
                return [_constant(simd, constant_values(node), pair) for pair in pairs]
            readers = (x for x in self.layer.chain if node in x.inputs)
            if node in self.unclamped and all(x in self.paired for x in readers):
                emitter, rule = self.unclamped[node]  # a clamp takes half as long after packing
                known = Bounds(
                    *(np.clip(x, I16.lo, I16.hi) for x in (rule.shifted.lo, rule.shifted.hi))
                )
                clamped = _in_steps(_clamp_steps(known, rule.limits))
                return clamped(simd, pairs, in_pairs(computed(node, emitter)))
            return in_pairs(lanes(node))

        result, storage = self.result, self.result.type.dtype.storage
        if result in self.paired and storage in (np.int8, np.uint8, np.int16):
            lift = [Step("add", result.type.zero - self.offsets[result])]
            return _in_steps(lift)(simd, pairs, words(result)), 16
        return self.stored(simd, places, lanes(result)), 32

    def _held(self, node: Node) -> Bounds:
        return node.bounds.exact() + Bounds(self.offsets[node], self.offsets[node])

    def _pair_emitter(self, node: Node) -> PairEmitter:
        op, offsets = node.op, [self.offsets[x] for x in node.inputs]
        # Packing saturates, which does no harm to an operand that a table clamps anyway.
        exact = (
            [node] if isinstance(op, ops.Table) and not offsets[0].any() else [node, *node.inputs]
        )
        demand(all(self._held(x).signed_bits <= 16 for x in exact))
        match op:
            case Copy():
                return _in_steps([])
            case ops.Table():
                return _shuffled_table(self.isa, op, node.inputs[0].bounds, offsets[0])
            case ops.Rescale(rounding="half_up" | "floor") if not varies_by_pixel(node):
                rule = Rescaling.of(node, offsets, self.offsets[node])
                steps = _rescale_steps(rule)
                return _in_steps(steps + _clamp_steps(self.saturated(node, rule), rule.limits))
            case _ if type(op) in BINARY and not any(offset.any() for offset in offsets):
                return lambda simd, pairs, *operands: [
                    simd.op(BINARY[type(op)], a, b, 16) for a, b in zip(*operands, strict=True)
                ]
        raise Declined


def _constant(simd: Simd, array: Array, pair: Pair) -> str:
    values, lanes = collapsed(wrapped(array, 16)).ravel(), simd.isa.lanes
    if values.size == 1:
        return simd.pattern(values)
    # Packing leaves four lanes of the first vector in each 128 bits, and then four of the second.
    first = np.arange(round_up(values.size, lanes)).reshape(-1, 4)
    table = values.take(np.hstack([first, first + pair.further]), mode="clip")
    return simd.load(f"{simd.code.constant(table)} + 2 * {pair.at.c}")


def _in_steps(steps: list[Step]) -> PairEmitter:
    def emitter(simd: Simd, pairs: list[Pair], values: list[str]) -> list[str]:
        for operation, constant in steps:
            if operation in ("add", "shift_right") and not constant.any():
                continue
            if operation == "shift_right":
                values = [simd.shift(operation, x, int(constant.max()), 16) for x in values]
                continue
            operands = (_constant(simd, constant, pair) for pair in pairs)
            values = [simd.op(operation, x, k, 16) for x, k in zip(values, operands, strict=True)]
        return values

    return emitter


def _clamp_steps(known: Bounds, limits: Bounds) -> list[Step]:
    lo, hi = (np.clip(end, I16.lo, I16.hi) for end in (limits.lo, limits.hi))
    raised = [Step("max", lo)] if (known.lo < limits.lo).any() else []
    return raised + ([Step("min", hi)] if (known.hi > limits.hi).any() else [])


def _rescale_steps(rule: Rescaling) -> list[Step]:
    """The high half of a 16-bit product is exact if nothing is added to its low half."""
    demand(len(rule.operands) == 1)
    rounded = rule.raised(np.maximum(rule.shift, 15))
    if (rounded.shift == 15).all() and (rounded.bias % 2**15 == 2**14).all():
        demand(abs(rounded.multipliers[0]).max() < 2**15 and rule.shifted.signed_bits <= 16)
        return [Step("mul_high_rounded", rounded.multipliers[0]), Step("add", rounded.bias >> 15)]
    for least in (np.maximum(rule.shift.max(), 16), np.maximum(rule.shift, 18)):
        with suppress(Declined):
            return _upper_steps(rule.raised(least + 0 * rule.shift))
    # A multiplier that would outgrow 16 bits gives some of its factors of 2 to the operand, which
    # has room for them once it is clamped to where the result saturates.
    (known,), narrow = rule.operands, rule.saturated()
    high, factor = narrow.raised(np.maximum(rule.shift, 18)), 1 << np.maximum(18 - rule.shift, 0)
    lifted = narrow.operands[0] * Bounds(factor, factor)
    demand(lifted.signed_bits <= 16)
    needed = known * Bounds(factor, factor)
    lo = np.where(needed.lo < I16.lo, narrow.operands[0].lo, known.lo)
    rest = replace(high, operands=[Bounds(lo * factor, lifted.hi)], multipliers=rule.multipliers)
    clamps = _clamp_steps(known, Bounds(lo, narrow.operands[0].hi))
    return [*clamps, Step("mul", factor), *_upper_steps(rest)]


def _upper_steps(rule: Rescaling) -> list[Step]:
    """For a shift of at least 16."""
    rest = rule.shift - 16
    demand(abs(rule.multipliers[0]).max() < 2**15 and rule.total.signed_bits <= 32)
    demand(rest.max() <= 15 and not (rule.bias % 2**16).any())
    # There is no shift by a count for each lane, but a product's high half is one.
    uniform = rest.min() == rest.max()
    shift = Step("shift_right", rest) if uniform else Step("mul_upper", 1 << 16 - rest)
    return [Step("mul_upper", rule.multipliers[0]), Step("add", rule.bias >> 16), shift]


def _shuffled_table(isa: Isa, op: ops.Table, known: Bounds, offset: Array) -> PairEmitter:
    """It interpolates with one rounded high multiply: the rise to the next entry times the
    fraction of the way there."""
    demand(op.entries.ndim == 1 and op.shift <= 15)
    entries, start, shift = op.entries.astype(np.int64), op.start, op.shift
    is_even = len(entries) % 2 and 2 * start == -op.span and (entries == entries[::-1]).all()
    if is_even:  # half of it serves, for the operand's magnitude
        entries, start = entries[len(entries) // 2 :], 0
    last, rises = (len(entries) - 1) << shift, np.diff(entries, append=entries[-1])
    if shift and last and (rises[-2] * (2**shift - 1) + 2 ** (shift - 1)) >> shift == rises[-2]:
        # Just short of the last entry the result is the same, which saves looking that one up.
        last, entries, rises = last - 1, entries[:-1], rises[:-1]
    ends = Bounds(np.asarray(start), np.asarray(start + last))
    demand(
        len(entries) <= 256
        and ends.signed_bits <= 16
        and (known.signed_bits <= 16 or not offset.any())
    )
    demand(abs(rises).max() < 2**15 or not shift)
    lifts_rises = abs(rises).max() < 2**shift  # or else each fraction must be shifted up
    columns = [entries, rises << (15 - shift) * lifts_rises] if shift else [entries]
    planes = [wrapped(column >> bits, 8) for column in columns for bits in (0, 8)]
    varied = [i for i, plane in enumerate(planes) if plane.min() < plane.max()]
    demand(len(varied) * round_up(len(entries), 16) <= isa.looked_up_bytes)
    centred = _in_steps([Step("add", -offset)])
    clamps = [Step("min_unsigned", ends.hi)] if is_even else _clamp_steps(known, ends)
    placed = _in_steps([*clamps, Step("add", -ends.lo)])

    def emitter(simd: Simd, pairs: list[Pair], values: list[str]) -> list[str]:
        values = centred(simd, pairs, values)
        places = placed(simd, pairs, [simd.magnitude(x) for x in values] if is_even else values)
        whole = [simd.shift("shift_right_unsigned", x, shift, 16) if shift else x for x in places]
        indices = simd.pack_bytes(whole, np.dtype(np.uint8))
        found = dict(zip(varied, simd.look_up([planes[i] for i in varied], indices), strict=True))
        low_and_high = [found.get(i) or simd.pattern(x[:1]) for i, x in enumerate(planes)]
        results = []
        for half, place in enumerate(places):
            result = simd.zip_bytes(low_and_high[0], low_and_high[1], half)
            if shift:
                fraction = simd.op("and", place, simd.pattern(np.array([2**shift - 1], np.int16)))
                if not lifts_rises:
                    fraction = simd.shift("shift_left", fraction, 15 - shift, 16)
                rise = simd.zip_bytes(low_and_high[2], low_and_high[3], half)
                result = simd.op("add", result, simd.op("mul_high_rounded", rise, fraction, 16), 16)
            results.append(result)
        return results

    return emitter
