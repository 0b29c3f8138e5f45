"""Ops that only move elements. Steps, zero points and ranges move with them."""

import math
from dataclasses import dataclass

import numpy as np

from qir.ir import (
    BIPOLAR,
    F32,
    Array,
    Bounds,
    DType,
    Form,
    Graph,
    Ints,
    Kernel,
    Node,
    Op,
    Shape,
    TensorType,
    Trait,
    with_axis,
)
from qir.ir.node import require, working_type


def checked_axis(axis: int, x: TensorType) -> int:
    require(0 <= axis < len(x.shape), f"{x} has no axis {axis}")
    return axis


@dataclass(frozen=True, eq=False)
class Move(Op):
    """An op each of whose result's elements is one element of its one operand."""

    letter = "M"
    form = Form.SELECT
    traits = Trait.MOVES

    def result_shape(self, x: TensorType) -> Shape:
        raise NotImplementedError

    def carry(self, per_element: Array, shape: Shape) -> Array:
        """Move something known of each element of an operand of `shape` as the elements move."""
        if per_element.size == 1:
            return per_element.reshape(())
        return np.asarray(self.compute(np.broadcast_to(per_element, (1, *shape)))[0])

    def infer(self, *operands: TensorType) -> TensorType:
        super().infer(*operands)
        (x,) = operands
        result = TensorType(x.dtype, self.result_shape(x))
        if x.is_float:
            return result
        return TensorType(
            x.dtype, result.shape, *(self.carry(a, x.shape) for a in (x.step, x.zero))
        )

    def bounds(self, node: Node) -> Bounds:
        (x,) = node.inputs
        if x.type.zero.ndim > 1:  # per-channel bounds are loose there, and the type's are not
            return super().bounds(node)
        return Bounds(self.carry(x.bounds.lo, x.shape), self.carry(x.bounds.hi, x.shape))


@dataclass(frozen=True, eq=False)
class Reshape(Move):
    """The same elements, in the same order, under another shape."""

    name = "reshape"
    letter = ""
    traits = Trait.MOVES | Trait.LAYOUT

    shape: tuple[int, ...]

    def result_shape(self, x: TensorType) -> Shape:
        require(math.prod(self.shape) == x.size, f"{x} cannot take the shape {list(self.shape)}")
        return self.shape

    def keeps_channels(self, node: Node) -> bool:
        return node.type.channels == node.inputs[0].type.channels

    def compute(self, *operands: Array) -> Array:
        return operands[0].reshape(len(operands[0]), *self.shape)


def reshaped(graph: Graph, x: Node, shape: Shape, name: str | None = None) -> Node:
    """`x` with `shape`, by a node that is added only if needed, and never on another reshape."""
    if isinstance(x.op, Reshape) and x.shape != shape:
        x = x.inputs[0]
    return x if x.shape == shape else graph.add(Reshape(shape), x, name=name or f"{x.name}.shape")


@dataclass(frozen=True, eq=False)
class Transpose(Move):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    name = "transpose"
    letter = ""
    traits = Trait.MOVES | Trait.LAYOUT

    order: tuple[int, ...]

    def result_shape(self, x: TensorType) -> Shape:
        require(sorted(self.order) == list(range(len(x.shape))), f"order must list the axes of {x}")
        return tuple(x.shape[axis] for axis in self.order)

    def keeps_channels(self, node: Node) -> bool:
        return self.order[-1:] == (len(self.order) - 1,)

    def compute(self, *operands: Array) -> Array:
        return operands[0].transpose(0, *(axis + 1 for axis in self.order))


@dataclass(frozen=True, eq=False)
class Slice(Move):
    """On each axis, the elements from `starts` up to `stops`, `strides` (positive) apart."""

    name = "slice"

    starts: tuple[int, ...]
    stops: tuple[int, ...]
    strides: tuple[int, ...]

    def result_shape(self, x: TensorType) -> Shape:
        ranks = {len(x.shape), len(self.starts), len(self.stops), len(self.strides)}
        require(len(ranks) == 1, f"it needs a start, a stop and a stride for each axis of {x}")
        axes = list(zip(self.starts, self.stops, self.strides, x.shape, strict=True))
        require(all(0 <= a < b <= n and s > 0 for a, b, s, n in axes), f"it must lie within {x}")
        return tuple(len(range(a, b, s)) for a, b, s, _ in axes)

    def keeps_channels(self, node: Node) -> bool:
        return node.type.channels == node.inputs[0].type.channels

    def compute(self, *operands: Array) -> Array:
        return operands[0][(slice(None), *map(slice, self.starts, self.stops, self.strides))]


@dataclass(frozen=True, eq=False)
class Take(Move):
    """The elements at `indices` along `axis`: nearest resizing, reflection, channel shuffles."""

    name = "take"

    axis: int
    indices: Ints

    def result_shape(self, x: TensorType) -> Shape:
        length = x.shape[checked_axis(self.axis, x)]
        within = self.indices.ndim == 1 and ((self.indices >= 0) & (self.indices < length)).all()
        require(within, f"indices must be a list of numbers from 0 to {length - 1}")
        return with_axis(x.shape, self.axis, len(self.indices))

    def keeps_channels(self, node: Node) -> bool:
        return self.axis != len(node.shape) - 1

    def compute(self, *operands: Array) -> Array:
        return operands[0].take(self.indices, self.axis + 1)


