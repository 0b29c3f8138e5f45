"""Epilogues that run partly in 16-bit lanes, where a byte shuffle can stand in for a gather.

A short table is looked up in `pairs`, and the nodes after it stay in pairs for as long as they can.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from qir import ops
from qir.integer_forms import I16
from qir.ir import Bounds, Node, collapsed, constant_values
from qir_backends.c.kernel import Declined, demand
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.schedule import Copy, Layer
from qir_backends.c.vector.emitters import Emitter
from qir_backends.c.vector.epilogue import BINARY, Epilogue, Pointer, varies_by_pixel
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.pairs import (
    Pair,
    PairEmitter,
    Step,
    clamp_steps,
    each,
    in_steps,
    pair_constant,
    rescaled,
)
from qir_backends.c.vector.simd import Simd, Vector
from qir_backends.c.vector.tables import shuffled_table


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
        """The results of some vectors, and the bits of their lanes. `channels` are those of
        `places`, less any one number."""
        firsts = range(0, len(places), 2)
        pairs = [Pair(places[i], channels[i : i + 2][-1] - channels[i]) for i in firsts]

        @cache
        def lanes(node: Node) -> Sequence[Vector]:
            if node is self.first:
                return heads
            if node in self.paired:
                return [x for pair in words(node) for x in simd.unpack_words(pair)][: len(places)]
            if node not in self.emitters:
                return [self.load(simd, node, at.within(node.shape), pointer) for at in places]
            return list(computed(node, self.emitters[node]))

        def computed(node: Node, emitter: Emitter) -> Iterator[str]:
            operands = [lanes(x) for x in node.inputs]
            keys: list[Any] = places if varies_by_pixel(node) else channels
            function = cache(lambda key: emitter(simd, places[keys.index(key)]))
            return (function(key)(*given) for key, *given in zip(keys, *operands, strict=True))

        def in_pairs(vectors: Iterable[Vector]) -> list[str]:
            """Each is packed as soon as it is computed, which frees a register."""
            left = map(str, vectors)
            return [simd.pack_words(first, next(left, first)) for first in left]

        @cache
        def words(node: Node) -> list[str]:
            if node in self.paired:
                return self.paired[node](simd, pairs, *map(words, node.inputs))
            if node.is_constant and collapsed(constant_values(node)).ndim <= 1:
                return [simd.loaded(pair_constant(simd, constant_values(node), x)) for x in pairs]
            readers = (x for x in self.layer.chain if node in x.inputs)
            if node in self.unclamped and all(x in self.paired for x in readers):
                emitter, rule = self.unclamped[node]  # a clamp takes half as long after packing
                known = Bounds(
                    *(np.clip(x, I16.lo, I16.hi) for x in (rule.shifted.lo, rule.shifted.hi))
                )
                clamped = in_steps(clamp_steps(known, rule.limits))
                return clamped(simd, pairs, in_pairs(computed(node, emitter)))
            return in_pairs(lanes(node))

        result, storage = self.result, self.result.type.dtype.storage
        if result in self.paired and storage.itemsize < 4:
            lift = [Step("add", result.type.zero - self.offsets[result])]
            return in_steps(lift)(simd, pairs, words(result)), 16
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
                return in_steps([])
            case ops.Table():
                return shuffled_table(self.isa, op, node.inputs[0].bounds, offsets[0])
            case ops.Rescale(rounding="half_up" | "floor") if not varies_by_pixel(node):
                rule = Rescaling.of(node, offsets, self.offsets[node])
                if self.result.type.dtype.storage == np.uint16:  # nothing narrows it any more
                    return rescaled(rule, lambda rule: rule.shifted)
                return rescaled(rule, partial(self.saturated, node))
            case _ if type(op) in BINARY and not any(offset.any() for offset in offsets):
                return lambda simd, pairs, a, b: each(simd, BINARY[type(op)], a, b)
        raise Declined
