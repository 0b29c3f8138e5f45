"""Giving each buffer its layout, and each layer its kernel."""

from __future__ import annotations

from functools import partial

import numpy as np

from qir import ops
from qir.ir import DType, Graph, Node, TensorType, Trait
from qir_backends.c.filters import FEW_CHANNELS, Filters
from qir_backends.c.kernel import Kernel, first_fit
from qir_backends.c.portable import portable_kernel
from qir_backends.c.portable.linear import is_depthwise
from qir_backends.c.schedule import Layer, Schedule, copy_of, is_view, needs_dense
from qir_backends.c.vector.arithmetic import choose_products, is_stored_as, zero_for
from qir_backends.c.vector.attention import Attention
from qir_backends.c.vector.copies import RowConversion
from qir_backends.c.vector.depthwise import Depthwise
from qir_backends.c.vector.direct import CrossedDirect, Direct, direct_tiling
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import VectorKernel
from qir_backends.c.vector.lookup import Lookup, Lookups, ThresholdedLookup
from qir_backends.c.vector.movement import Concatenation, is_copied_first
from qir_backends.c.vector.norms import Normalization
from qir_backends.c.vector.pooling import Pooling
from qir_backends.c.vector.products import Product
from qir_backends.c.vector.weighted import Weighted
from qir_backends.c.vector.winograd import Transformed, Winograd, winograd_plans


def adapt_inputs(graph: Graph, isa: Isa) -> set[Node]:
    """Give each linear layer an input of the type that it multiplies, whose layout is free. The
    result has the sources whose own layers must leave the copy to another."""
    apart: set[Node] = set()
    copies: dict[tuple[Node, TensorType, int], Node] = {}
    operands: dict[Node, Node] = {}
    products = choose_products(graph, isa)
    # The layout for depthwise layers suits only others that take as many pixels at a time.
    layouts = {node: x.depth if is_depthwise(node) else 0 for node, x in products.items()}
    for node, product in products.items():
        source, storage = node.inputs[0], product.input_type
        type, zero = source.type, zero_for(source, storage)
        if not is_stored_as(source, storage) or not np.array_equal(zero, type.zero):
            dtype = DType.integer(8 * np.dtype(storage).itemsize, signed=storage != np.uint8)
            type = TensorType(dtype, type.shape, type.step, zero)
        own = layouts[node]
        is_shared = any(layouts.get(x) != own for x in graph.readers(source))
        if own and not _can_interleave(source, own, products, isa):
            apart.add(source)
        is_free = not _stays_dense(graph, source) and not (own and (is_shared or source in apart))
        shaped = own or (isinstance(node.op, ops.Conv) and any(node.op.pads))
        if type is not source.type or (shaped and not is_free):
            if (source, type, own) not in copies:
                copies[source, type, own] = copy_of(graph, source, type)
            operands[node] = copies[source, type, own]
    edits = {node: (operand, *node.inputs[1:]) for node, operand in operands.items()}
    # If a source's other readers can do with its one copy, the source itself is never stored.
    for (source, _, own), copy in copies.items():
        others = [x for x in graph.readers(source) if x is not copy and operands.get(x) is not copy]
        if not (own or _stays_dense(graph, source)) and all(map(_ignores_storage, others)):
            for node in others:
                edits[node] = tuple(
                    copy if x is source else x for x in edits.get(node, node.inputs)
                )
    for node, inputs in edits.items():  # afterwards, as each change voids the ranges below it
        graph.update(node, inputs=inputs)
    return apart


def _can_interleave(node: Node, pixels: int, products: dict[Node, Product], isa: Isa) -> bool:
    """Whether the layer that ends in `node` would store it so a vector at a time."""
    head = node
    while head.has(Trait.ELEMENTWISE) and head.variables:
        head = head.variables[0]
    if isinstance(product := products.get(head), Transformed):
        return not product.splits_groups(head.shape[1], pixels)
    return not is_copied_first(node, isa)


def _ignores_storage(node: Node) -> bool:
    """Whether the type of `node` is its own, whatever types hold the values of its operands."""
    return isinstance(node.op, ops.Rescale | ops.Mul | ops.Sum | ops.SumPool)


def _stays_dense(graph: Graph, node: Node) -> bool:
    near = (node, *graph.readers(node))
    fixed = any(is_view(x) or needs_dense(x) for x in near)
    return fixed or isinstance(node.op, ops.Input) or graph.is_output(node)


def choose_kernels(schedule: Schedule, isa: Isa) -> list[Kernel]:
    """Lay out the buffers, and then give every layer a kernel."""
    graph, buffers = schedule.graph, schedule.buffers
    for node, buffer in buffers.items():
        if not buffer.plain and node.type.channels >= FEW_CHANNELS:
            buffer.spare = -node.type.channels % isa.lanes
    products = choose_products(graph, isa)
    for node, product in products.items():
        if is_depthwise(node):
            source = buffers[node.inputs[0]]
            source.interleave, source.spare = product.depth, -node.type.channels % isa.lanes
    return [
        (_linear_kernel(x, products[x.head]) if x.head in products else _other_kernel(x, isa))
        or portable_kernel(x)
        for x in schedule.layers
    ]


def _other_kernel(layer: Layer, isa: Isa) -> Kernel | None:
    if layer.head:
        kinds = Pooling, Attention, Normalization, Concatenation
        return first_fit(layer, *(partial(kind, isa=isa) for kind in kinds))
    if conversion := first_fit(layer, RowConversion):
        return conversion
    kernel = VectorKernel(layer, isa)
    return kernel if kernel.epilogue and 2 * kernel.extent.c >= isa.lanes else None


def _linear_kernel(layer: Layer, product: Product) -> Weighted | None:
    assert layer.head
    filters = Filters(layer.head)
    if is_depthwise(layer.head):
        return None if layer.pool else Depthwise(layer, product)
    if isinstance(product, Transformed):
        plans = (plan for plan in winograd_plans(filters, product.isa) if plan.product == product)
        return Winograd(layer, min(plans, key=lambda plan: plan.cycles))
    tiling = direct_tiling(filters, product, layer.pool_window, layer.output.interleave)
    if tiling and isinstance(product, Lookups):
        thresholded = partial(ThresholdedLookup, product=product, tiling=tiling)
        return first_fit(layer, thresholded) or Lookup(layer, product, tiling)
    if not tiling:
        return None
    crossed = partial(CrossedDirect, product=product, plain=tiling)
    return first_fit(layer, crossed) or Direct(layer, product, tiling)
