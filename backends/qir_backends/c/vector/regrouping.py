"""Convolutions of a tensor that has only been regrouped, as convolutions of the tensor itself.

Space-to-depth, YOLO's focus layer and a channel shuffle all move elements between the channels of
a pixel, or of a block of pixels. A convolution after them can move its weights instead.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Graph, Node, constant_values

_MOVES = ops.Reshape, ops.Transpose, ops.Slice, ops.Take, ops.Concat


class Regrouping(NamedTuple):
    source: Node
    block: tuple[int, int]  # the pixels of the source that make one
    order: Array  # for each element of such a block, the channel that it becomes


def skip_regroupings(graph: Graph) -> None:
    place = {node: i for i, node in enumerate(graph.nodes)}
    for moved in (x for x in place if isinstance(x.op, _MOVES) and not x.is_constant):
        readers = list(graph.readers(moved))
        is_needless = readers and all(map(_is_plain, readers)) and not graph.is_output(moved)
        if is_needless and (regrouping := _regrouping(moved, place)):
            for node in readers:
                _read_source(graph, node, regrouping)
    graph.remove_dead()


def _is_plain(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and node.op.groups == max(node.op.dilations) == 1


def _regrouping(moved: Node, place: dict[Node, int]) -> Regrouping | None:
    """Follows the numbers of the source's elements through the moves."""
    if not (found := _moves_from_one_image(moved, place)):
        return None
    source, moves = found
    (height, width, channels), (rows, columns, _) = source.shape, moved.shape
    if source.type.size != moved.type.size or height % rows or width % columns:
        return None
    numbers = {source: np.arange(source.type.size, dtype=np.int32).reshape(1, *source.shape)}
    for node in moves:
        numbers[node] = node.op.compute(*(numbers[x] for x in node.inputs))
    block = height // rows, width // columns
    blocks = numbers[source].reshape(rows, block[0], columns, block[1] * channels).swapaxes(1, 2)
    order = np.argsort(numbers[moved][0, 0, 0])
    shape = rows, columns, math.prod(block) * channels
    is_alike = np.array_equal(numbers[moved][0][..., order], blocks.reshape(shape))
    return Regrouping(source, block, order) if is_alike else None


def _moves_from_one_image(moved: Node, place: dict[Node, int]) -> tuple[Node, list[Node]] | None:
    """The nearest image that `moved` is made of by moves alone, and those moves in order."""
    moves, frontier = [moved], set(moved.inputs)
    while frontier:
        last = max(frontier, key=place.__getitem__)
        if len(frontier) == 1 and len(last.shape) == 3 and not last.is_constant:
            return (last, moves[::-1]) if last.type.zero.ndim <= 1 else None
        if not isinstance(last.op, _MOVES):
            break
        moves.append(last)
        frontier = frontier - {last} | set(last.inputs)
    return None


def _read_source(graph: Graph, node: Node, regrouping: Regrouping) -> None:
    op, (source, block, order), old = node.op, regrouping, node.inputs[1]
    assert isinstance(op, ops.Conv)
    filters, height, width, _ = old.shape
    taps = constant_values(old)[..., order].reshape(filters, height, width, block[0], -1)
    values = taps.swapaxes(2, 3).reshape(filters, height * block[0], width * block[1], -1)
    weights = graph.constant(values, old.name, Bounds(values, values).dtype)
    strides = tuple(stride * size for stride, size in zip(op.strides, block, strict=True))
    pads = tuple(pad * size for pad, size in zip(op.pads, block * 2, strict=True))
    graph.update(node, replace(op, strides=strides, pads=pads), (source, weights, *node.inputs[2:]))
