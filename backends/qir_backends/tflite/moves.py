"""The TFLite operators that only move elements. Each keeps the grid of its operand."""

import math

import numpy as np

from qir import Node, lowers, ops
from qir.ir import Array, Shape
from qir_backends.tflite.model import Grid, Model, Tensor
from qir_backends.tflite.writer import Result


def padded(model: Model, x: Tensor, before: Shape, after: Shape, fill: float = 0) -> Tensor:
    if not any(before + after):
        return x
    operands: list[Tensor | int] = [x, model.integers([(0, 0), *zip(before, after, strict=True)])]
    if (stored := x.grid.stored([fill])) != x.grid.zero:
        operands.append(model.constant(stored, [x.grid.scale], x.grid.zero))
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    return model.apply("PADV2" if len(operands) > 2 else "PAD", operands, shape, x.grid)


def _sliced(model: Model, x: Tensor, op: ops.Slice) -> Tensor:
    lists = ((0, *op.starts), (1, *op.stops), (1, *op.strides))
    shape = tuple(map(len, map(range, op.starts, op.stops, op.strides)))
    return model.apply("STRIDED_SLICE", [x, *map(model.integers, lists)], shape, x.grid)


def _around(shape: Shape, axis: int) -> Shape:
    """`shape` as an image whose width is `axis`."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@lowers(ops.Reshape, to="tflite")
def _reshape(node: Node, out: Result, x: Tensor) -> Tensor:
    return x


@lowers(ops.Transpose, to="tflite")
def _transpose(node: Node[ops.Transpose], out: Result, x: Tensor) -> Tensor:
    source = node.inputs[0].shape
    moved = [axis for axis in node.op.order if source[axis] > 1]
    if moved == sorted(moved):
        return x
    return out.model.transposed(out.model.reshaped(x, source), node.op.order)


@lowers(ops.Slice, to="tflite")
def _slice(node: Node[ops.Slice], out: Result, x: Tensor) -> Tensor:
    return _sliced(out.model, out.model.reshaped(x, node.inputs[0].shape), node.op)


@lowers(ops.Take, to="tflite")
def _take(node: Node[ops.Take], out: Result, x: Tensor) -> Tensor:
    model, indices = out.model, node.op.indices
    x = model.reshaped(x, _around(node.inputs[0].shape, node.op.axis))
    shape = _around(node.shape, node.op.axis)
    times = len(indices) // x.shape[1]
    if np.array_equal(indices, np.arange(x.shape[1]).repeat(times)):  # NPUs have no GATHER
        return model.apply("RESIZE_NEAREST_NEIGHBOR", [x, model.integers(shape[:2])], shape, x.grid)
    return model.apply("GATHER", [x, model.integers(indices)], shape, x.grid, axis=2)


@lowers(ops.Pad, to="tflite")
def _pad(node: Node[ops.Pad], out: Result, x: Tensor) -> Tensor:
    model, op, shape = out.model, node.op, node.inputs[0].shape
    for axis, gap in enumerate(op.interior):
        if gap:  # pad after every element, and then cut off the last gap
            outer, length, inner = _around(shape, axis)
            x = model.reshaped(x, (outer * length, 1, inner))
            x = padded(model, x, (0, 0, 0), (0, gap, 0), op.value)
            x = model.reshaped(x, (outer, length * (gap + 1), inner))
            x = _sliced(model, x, ops.Slice((0, 0, 0), (outer, x.shape[1] - gap, inner), (1, 1, 1)))
            shape = (*shape[:axis], x.shape[1], *shape[axis + 1 :])
    return padded(model, model.reshaped(x, shape), op.before, op.after, op.value)


@lowers(ops.Concat, to="tflite")
def _concat(node: Node[ops.Concat], out: Result, *operands: Tensor | Array) -> Tensor:
    model, grids = out.model, {x.grid for x in operands if isinstance(x, Tensor)}
    ends = np.concatenate([x.grid.reach if isinstance(x, Tensor) else x.ravel() for x in operands])
    grid = grids.pop() if len(grids) == 1 else Grid.covering(ends.min(), ends.max())
    grid = out.grid or grid
    parts = [
        model.reshaped(model.requantized(x, grid), source.shape)
        if isinstance(x, Tensor)
        else model.constant(grid.stored(x)[None], [grid.scale], grid.zero)
        for source, x in zip(node.inputs, operands, strict=True)
    ]
    return model.apply("CONCATENATION", parts, node.shape, grid, axis=node.op.axis + 1)
