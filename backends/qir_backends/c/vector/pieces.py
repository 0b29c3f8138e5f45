"""Layers that are too wide for products of 16 bits and sums of 32, as several that are not.

The input, the weights or both are cut into high and low bits. Each pair of pieces is a layer of
its own, and the rescale that read the whole sum adds them up, with the same result.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from itertools import product as combinations

import numpy as np

from qir import ops
from qir.ir import I32, Array, Bounds, DType, Graph, Node, constant_values, unbounded
from qir_backends.c.filters import Filters
from qir_backends.c.vector.arithmetic import is_wide, spread, suits_vectors

_CUTS = range(17)  # the bits of a low piece; with 0, the operand stays whole


def cut_wide_layers(graph: Graph) -> None:
    input_pieces = cache(partial(_input_pieces, graph))
    layers = [x for x in graph.nodes if isinstance(x.op, ops.Linear) and not x.is_constant]
    for node in layers:
        reader = graph.sole_reader(node)
        if not (reader and isinstance(reader.op, ops.Rescale)):
            continue
        if len(set(reader.inputs)) < len(reader.inputs):
            continue
        if is_wide(node) and suits_vectors(Filters(node)) and (cuts := _fewest_pieces(node)):
            weights = _weight_pieces(constant_values(node.inputs[1]), cuts[1])
            _replace(graph, node, reader, input_pieces(node.inputs[0], cuts[0]), weights)
    graph.remove_dead()


def _weight_pieces(weights: Array, cut: int) -> dict[int, Array]:
    """By the place of their lowest bit."""
    if not cut:
        return {0: weights}
    high = (weights.astype(np.int64) + (1 << cut - 1)) >> cut
    return {0: weights - (high << cut), cut: high}


def _input_pieces(graph: Graph, x: Node, cut: int) -> dict[int, Node]:
    if not cut:
        return {0: x}
    one, most = np.ones((), np.int64), 2**cut - 1
    dtype = Bounds(x.bounds.lo >> cut, x.bounds.hi >> cut).with_zero().dtype
    high = graph.add(
        ops.Rescale((one,), one * cut, rounding="floor"), x, name=f"{x.name}.high", dtype=dtype
    )
    rest = ops.Rescale((one, -one << cut))
    dtype = DType.holding(0, most)
    return {0: graph.add(rest, x, high, name=f"{x.name}.low", dtype=dtype), cut: high}


def _fewest_pieces(node: Node) -> tuple[int, int] | None:
    """Where to cut the input and the weights. Low cuts keep the rescale's multipliers short."""
    whole = spread(node.inputs[0])
    weights = constant_values(node.inputs[1]).astype(np.int64).reshape(node.type.channels, -1)

    @cache
    def gain(cut: int) -> int:
        pieces = _weight_pieces(weights, cut).values()
        fits = all(Bounds(x, x).signed_bits <= 16 for x in pieces)
        return max(int(abs(x).sum(1).max()) for x in pieces) if fits else 2**32

    options = sorted(combinations(_CUTS, _CUTS), key=lambda x: (-x.count(0), sum(x), x))
    for cut, weight_cut in options:
        span = max((whole >> cut) + 1, 2**cut - 1) if cut else max(whole, 1)
        if span < 2**16 and span * gain(weight_cut) < 2**32 - 1:
            return cut, weight_cut
    return None


def _replace(
    graph: Graph, node: Node, reader: Node, inputs: dict[int, Node], weights: dict[int, Array]
) -> None:
    """Each piece has the bias that centres its sums, and the rescale makes up for that. Nothing
    changes if the rescale would then outgrow what vectors multiply and add."""
    op, rescale = node.op, reader.op
    assert isinstance(op, ops.Linear) and isinstance(rescale, ops.Rescale)
    terms = dict(zip(reader.inputs, map(unbounded, rescale.multipliers), strict=True))
    factor = terms.pop(node)
    bias = rescale.bias + op.bias(node) * factor
    for (x_place, x), (place, values) in combinations(inputs.items(), weights.items()):
        filters = graph.constant(values, node.inputs[1].name, Bounds(values, values).dtype)
        piece = graph.add(op, x, filters, name=f"{node.name}.piece", dtype=I32)
        centre = (piece.bounds.lo + piece.bounds.hi + 1) // 2
        start = graph.constant(-centre, f"{node.name}.centre", I32)
        graph.update(piece, inputs=(x, filters, start))
        terms[piece] = factor << x_place + place
        bias = bias + centre * terms[piece]
    total = sum((x.bounds.exact() * Bounds(m, m) for x, m in terms.items()), Bounds(bias, bias))
    if abs(terms[piece]).max() < 2**31 and total.signed_bits < 64:
        added = replace(rescale, multipliers=tuple(terms.values()), bias=bias)
        graph.update(reader, added, terms)
        graph.rename(piece, node.name)
