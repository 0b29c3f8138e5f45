"""Ops that rearrange elements. Axes and shapes are the source's, batch axis included."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from qir import ops
from qir.errors import ModelError, UnsupportedError
from qir.ir import Array, Node, Shape
from qir_frontends.builder.core import Builder
from qir_frontends.builder.values import (
    BatchLost,
    Const,
    Tensor,
    Value,
    axis_indices,
    checked_axis,
    checked_size,
)

PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


def along(b: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Node, Shape]:
    """A node for `x` in its cheapest layout, and which of that node's axes `axes` are."""
    x.leave_batch(*axes)
    depths = [x.rank - x.layout.index(axis) for axis in axes]
    node = b.arranged(x, x.layout, max(depths, default=0))
    return node, tuple(len(node.shape) - depth for depth in depths)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """One length may be -1."""
    size, known = math.prod(x.shape), math.prod(length for length in shape if length != -1)
    new = tuple(size // max(known, 1) if length == -1 else int(length) for length in shape)
    if math.prod(new) != size or min(new, default=0) < 0:
        raise ModelError(f"shape {list(x.shape)} cannot become {list(shape)}")
    if isinstance(x, Const):
        return x.moved(lambda array: array.reshape(new))
    if new == x.shape:
        return x
    if x.batch > 1 and (not new or new[0] % x.batch):
        raise BatchLost
    x = replace(x, shape=new, dynamic=x.dynamic and new[:1] == (1,))
    return replace(x, layout=x.walk.cheapest_layout(x.sample_shape))


def squeeze(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Drop `axes`, or else every axis of length one but a dynamic batch."""
    if axes is None:
        first = isinstance(x, Tensor) and x.dynamic
        axes = [axis for axis in range(first, x.rank) if x.shape[axis] == 1]
    gone = {checked_axis(axis, x.rank) for axis in axes}
    return reshape(x, [length for axis, length in enumerate(x.shape) if axis not in gone])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    shape, rank = list(x.shape), x.rank + len(axes)
    for axis in sorted(checked_axis(axis, rank) for axis in axes):
        shape.insert(axis, 1)
        if axis == 0 and isinstance(x, Tensor):
            x = replace(x, dynamic=False)
    return reshape(x, shape)


def with_rank(x: Value, rank: int) -> Value:
    return unsqueeze(x, range(rank - x.rank)) if x.rank < rank else x


def transpose(b: Builder, x: Value, order: Sequence[int]) -> Value:
    axes = tuple(checked_axis(axis, x.rank) for axis in order)
    if sorted(axes) != list(range(x.rank)):
        raise ModelError(f"{list(order)} is no order of {x.rank} axes")
    if isinstance(x, Const):
        return x.moved(lambda array: array.transpose(axes))
    return b.transposed(x, axes)


def move_axis(b: Builder, x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != checked_axis(source, x.rank)]
    order.insert(checked_axis(destination, x.rank), source)
    return transpose(b, x, order)


def strided_slice(b: Builder, x: Value, slices: Mapping[int, slice]) -> Value:
    """Python's slices, by axis."""
    parts = {checked_axis(axis, x.rank): part for axis, part in slices.items()}
    if isinstance(x, Const):
        index = tuple(parts.get(axis, slice(None)) for axis in range(x.rank))
        return x.moved(lambda array: array[index])
    ranges = {axis: range(x.shape[axis])[part] for axis, part in parts.items()}
    if not all(ranges.values()):
        shape = [len(ranges.get(axis, range(length))) for axis, length in enumerate(x.shape)]
        return Const(np.empty(shape, np.float32))
    rising = {k: r for k, r in ranges.items() if r.step > 0 and len(r) < x.shape[k]}
    if rising:
        node, axes = along(b, x, list(rising))
        given = dict(zip(axes, rising.values(), strict=True))
        spans = [given.get(axis, range(length)) for axis, length in enumerate(node.shape)]
        limits = [(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) for r in spans]
        x = x.laid_out(b.emit(ops.Slice(*zip(*limits, strict=True)), node), x.layout)
    result: Value = x
    for axis, span in ranges.items():
        if span.step < 0:
            result = take(b, result, axis, np.array(span))
    return result


def split(b: Builder, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    if sum(lengths) != x.shape[checked_axis(axis, x.rank)]:
        raise ModelError(f"parts of {list(lengths)} do not make up axis {axis} of {list(x.shape)}")
    ends = np.cumsum(lengths).tolist()
    parts = zip(lengths, ends, strict=True)
    return [strided_slice(b, x, {axis: slice(end - length, end)}) for length, end in parts]


def take(b: Builder, x: Value, axis: int, indices: Array) -> Value:
    """As `numpy.take`: the axes of `indices` replace `axis`."""
    axis, indices = checked_axis(axis, x.rank), indices.astype(np.int64, casting="same_kind")
    shape, length = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    if isinstance(x, Const):
        checked_size(shape)
        return x.moved(lambda array: array.take(indices, axis))
    flat = np.where(indices < 0, indices + length, indices).ravel()
    if 0 <= flat[0] <= flat[-1] < length and (np.diff(flat) == 1).all():
        return reshape(strided_slice(b, x, {axis: slice(flat[0], flat[-1] + 1)}), shape)
    node, (position,) = along(b, x, [axis])
    return reshape(x.laid_out(b.emit(ops.Take(position, flat), node), x.layout), shape)


def tile(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    x = with_rank(x, len(repeats))
    checked_size([*x.shape, *repeats])
    for axis, count in enumerate(repeats, x.rank - len(repeats)):
        if count != 1:
            x = take(b, x, axis, axis_indices(x.shape[axis] * count) % x.shape[axis])
    return x


def expand(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    """Broadcast `x` together with `shape`."""
    full = np.broadcast_shapes(x.shape, tuple(shape))
    if isinstance(x, Const):
        checked_size(full)
        return x.moved(lambda array: np.broadcast_to(array, full))
    x = with_rank(x, len(full))
    return tile(b, x, [want // have for want, have in zip(full, x.shape, strict=True)])


def leader(tensors: Sequence[Tensor]) -> Tensor:
    """The operand whose layout the others take: the largest, but one with channels last first."""
    if len({x.batch for x in tensors if not x.node.is_constant}) > 1:
        raise BatchLost
    return max(tensors, key=lambda x: (list(x.layout) != sorted(x.layout), x.node.type.size))


def concat(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    parts = [x for x in parts if math.prod(x.shape)] or parts[:1]
    axis = checked_axis(axis, parts[0].rank)
    if len(parts) == 1:
        return parts[0]
    tensors = [x for x in parts if isinstance(x, Tensor)]
    if not tensors:
        checked_size([sum(math.prod(x.shape) for x in parts)])
        return Const(np.concatenate([x.array for x in parts if isinstance(x, Const)], axis))
    first = leader(tensors)
    model, (position,) = along(b, first, [axis])
    nodes = []
    for x in parts:
        sample = first.one_sample(x) if isinstance(x, Const) else x
        moved = b.transposed(b.tensor(sample), first.layout)
        rank = len(model.shape)
        nodes.append(b.shaped(moved, ((1,) * rank + moved.sample_shape)[-rank:]))
    return first.laid_out(b.emit(ops.Concat(position), *nodes), first.layout)


def overwrite(b: Builder, x: Value, part: Value, axis: int, start: int) -> Value:
    """`x`, with `part` in the place of its elements from `start` on along `axis`."""
    before = strided_slice(b, x, {axis: slice(start)})
    after = strided_slice(b, x, {axis: slice(start + part.shape[axis], None)})
    return concat(b, [before, part, after], axis)


def pad(
    b: Builder,
    x: Value,
    amounts: Mapping[int, tuple[int, int]],
    mode: PadMode = "constant",
    value: float = 0.0,
) -> Value:
    """Add elements before and after each axis given. A negative amount removes them."""
    sides = {checked_axis(axis, x.rank): pair for axis, pair in amounts.items() if any(pair)}
    kept = {k: slice(max(-lo, 0), max(x.shape[k] + min(hi, 0), 0)) for k, (lo, hi) in sides.items()}
    shape = checked_size([n + sum(sides.get(axis, ())) for axis, n in enumerate(x.shape)])
    x = strided_slice(b, x, kept)
    if mode == "constant" and 0 in x.shape:
        return Const(np.broadcast_to(np.float32(value), shape))
    sides = {k: (max(lo, 0), max(hi, 0)) for k, (lo, hi) in sides.items() if max(lo, hi) > 0}
    if not sides:
        return x
    if mode != "constant":
        for axis, pair in sides.items():
            axis_indices(x.shape[axis] + sum(pair))
            x = take(b, x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))
        return x
    if isinstance(x, Const):
        widths = [sides.get(axis, (0, 0)) for axis in range(x.rank)]
        return Const(np.pad(x.array, widths, constant_values=value), x.name)
    if math.isnan(value):
        raise UnsupportedError("it pads with NaN")
    node, axes = along(b, x, list(sides))
    given = dict(zip(axes, sides.values(), strict=True))
    before, after = zip(*(given.get(axis, (0, 0)) for axis in range(len(node.shape))), strict=True)
    return x.laid_out(b.emit(ops.Pad(before, after, value=value), node), x.layout)


def depth_to_space(b: Builder, x: Value, block: int, *, channels_first: bool) -> Value:
    """On [N, C, H, W]. `channels_first` says that a block's elements are neighbouring channels."""
    n, c, h, w = x.shape
    if channels_first:
        x = transpose(b, reshape(x, (n, -1, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    else:
        x = transpose(b, reshape(x, (n, block, block, -1, h, w)), (0, 3, 4, 1, 5, 2))
    return reshape(x, (n, c // block**2, h * block, w * block))


def space_to_depth(b: Builder, x: Value, block: int, *, channels_first: bool) -> Value:
    """The inverse of `depth_to_space`."""
    n, c, h, w = x.shape
    x = reshape(x, (n, c, h // block, block, w // block, block))
    x = transpose(b, x, (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return reshape(x, (n, -1, h // block, w // block))
