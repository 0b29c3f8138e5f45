"""Layers that are too wide for products of 16 bits and sums of 32, as several that are not.

If a few slices of the input channels each have sums that fit, those are the pieces. Otherwise the
input, the weights or both are cut into high and low bits, which doubles the products. Each piece is
a layer of its own, and the rescale that read the whole sum adds them up, with the same result.
Thresholds get such a rescale in front of them, where that is faster than products of 32 bits.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from itertools import product as combinations
from typing import NamedTuple

import numpy as np

from qir import ops
from qir.ir import I32, Array, Bounds, DType, Graph, Node, constant_values, unbounded
from qir_backends.c.code import round_up
from qir_backends.c.filters import Filters
from qir_backends.c.vector.arithmetic import is_wide, rate, spread, suits_vectors
from qir_backends.c.vector.isa import Isa

_CUTS = range(17)  # the bits of a low piece; with 0, the operand stays whole
_MOST_SLICES, _SLICE_CHANNELS = 4, 16  # which a slice has a multiple of, so that it fills vectors


class Piece(NamedTuple):
    x: Node
    weights: Array
    place: int  # of the lowest bit of its sums, in those of the whole layer


def cut_wide_layers(graph: Graph, isa: Isa) -> None:
    cutter = _Cutter(graph)
    layers = [x for x in graph.nodes if isinstance(x.op, ops.Linear) and not x.is_constant]
    for node in layers:
        reader = graph.sole_reader(node)
        if not (reader and isinstance(reader.op, ops.Rescale | ops.Staircase) and is_wide(node)):
            continue
        is_plain = len(set(reader.inputs)) == len(reader.inputs) and suits_vectors(Filters(node))
        pieces = (cutter.by_channels(node) or cutter.by_bits(node)) if is_plain else []
        if pieces and isinstance(reader.op, ops.Rescale):
            _replace(graph, node, reader, pieces)
        elif 0 < len(pieces) < rate(isa.word_product(None)) / rate(isa.long_product()) - 1:
            same = ops.Rescale((np.ones((), np.int64),))
            total = graph.add_exact(same, node, name=f"{node.name}.sum")
            graph.update(reader, inputs=(total,))
            _replace(graph, node, total, pieces)
    graph.remove_dead()


class _Cutter:
    """Layers that read the same input share its pieces."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._slice, self._halves = cache(self._new_slice), cache(self._new_halves)

    def by_channels(self, node: Node) -> list[Piece]:
        assert isinstance(node.op, ops.Linear)
        x, weights = node.inputs[0], constant_values(node.inputs[1])
        for count in range(2, _MOST_SLICES + 1) if node.op.group_count == 1 else ():
            size = round_up(-(-x.type.channels // count), _SLICE_CHANNELS)
            parts = {i: weights[..., i : i + size] for i in range(0, x.type.channels, size)}
            if all(_fits(spread(x), _gain(part)) for part in parts.values()):
                return [Piece(self._slice(x, i, w.shape[-1]), w, 0) for i, w in parts.items()]
        return []

    def by_bits(self, node: Node) -> list[Piece]:
        """The fewest pieces, and then the lowest cuts, which keep the multipliers short."""
        x, weights = node.inputs[0], constant_values(node.inputs[1])
        gain = cache(lambda cut: max(map(_gain, _weight_halves(weights, cut).values())))
        options = sorted(combinations(_CUTS, _CUTS), key=lambda x: (-x.count(0), sum(x), x))
        values = x.bounds.with_zero().exact()
        spreads = [max(int(((values.hi >> n) - (values.lo >> n)).max()), 2**n - 1) for n in _CUTS]
        for cut, weight_cut in options:
            if _fits(spreads[cut], gain(weight_cut)):
                halves = self._halves(x, cut).items(), _weight_halves(weights, weight_cut).items()
                return [Piece(half, w, a + b) for (a, half), (b, w) in combinations(*halves)]
        return []

    def _new_slice(self, x: Node, first: int, count: int) -> Node:
        if count == x.type.channels:
            return x
        *others, _ = x.shape
        starts, strides = (*(0 for _ in others), first), (1,) * len(x.shape)
        op = ops.Slice(starts, (*others, first + count), strides)
        return self.graph.add(op, x, name=f"{x.name}.slice")

    def _new_halves(self, x: Node, cut: int) -> dict[int, Node]:
        if not cut:
            return {0: x}
        one, add = np.ones((), np.int64), self.graph.add
        dtype = Bounds(x.bounds.lo >> cut, x.bounds.hi >> cut).with_zero().dtype
        op = ops.Rescale((one,), one * cut, rounding="floor")
        high = add(op, x, name=f"{x.name}.high", dtype=dtype)
        op, dtype = ops.Rescale((one, -one << cut)), DType.integer(cut, signed=False)
        return {0: add(op, x, high, name=f"{x.name}.low", dtype=dtype), cut: high}


def _weight_halves(weights: Array, cut: int) -> dict[int, Array]:
    """By the place of their lowest bit."""
    if not cut:
        return {0: weights}
    high = (weights.astype(np.int64) + (1 << cut - 1)) >> cut
    return {0: weights - (high << cut), cut: high}


def _gain(weights: Array) -> int:
    """The most by which a sum's range exceeds its input's; or too much, for weights too wide."""
    if Bounds(weights, weights).signed_bits > 16:
        return 2**32
    return int(abs(weights.astype(np.int64)).reshape(len(weights), -1).sum(1).max())


def _fits(input_spread: int, gain: int) -> bool:
    return input_spread < 2**16 and max(input_spread, 1) * gain < 2**32 - 1


def _replace(graph: Graph, node: Node, reader: Node, pieces: list[Piece]) -> None:
    """Each piece has the bias that centres its sums, and the rescale makes up for that. Nothing
    changes if the rescale would then outgrow what vectors multiply and add."""
    op, rescale = node.op, reader.op
    assert isinstance(op, ops.Linear) and isinstance(rescale, ops.Rescale)
    terms = dict(zip(reader.inputs, map(unbounded, rescale.multipliers), strict=True))
    factor = terms.pop(node)
    bias = rescale.bias + op.bias(node) * factor
    for x, values, place in pieces:
        filters = graph.constant(values, node.inputs[1].name, Bounds(values, values).dtype)
        piece = graph.add(op, x, filters, name=f"{node.name}.piece", dtype=I32)
        centre = (piece.bounds.lo + piece.bounds.hi + 1) // 2
        start = graph.constant(-centre, f"{node.name}.centre", I32)
        graph.update(piece, inputs=(x, filters, start))
        terms[piece] = factor << place
        bias = bias + centre * terms[piece]
    total = sum((x.bounds.exact() * Bounds(m, m) for x, m in terms.items()), Bounds(bias, bias))
    if abs(terms[piece]).max() < 2**31 and total.signed_bits < 64:
        added = replace(rescale, multipliers=tuple(terms.values()), bias=bias)
        graph.update(reader, added, terms)
        graph.rename(piece, node.name)