@dataclass(frozen=True, eq=False)
class Pad(Move):
    """Put the real number `value` `before`, `after` and (`interior`) between each axis's elements.

    Integers stay integers if `value` is a whole number of steps.
    """

    name = "pad"

    before: tuple[int, ...]
    after: tuple[int, ...]
    interior: tuple[int, ...] = ()
    value: float = 0.0

    @property
    def spacing(self) -> Shape:
        """On each axis, how far apart neighbours end up."""
        return tuple(gap + 1 for gap in self.interior) or (1,) * len(self.before)

    def padded_shape(self, shape: Shape) -> Shape:
        axes = zip(self.before, shape, self.spacing, self.after, strict=True)
        return tuple(before + (n - 1) * spacing + 1 + after for before, n, spacing, after in axes)

    def result_shape(self, x: TensorType) -> Shape:
        ranks = {len(x.shape), len(self.before), len(self.after), len(self.spacing)}
        require(len(ranks) == 1, f"it needs amounts for each axis of {x}")
        require(min(*self.before, *self.after, *self.interior, 0, 0) == 0, "amounts start at 0")
        return self.padded_shape(x.shape)

    def keeps_channels(self, node: Node) -> bool:
        return node.type.channels == node.inputs[0].type.channels

    def carry(self, per_element: Array, shape: Shape) -> Array:
        """New elements take after their nearest old neighbour."""
        array = per_element.reshape((1,) * (len(shape) - per_element.ndim) + per_element.shape)
        for axis, length in enumerate(self.padded_shape(shape)):
            if array.shape[axis] > 1:
                sources = (np.arange(length) - self.before[axis]) // self.spacing[axis]
                array = array.take(sources, axis, mode="clip")
        return array

    def fill(self, result: TensorType) -> Array:
        """The integer value of the new elements, as an array that broadcasts to `result`."""
        return np.asarray(np.rint(self.value / result.step), np.int64)

    def infer(self, *operands: TensorType) -> TensorType:
        moved = super().infer(*operands)
        steps = self.value / moved.step
        if (
            moved.is_float
            or not (np.abs(steps) < 2**31).all()
            or not np.allclose(steps, np.rint(steps), 1e-9, 0)
        ):
            return TensorType(F32, moved.shape)
        stored, dtype = self.fill(moved) + moved.zero, moved.dtype
        lo, hi = int(stored.min()), int(stored.max())
        if not dtype.holds(lo, hi) or (dtype == BIPOLAR and not stored.all()):
            dtype = DType.holding(min(lo, dtype.lo), max(hi, dtype.hi))
        return TensorType(dtype, moved.shape, moved.step, moved.zero)

    def filled(self, x: Array, fill: Array) -> Array:
        out = np.empty((len(x), *self.padded_shape(x.shape[1:])), x.dtype)
        out[...] = fill
        axes = zip(self.before, out.shape[1:], self.after, self.spacing, strict=True)
        out[(slice(None), *(slice(a, n - b, spacing) for a, n, b, spacing in axes))] = x
        return out

    def compute(self, *operands: Array) -> Array:
        return self.filled(operands[0], np.asarray(self.value))

    def kernel(self, node: Node) -> Kernel:
        fill, wide = self.fill(node.type), working_type(node.bounds)
        return lambda x: self.filled(x.astype(wide, copy=False), fill)

    def bounds(self, node: Node) -> Bounds:
        moved = super().bounds(node)
        return Bounds.spanning(moved.lo, moved.hi, self.fill(node.type))


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Join tensors along `axis`. Each integer operand keeps its own step and zero point."""

    name = "concat"
    operands = "x, ..."
    letter = "J"
    form = Form.SELECT
    traits = Trait.MOVES

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        require(operands, "it needs an operand")
        others = {with_axis(x.shape, checked_axis(self.axis, x), 0) for x in operands}
        require(len(others) == 1, f"its operands may differ on axis {self.axis} only")
        length = sum(x.shape[self.axis] for x in operands)
        result = TensorType(F32, with_axis(operands[0].shape, self.axis, length))
        if any(x.is_float for x in operands):
            return result
        dtype = operands[0].dtype
        if any(x.dtype != dtype for x in operands):
            dtype = DType.holding(
                min(x.dtype.lo for x in operands), max(x.dtype.hi for x in operands)
            )
        step = self.join([x.step for x in operands], operands)
        return TensorType(
            dtype, result.shape, step, self.join([x.zero for x in operands], operands)
        )

    def keeps_channels(self, node: Node) -> bool:
        return self.axis != len(node.shape) - 1

    def join(self, per_element: list[Array], operands: tuple[TensorType, ...]) -> Array:
        """Join what is known of each operand's elements as the elements are joined."""
        rank = len(operands[0].shape)
        arrays = [a.reshape((1,) * (rank - a.ndim) + a.shape) for a in per_element]
        common = np.broadcast_shapes(*(with_axis(a.shape, self.axis, 1) for a in arrays))
        shapes = [with_axis(common, self.axis, x.shape[self.axis]) for x in operands]
        return np.concatenate(list(map(np.broadcast_to, arrays, shapes)), self.axis)

    def compute(self, *operands: Array) -> Array:
        batch = max(len(x) for x in operands)
        whole = [np.broadcast_to(x, (batch, *x.shape[1:])) for x in operands]
        return np.concatenate(whole, self.axis + 1)

    def bounds(self, node: Node) -> Bounds:
        types = tuple(x.type for x in node.inputs)
        if any(x.zero.ndim > 1 for x in types):
            return super().bounds(node)
        lo = self.join([x.bounds.lo for x in node.inputs], types)
        return Bounds(lo, self.join([x.bounds.hi for x in node.inputs], types))
