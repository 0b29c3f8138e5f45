"""The rules that give a layer its kernel. They see only shapes, weights and proven ranges."""

from __future__ import annotations

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, DType, Graph, Node, TensorType
from qir_backends.c.code import round_up
from qir_backends.c.kernel import Kernel
from qir_backends.c.portable import portable_kernel
from qir_backends.c.portable.linear import is_depthwise
from qir_backends.c.schedule import Layer, Schedule, copy_of, is_view
from qir_backends.c.x86.depthwise import Depthwise
from qir_backends.c.x86.direct import Direct, direct_tiling
from qir_backends.c.x86.filters import FEW_CHANNELS, Filters, Linear
from qir_backends.c.x86.lookup import Lookup, Lookups
from qir_backends.c.x86.pooling import Pooling
from qir_backends.c.x86.products import LONGEST_RUN, ByteRuns, Bytes, Longs, Product, Words
from qir_backends.c.x86.simd import Isa
from qir_backends.c.x86.vector_kernel import VectorKernel
from qir_backends.c.x86.winograd import Transformed, Winograd, winograd_plans

_SHORTEST_RUN = 4  # steps; below this, widening the sums costs more than it saves
_FEW_PIXELS = 16  # up to here, loading weights takes longer than multiplying with them
_MOST_DEPTHWISE_TAPS = 81
_CYCLES_A_WEIGHT_BYTE = 1 / 40  # what fetching costs, beyond the part that arithmetic hides


def product_for(graph: Graph, node: Node, isa: Isa) -> Product | None:
    """The fastest way to multiply that is exact for a linear layer."""
    assert isinstance(node.op, ops.Linear)
    filters, source = Filters(node), node.inputs[0]
    huge = is_depthwise(node) and filters.weights[0].size > _MOST_DEPTHWISE_TAPS
    if node.is_constant or node.op.product_shift or source.type.zero.ndim > 1 or huge:
        return None
    weight_bits, values = node.inputs[1].bounds.signed_bits, source.bounds.with_zero()
    spread = int((values.exact().hi - values.exact().lo).max())
    if node.bounds.signed_bits > 32 or weight_bits > 16 or spread >= 2**16:
        fits = weight_bits <= 32 and spread < 2**32 and not is_depthwise(node)
        return Longs(isa) if fits else None
    few = node.type.size // node.type.channels <= _FEW_PIXELS and not is_depthwise(node)
    words = Words(isa, byte_weights=few and weight_bits <= 8)
    if weight_bits > 8 or spread >= 256:
        return words
    if is_depthwise(node):
        return Bytes(isa) if isa.is_512 else words
    greatest = (values + _exactly(_zero_for(source, np.uint8))).greatest
    if lookups := _lookups(filters, isa, greatest):
        return lookups
    direct: Product = Bytes(isa)
    if not isa.is_512:
        run = _longest_run(filters.segments, greatest) if filters.op.groups == 1 else 0
        direct = ByteRuns(isa, run) if run >= _SHORTEST_RUN else direct if run else words
    tiling = direct_tiling(filters, direct)
    assert tiling
    best, cycles = direct, tiling.cycles + filters.weights.size * _CYCLES_A_WEIGHT_BYTE
    pooled = any(isinstance(x.op, ops.MaxPool) for x in graph.readers(node))
    for plan in [] if pooled else winograd_plans(filters, isa):
        if (total := plan.cycles + plan.weight_bytes * _CYCLES_A_WEIGHT_BYTE) < cycles:
            best, cycles = plan.product, total
    return best


def _exactly(array: Array) -> Bounds:
    return Bounds(array, array)


def _zero_for(node: Node, storage: type[np.generic]) -> Array:
    """A zero point with which `node` and its padding fit `storage`: its own, if that does."""
    values, ends = node.bounds.with_zero(), np.iinfo(storage)  # type: ignore[type-var]
    for zero in (node.type.zero, np.zeros((), np.int64)):
        stored = values.exact() + _exactly(zero)
        if ends.min <= stored.least and stored.greatest <= ends.max:
            return zero
    return np.asarray(ends.min - values.lo)


