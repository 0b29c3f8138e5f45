"""Transposed convolutions, without the zeros that the IR spreads their input with.

Results whose places are alike modulo the spacing form a *phase*, and meet the same few taps. So a
convolution of the input itself computes a block of results, one of each phase, as its channels.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Graph, Node, Op, constant_values


class Axis(NamedTuple):
    """The rows or the columns of the convolution that computes blocks."""

    spacing: int
    taps: int
    before: int  # its padding
    after: int
    cropped: int  # results at the start of the first block that nobody wants


def split_into_phases(graph: Graph) -> None:
    for node in [x for x in graph.nodes if _is_transposed(x)]:
        _split(graph, node)


def _is_transposed(node: Node) -> bool:
    op = node.op
    if not (isinstance(op, ops.Conv) and isinstance(pad := node.inputs[0].op, ops.Pad)):
        return False
    is_plain = op.groups == max(*op.strides, *op.dilations) == 1 and not node.is_constant
    keeps_channels = pad.keeps_channels(node.inputs[0]) and node.type.step.ndim <= 1
    return is_plain and keeps_channels and max(pad.spacing) > 1 and not pad.value


def _axis(node: Node, axis: int) -> Axis:
    spread, weights = node.inputs[:2]
    assert isinstance(spread.op, ops.Pad) and isinstance(node.op, ops.Conv)
    spacing, zeros = spread.op.spacing[axis], spread.op.before[axis] + node.op.pads[axis]
    taps, before, cropped = (
        -(-weights.shape[1 + axis] // spacing),
        zeros // spacing,
        ~zeros % spacing,
    )
    blocks = -(-(cropped + node.shape[axis]) // spacing)
    after = blocks + taps - 1 - before - spread.inputs[0].shape[axis]
    return Axis(spacing, taps, before, max(after, 0), cropped)


def _split(graph: Graph, node: Node) -> None:
    assert isinstance(node.op, ops.Conv)
    rows, columns = _axis(node, 0), _axis(node, 1)
    phases = rows.spacing * columns.spacing

    def tiled(per_channel: Array) -> Array:
        return np.tile(per_channel, phases) if per_channel.size > 1 else per_channel

    def add_like(old: Node, op: Op, *operands: Node) -> Node:
        step, zero = tiled(old.type.step), tiled(old.type.zero)
        return graph.add(op, *operands, name=old.name, dtype=old.type.dtype, step=step, zero=zero)

    spread, weights, *biases = node.inputs
    arrays = [_phase_filters(constant_values(weights), rows, columns)]
    arrays += [np.tile(constant_values(x), phases) for x in biases]
    constants = (graph.constant(x, weights.name, Bounds(x, x).dtype) for x in arrays)
    op = replace(node.op, pads=(rows.before, columns.before, rows.after, columns.after))
    blocks = add_like(node, op, spread.inputs[0], *constants)
    # Narrow results take less moving than sums.
    last, reader = node, graph.sole_reader(node)
    if reader and isinstance(rescale := reader.op, ops.Rescale) and len(reader.inputs) == 1:
        factors = *rescale.multipliers, rescale.shift, rescale.bias
        if all(x.ndim <= 1 for x in (*factors, reader.type.step, reader.type.zero)):
            multiplier, shift, bias = map(tiled, factors)
            rescale = replace(rescale, multipliers=(multiplier,), shift=shift, bias=bias)
            last, blocks = reader, add_like(reader, rescale, blocks)
    graph.substitute(last, _as_pixels(graph, blocks, rows, columns, last))


def _phase_filters(weights: Array, rows: Axis, columns: Axis) -> Array:
    """The later a phase, the earlier the taps that it meets."""
    filters, height, width, channels = weights.shape
    sizes = rows.taps, rows.spacing, columns.taps, columns.spacing
    padded = np.zeros(
        (filters, math.prod(sizes[:2]), math.prod(sizes[2:]), channels), weights.dtype
    )
    padded[:, :height, :width] = weights
    by_phase = padded.reshape(filters, *sizes, channels).transpose(2, 4, 0, 1, 3, 5)[::-1, ::-1]
    return by_phase.reshape(-1, rows.taps, columns.taps, channels)


def _as_pixels(graph: Graph, blocks: Node, rows: Axis, columns: Axis, like: Node) -> Node:
    (height, width, _), channels = blocks.shape, like.type.channels
    x = blocks
    for op in (
        ops.Reshape((height, width, rows.spacing, columns.spacing * channels)),
        ops.Transpose((0, 2, 1, 3)),
        ops.Reshape((height * rows.spacing, width * columns.spacing, channels)),
    ):
        x = graph.add(op, x, name=f"{like.name}.blocks")
    starts = rows.cropped, columns.cropped, 0
    stops = tuple(start + length for start, length in zip(starts, like.shape, strict=True))
    return graph.add(ops.Slice(starts, stops, (1, 1, 1)), x)
