"""Pools over windows, and reductions over whole axes."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from qir.ir import F32, Array, Bounds, Form, Node, Op, Shape, TensorType, Trait
from qir.ir.node import require
from qir.ops.movement import checked_axis
from qir.ops.windows import Windowed


@dataclass(frozen=True, eq=False)
class Pool(Windowed):
    letter = "P"
    traits = Trait.POOLS

    window: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        super().infer(*operands)
        (x,) = operands
        result = TensorType(F32, (*self.checked_positions(x, self.window), x.channels))
        require(self.counts(x.shape).all(), "one of its windows holds nothing but padding")
        return result

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return (0, 1)

    def counts(self, shape: Shape, counted: Shape = (0, 0, 0, 0)) -> Array:
        """How many elements of each window lie in the image or in its `counted` padding."""
        per_axis = []
        for i, positions in enumerate(self.positions(shape, self.window)):
            starts = np.arange(positions) * self.strides[i] - self.pads[i]
            first = np.maximum(-((starts + counted[i]) // self.dilations[i]), 0)
            last = (shape[i] + counted[i + 2] - 1 - starts) // self.dilations[i]
            per_axis.append(np.maximum(np.minimum(last + 1, self.window[i]) - first, 0))
        return np.asarray(np.outer(*per_axis))[..., None]


def _selected(x: TensorType, shape: Shape, axes: Shape) -> TensorType:
    """The type of maxima over `axes`: integers compare only if they share a step and a zero."""
    varying = {
        len(x.shape) - a.ndim + i for a in (x.step, x.zero) for i in range(a.ndim) if a.shape[i] > 1
    }
    if x.is_float or varying & set(axes):
        return TensorType(F32, shape)
    return x.with_shape(shape)


@dataclass(frozen=True, eq=False)
class MaxPool(Pool):
    """The greatest element of each window. Padding takes no part."""

    name = "max_pool"
    form = Form.SELECT

    def infer(self, *operands: TensorType) -> TensorType:
        shape = super().infer(*operands).shape
        return _selected(operands[0], shape, (0, 1))

    def compute(self, *operands: Array) -> Array:
        (x,) = operands
        least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return reduce(np.maximum, self.taps(x, self.window, least))

    def bounds(self, node: Node) -> Bounds:
        return node.inputs[0].bounds


@dataclass(frozen=True, eq=False)
class SumPool(Pool):
    """The sum of each window."""

    name = "sum_pool"
    form = Form.EXACT

    def compute(self, *operands: Array) -> Array:
        return reduce(np.add, self.taps(operands[0], self.window))

    def bounds(self, node: Node) -> Bounds:
        (x,) = node.inputs
        counts = self.counts(x.shape)
        return x.bounds.exact() * Bounds(counts.min(), counts.max()).exact()


@dataclass(frozen=True, eq=False)
class AvgPool(Pool):
    """The mean of each window. Of the padding, only the `counted` part adds to the divisor."""

    name = "avg_pool"

    counted: tuple[int, ...] = (0, 0, 0, 0)

    @property
    def sum_pool(self) -> SumPool:
        return SumPool(self.window, strides=self.strides, pads=self.pads, dilations=self.dilations)

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(self.counted) == 4 and min(self.counted) >= 0, "counted is like pads")
        return super().infer(*operands)

    def compute(self, *operands: Array) -> Array:
        (x,) = operands
        counts = self.counts(x.shape[1:], self.counted).astype(x.dtype)
        return np.asarray(self.sum_pool.compute(x) / counts)


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """A reduction over `axes`, which stay, with a length of one."""

    letter = "P"
    traits = Trait.POOLS

    axes: tuple[int, ...]

    @property
    def batch_axes(self) -> Shape:
        return tuple(axis + 1 for axis in self.axes)

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return self.axes

    def count(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def infer(self, *operands: TensorType) -> TensorType:
        super().infer(*operands)
        (x,) = operands
        axes = {checked_axis(axis, x) for axis in self.axes}
        require(len(axes) == len(self.axes), "it lists an axis twice")
        return TensorType(F32, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))


@dataclass(frozen=True, eq=False)
class Max(Reduce):
    """The greatest element over `axes`."""

    name = "max"
    form = Form.SELECT

    def infer(self, *operands: TensorType) -> TensorType:
        shape = super().infer(*operands).shape
        return _selected(operands[0], shape, self.axes)

    def compute(self, *operands: Array) -> Array:
        return np.asarray(operands[0].max(self.batch_axes, keepdims=True))

    def bounds(self, node: Node) -> Bounds:
        bounds = node.inputs[0].bounds
        if len(node.shape) - 1 in self.axes:
            return Bounds(bounds.lo.max(keepdims=True), bounds.hi.max(keepdims=True))
        return bounds


@dataclass(frozen=True, eq=False)
class Sum(Reduce):
    """The sum over `axes`."""

    name = "sum"
    form = Form.EXACT

    def compute(self, *operands: Array) -> Array:
        (x,) = operands
        return np.asarray(x.sum(self.batch_axes, x.dtype, keepdims=True))

    def bounds(self, node: Node) -> Bounds:
        (x,) = node.inputs
        each = x.bounds
        if len(node.shape) - 1 in self.axes:
            each = Bounds(each.lo.min(), each.hi.max())
        count = self.count(x.shape)
        return each.exact() * Bounds(np.asarray(count), np.asarray(count)).exact()


@dataclass(frozen=True, eq=False)
class Mean(Reduce):
    """The mean over `axes`. Over the first two, it is global average pooling."""

    name = "mean"

    def compute(self, *operands: Array) -> Array:
        return np.asarray(operands[0].mean(self.batch_axes, keepdims=True))
