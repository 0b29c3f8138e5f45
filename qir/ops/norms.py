"""Norms that take their statistics from the sample: layer, RMS, group, instance and L2."""

import math
from dataclasses import dataclass

import numpy as np

from qir.ir import Array, Bounds, Form, Kernel, Node, Op, TensorType
from qir.ir.node import require
from qir.ops.movement import checked_axis


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """`x / sqrt(max(mean(x * x) + epsilon, floor))` over `axes`, after taking the mean off `x`
    if it is `centered`.

    A scale and a shift are ops of their own. Layer and instance norm are centered, and so is group
    norm, between two reshapes. RMS norm is not; nor is L2 norm, which also divides by the root of
    the number of elements.
    """

    name = "normalize"
    letter = "L"

    axes: tuple[int, ...]
    centered: bool = True
    epsilon: float = 1e-5
    floor: float = 0.0

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        axes = {checked_axis(axis, result) for axis in self.axes}
        require(0 < len(axes) == len(self.axes), "it needs an axis, and no axis twice")
        limits = (self.epsilon, self.floor)
        require(all(0 <= x < math.inf for x in limits), "epsilon and floor must be 0 or more")
        return result

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return self.axes

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        return (16,)

    def compute(self, *operands: Array) -> Array:
        (x,), axes = operands, tuple(axis + 1 for axis in self.axes)
        x = x - x.mean(axes, keepdims=True) if self.centered else x
        power = np.square(x).mean(axes, keepdims=True) + self.epsilon
        return np.asarray(x / np.sqrt(np.maximum(power, self.least_power)))

    @property
    def least_power(self) -> float:
        """`floor`, but above 0 in float32, so that a row of zeros stays one."""
        return max(self.floor, float(np.finfo(np.float32).tiny))


@dataclass(frozen=True, eq=False)
class IntNormalize(Op):
    """Scales each row, along the last axis, to a length of `2**bits`.

    With `d` as `x`, less its rounded mean if `centered`, and `length` as the root of
    `max(sum(d * d) + epsilon, floor)`, rounded up, the result is
    `d * (2**(bits + 15) // length) / 2**15`, rounded half up. No element is greater than the
    length, so the product is at most `2**(bits + 15)` whatever the input.
    """

    name = "int_normalize"
    letter = "L"
    form = Form.INTEGER

    SHIFT = 15

    centered: bool = True
    epsilon: int = 0
    floor: int = 1
    bits: int = 15

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        require(result.shape, "its operand needs an axis")
        require(self.epsilon >= 0 and self.floor >= 1, "epsilon starts at 0, and floor at 1")
        require(1 <= self.bits <= 30, "bits must be 1 to 30")
        return result

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return (len(node.shape) - 1,)

    def deviation(self, node: Node) -> int:
        """The most that `d` can be in size."""
        x = node.inputs[0].bounds
        return x.greatest - x.least if self.centered else x.magnitude

    def check(self, node: Node) -> None:
        reach = max(self.deviation(node), node.inputs[0].bounds.magnitude)
        squares = node.type.channels * reach**2 + self.epsilon
        require(reach < 2**31 and max(squares, self.floor) < 2**62, "its sums must fit 62 bits")

    def bounds(self, node: Node) -> Bounds:
        return Bounds(np.asarray(-1 << self.bits), np.asarray(1 << self.bits))

    def kernel(self, node: Node) -> Kernel:
        count = node.type.channels

        def run(x: Array) -> Array:
            d = x.astype(np.int64)
            if self.centered:
                d -= (d.sum(-1, keepdims=True) + count // 2) // count
            squares = np.einsum("...c,...c->...", d, d)[..., None] + self.epsilon
            d *= (1 << self.bits + self.SHIFT) // _root_up(np.maximum(squares, self.floor))
            return np.asarray((d + (1 << self.SHIFT - 1)) >> self.SHIFT, np.int32)

        return run


def _root_up(x: Array) -> Array:
    """The least integers whose squares reach `x`, which is under 2**62."""
    near = np.rint(np.sqrt(x)).astype(np.int64)  # the root, rounded one way or the other
    return np.asarray(near + (near * near < x))
