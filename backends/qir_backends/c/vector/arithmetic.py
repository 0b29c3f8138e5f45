"""The rules that choose how a linear layer multiplies, from shapes, weights and proven ranges."""

from __future__ import annotations

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Graph, Node
from qir_backends.c.filters import FEW_PIXELS, Filters
from qir_backends.c.vector.direct import direct_tiling
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.lookup import Lookups
from qir_backends.c.vector.products import SHORTEST_RUN, Product
from qir_backends.c.vector.weighted import SECOND_LEVEL_BYTES
from qir_backends.c.vector.winograd import winograd_plans

_MOST_DEPTHWISE_TAPS = 169
_CROWDING_BYTES = 6 * 2**20  # so much of one layer's weights would push others out of every cache


def choose_products(graph: Graph, isa: Isa) -> dict[Node, Product]:
    """The fastest exact product of each linear layer that has one."""
    layers = [x for x in graph.nodes if isinstance(x.op, ops.Linear) and not x.is_constant]
    # A network this small stays in the second-level cache, even with its weights transformed.
    stays_near = 4 * sum(x.inputs[1].type.size for x in layers) <= SECOND_LEVEL_BYTES
    bytes_a_cycle = 32 if stays_near else 15
    products = {}
    for node in layers:
        filters = Filters(node)
        if not (product := _direct_product(filters, isa)):
            continue
        pooled = any(isinstance(x.op, ops.MaxPool) for x in graph.readers(node))
        if _is_of_bytes(node) and not pooled and (plans := winograd_plans(filters, isa)):
            tiling = direct_tiling(filters, product)
            assert tiling
            options = [(tiling.cycles, filters.weights.size, product)]
            options += [(x.cycles, x.weight_bytes, x.product) for x in plans]
            product = min(options, key=lambda x: _with_fetching(x[0], x[1], bytes_a_cycle))[2]
        products[node] = product
    return products


def _with_fetching(cycles: float, weight_bytes: int, bytes_a_cycle: int) -> float:
    """Arithmetic hides the fetching of weights from a cache, but not from memory."""
    if weight_bytes > _CROWDING_BYTES:
        return cycles + weight_bytes / 10
    return max(cycles, weight_bytes / bytes_a_cycle)


def spread(node: Node) -> int:
    values = node.bounds.with_zero().exact()
    return int((values.hi - values.lo).max())


def _is_of_bytes(node: Node) -> bool:
    return spread(node.inputs[0]) < 256 and node.inputs[1].bounds.signed_bits <= 8


def is_wide(node: Node) -> bool:
    """Whether a linear layer needs more than products of 16 bits and sums of 32."""
    x, weights = node.inputs[:2]
    return node.bounds.signed_bits > 32 or weights.bounds.signed_bits > 16 or spread(x) >= 2**16


def suits_vectors(filters: Filters) -> bool:
    op, huge = filters.node.op, filters.weights[0].size > _MOST_DEPTHWISE_TAPS
    assert isinstance(op, ops.Linear)
    return not (
        op.product_shift or filters.source.type.zero.ndim > 1 or (filters.is_depthwise and huge)
    )


def _direct_product(filters: Filters, isa: Isa) -> Product | None:
    node, source, depthwise = filters.node, filters.source, filters.is_depthwise
    if not suits_vectors(filters):
        return None
    weight_bits = node.inputs[1].bounds.signed_bits
    if is_wide(node):
        fits = weight_bits <= 32 and spread(source) < 2**32 and not depthwise
        return isa.long_product() if fits else None
    few = node.type.size // node.type.channels <= FEW_PIXELS and not depthwise
    words = isa.word_product(filters, byte_weights=few and weight_bits <= 8)
    if not _is_of_bytes(node):
        return words
    greatest = (source.bounds.with_zero() + _exactly(zero_for(source, np.uint8))).greatest
    product = isa.byte_product(filters, greatest) or words
    lookups = _lookups(filters, isa, greatest)
    return lookups if lookups and rate(lookups) > rate(product) else product


def rate(product: Product) -> float:
    """Multiply-accumulates a cycle."""
    return product.depth * product.channels / product.cycles


def _exactly(array: Array) -> Bounds:
    return Bounds(array, array)


def zero_for(node: Node, storage: type[np.generic]) -> Array:
    """A zero point with which `node` and its padding fit `storage`: its own, if that does."""
    values, ends = node.bounds.with_zero(), np.iinfo(storage)  # type: ignore[type-var]
    for zero in (node.type.zero, np.zeros((), np.int64)):
        stored = values.exact() + _exactly(zero)
        if ends.min <= stored.least and stored.greatest <= ends.max:
            return zero
    return np.asarray(ends.min - values.lo)


def is_stored_as(node: Node, storage: type[np.generic]) -> bool:
    """Whether the bytes of `node` mean the same as `storage`, as those of a `u12` do as `int16`."""
    dtype, ends = node.type.dtype, np.iinfo(storage)  # type: ignore[type-var]
    return 8 * dtype.storage.itemsize == ends.bits and ends.min <= dtype.lo <= dtype.hi <= ends.max


def _lookups(filters: Filters, isa: Isa, greatest: int) -> Lookups | None:
    weights, bounds = filters.weights, filters.node.inputs[1].bounds
    few = bounds.magnitude <= 3 and greatest <= 15
    if not few or filters.op.groups > 1 or filters.reads_rows:
        return None
    levels = tuple(v for v in range(bounds.least, bounds.greatest + 1) if (weights == v).any())
    lookups = Lookups(isa, levels, max(greatest, 1))
    steps = weights[0, ..., 0].size * -(-weights.shape[3] // lookups.depth)
    is_exact = len(levels) <= 4 and steps * lookups.largest_entry < 2**16
    return lookups if is_exact and lookups.run >= SHORTEST_RUN else None