def _lookups(filters: Filters, isa: Isa, greatest: int) -> Lookups | None:
    weights, bounds = filters.weights, filters.node.inputs[1].bounds
    few = bounds.magnitude <= 3 and greatest <= 15
    if not few or filters.op.groups > 1 or filters.reads_rows:
        return None
    levels = tuple(v for v in range(bounds.least, bounds.greatest + 1) if (weights == v).any())
    lookups = Lookups(isa, levels, max(greatest, 1))
    steps = weights[0, ..., 0].size * -(-weights.shape[3] // lookups.depth)
    is_exact = len(levels) <= 4 and steps * lookups.largest_entry < 2**16
    return lookups if is_exact and lookups.run >= _SHORTEST_RUN else None


def _longest_run(segments: Array, greatest: int) -> int:
    """For how many steps 16 bits surely hold the sums of `vpmaddubsw`. 0 if not even for one."""
    outputs, height, runs, length = segments.shape
    padded = np.zeros((outputs, height, runs, round_up(length, 4)), np.int16)
    padded[..., :length] = segments
    steps = padded.reshape(outputs, -1, 2, 2)
    limit = (2**15 - 1) // max(greatest, 1)
    sides = [side[..., 0] + side[..., 1] for side in (steps.clip(0), (-steps).clip(0))]
    if (largest := max(int(side.max()) for side in sides)) > limit:
        return 0
    count = steps.shape[1]
    most = min(count, LONGEST_RUN)
    best = min(limit // max(largest, 1), most)
    if best > 1:  # that is the worst case, and real weights allow more
        totals = [side.cumsum(1, dtype=np.int32) for side in sides]
        for run in sorted({min(best * k // 2, most) for k in range(3, 9)}):
            ends = [*range(run - 1, count - 1, run), count - 1]
            if any(np.diff(total[:, ends], axis=1, prepend=0).max() > limit for total in totals):
                break
            best = run
    return best


def adapt_inputs(graph: Graph, isa: Isa) -> None:
    """Give each linear layer an input of the type that it multiplies, whose layout is free."""
    copies: dict[tuple[Node, TensorType, bool], Node] = {}
    operands: dict[Node, Node] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.Linear) or not (product := product_for(graph, node, isa)):
            continue
        source, storage = node.inputs[0], product.input_type
        type, zero = source.type, _zero_for(source, storage)
        if type.dtype.storage != storage or not np.array_equal(zero, type.zero):
            dtype = DType.integer(8 * np.dtype(storage).itemsize, signed=storage != np.uint8)
            type = TensorType(dtype, type.shape, type.step, zero)
        own = is_depthwise(node)  # its layout suits nothing else
        is_free = not _stays_dense(graph, source) and not (own and graph.readers(source)[1:])
        shaped = own or (isinstance(node.op, ops.Conv) and any(node.op.pads))
        if type is not source.type or (shaped and not is_free):
            if own or (source, type, own) not in copies:
                copies[source, type, own] = copy_of(graph, source, type)
            operands[node] = copies[source, type, own]
    for node, operand in operands.items():  # afterwards, as each change voids the ranges below it
        graph.update(node, inputs=(operand, *node.inputs[1:]))


def _stays_dense(graph: Graph, node: Node) -> bool:
    near = (node, *graph.readers(node))
    fixed = any(is_view(x) or "c" in x.op.lowerings for x in near)
    return fixed or isinstance(node.op, ops.Input) or graph.is_output(node)


def choose_kernels(schedule: Schedule, isa: Isa) -> list[Kernel]:
    """Lay out the buffers, and then give every layer a kernel."""
    graph, buffers = schedule.graph, schedule.buffers
    fixed = {x for node in graph.nodes if "c" in node.op.lowerings for x in (node, *node.inputs)}
    for node, buffer in buffers.items():
        if not buffer.plain and node not in fixed and node.type.channels >= FEW_CHANNELS:
            buffer.spare = -node.type.channels % isa.lanes
    products = {}
    for layer in schedule.layers:
        head = layer.head
        if head and isinstance(head.op, ops.Linear) and (product := product_for(graph, head, isa)):
            products[layer] = product
            if is_depthwise(head):
                source = buffers[head.inputs[0]]
                source.interleave, source.spare = product.depth, -head.type.channels % isa.lanes
    return [
        (_linear_kernel(x, products[x]) if x in products else _other_kernel(x, isa))
        or portable_kernel(x)
        for x in schedule.layers
    ]


def _other_kernel(layer: Layer, isa: Isa) -> Kernel | None:
    if layer.head:
        return Pooling(layer, isa) if Pooling.suits(layer.head) else None
    kernel = VectorKernel(layer, isa)
    return kernel if kernel.epilogue and 2 * kernel.extent.c >= isa.lanes else None


def _linear_kernel(layer: Layer, product: Product) -> Linear | None:
    assert layer.head
    filters = Filters(layer.head)
    if is_depthwise(layer.head):
        return None if layer.pool else Depthwise(layer, product)
    if isinstance(product, Transformed):
        plans = (plan for plan in winograd_plans(filters, product.isa) if plan.product == product)
        return Winograd(layer, min(plans, key=lambda plan: plan.cycles))
    tiling = direct_tiling(filters, product, layer.pool_window, layer.output.interleave)
    if tiling and isinstance(product, Lookups):
        return Lookup(layer, product, tiling)
    return tiling and Direct(layer, product, tiling)
