"""The layers with weights: convolution and dense."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qir.ir import F32, Array, Bounds, Form, Kernel, Node, Op, TensorType, Trait
from qir.ir.arrays import along_rows
from qir.ir.evaluate import constant_values
from qir.ir.node import require, working_type
from qir.ir.rounding import shift_right
from qir.ops.windows import Windowed

_MANY_CHANNELS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Op):
    """`op(x, weights)` or `op(x, weights, bias)`, where the weights and bias are constant.

    Weights have one filter per output channel on their first axis, and input channels on their
    last. In integers, `product_shift` drops that many bits from every product, rounding half up,
    as hardware with a narrow accumulator does.
    """

    operands = "x, weights[, bias]"
    form = Form.EXACT
    traits = Trait.WEIGHTED

    product_shift: int = 0

    @property
    def group_count(self) -> int:
        return 1

    def rows(self, x: Array, weight_shape: tuple[int, ...]) -> Array:
        """What each filter is multiplied with: [batch, positions..., group, filter elements]."""
        raise NotImplementedError

    def products(self, x: Array, weights: Array) -> Array:
        """The sums of products, in the type that `x` and `weights` share."""
        rows = self.rows(x, weights.shape)
        groups, depth = rows.shape[-2:]
        flat, filters = rows.reshape(-1, groups, depth), weights.reshape(groups, -1, depth)
        if groups == 1:
            sums = flat[:, 0] @ filters[0].T
        else:
            sums = (flat.transpose(1, 0, 2) @ filters.transpose(0, 2, 1)).transpose(1, 0, 2)
        return np.asarray(sums.reshape(*rows.shape[:-2], len(weights)))

    def compute(self, *operands: Array) -> Array:
        x, weights, *bias = operands
        sums = self.products(x, weights[0])
        if bias:
            sums += bias[0][0]
        return sums

    def kernel(self, node: Node) -> Kernel:
        partial = self.working_bounds(node)
        result = working_type(partial)
        # Floats add and multiply whole numbers exactly while they stay small, and have BLAS.
        exact: Any = (
            np.int64
            if self.product_shift or partial.magnitude > 2**53
            else np.float32
            if partial.magnitude <= 2**24
            else np.float64
        )
        weights = constant_values(node.inputs[1]).astype(exact)
        bias = along_rows(self.bias(node), node.shape, result)
        products = self._shifted_products if self.product_shift else self.products

        def run(x: Array, *_: Array) -> Array:
            sums = products(x.astype(exact), weights).astype(result, copy=False)
            return np.add(sums, bias, out=sums) if len(node.inputs) > 2 else sums

        return run

    def _shifted_products(self, x: Array, weights: Array) -> Array:
        rows = self.rows(x, weights.shape)
        filters = weights.reshape(self.group_count, -1, rows.shape[-1])
        sums = np.zeros(rows.shape[:-1] + filters.shape[1:2], np.int64)
        for k in range(rows.shape[-1]):
            sums += self._drop_bits(rows[..., k, None] * filters[..., k])
        return sums.reshape(*rows.shape[:-2], -1)

    def _drop_bits(self, products: Array) -> Array:
        return shift_right(products, np.asarray(self.product_shift), "half_up")

    def bias(self, node: Node) -> Array:
        """The integer bias of `node`: zeros if it has none."""
        if len(node.inputs) > 2:
            return constant_values(node.inputs[2]).astype(np.int64)
        return np.zeros(node.type.channels, np.int64)

    def operand_bounds(self, node: Node) -> Bounds:
        return node.inputs[0].bounds

    def bounds(self, node: Node) -> Bounds:
        bias = self.bias(node)
        return self.sum_bounds(node, self.operand_bounds(node)) + Bounds(bias, bias)

    def working_bounds(self, node: Node) -> Bounds:
        """The range of every partial sum, in any order, with the bias or without."""
        x, bias = self.operand_bounds(node), self.bias(node)
        if x.lo.max() <= 0 <= x.hi.min():
            sums = node.bounds.exact() + Bounds(-bias, -bias)
        else:
            sums = self.sum_bounds(node, x.with_zero())
        return sums + Bounds(bias, bias).with_zero()

    def sum_bounds(self, node: Node, x: Bounds) -> Bounds:
        """The range of each filter's sum of products, for inputs within `x`."""
        weights, groups = node.inputs[1], self.group_count
        largest = x.magnitude * weights.bounds.magnitude * (weights.type.size // weights.shape[0])
        exact = np.int64 if largest < 2**62 else object
        w = constant_values(weights).reshape(
            groups, weights.shape[0] // groups, -1, weights.shape[-1]
        )
        lo, hi = (
            np.broadcast_to(end, groups * w.shape[-1]).astype(exact).reshape(groups, 1, 1, -1)
            for end in (x.lo, x.hi)
        )
        if self.product_shift:
            terms = Bounds.spanning(self._drop_bits(w * lo), self._drop_bits(w * hi))
        else:
            rising = np.maximum(w, 0).sum(2, dtype=exact, keepdims=True)
            falling = np.minimum(w, 0).sum(2, dtype=exact, keepdims=True)
            terms = Bounds(rising * lo + falling * hi, rising * hi + falling * lo)
        return Bounds(terms.lo.sum((2, 3)).ravel(), terms.hi.sum((2, 3)).ravel()).exact()

    def check_operands(self, operands: tuple[TensorType, ...], layout: str) -> None:
        require(len(operands) in (2, 3), "it takes an input, weights and perhaps a bias")
        x, weights, *bias = operands
        require(len(weights.shape) == layout.count(",") + 1, f"its weights must be [{layout}]")
        expected = weights.shape[-1] * self.group_count
        require(x.shape[-1:] == (expected,), f"its weights take {expected} channels, not {x}")
        filters = weights.shape[0]
        require(filters % self.group_count == 0, "its filters do not divide among its groups")
        require(not bias or bias[0].shape == (filters,), f"its bias must have shape [{filters}]")
        require(0 <= self.product_shift < 63, "product_shift must be 0 to 62")

    def check(self, node: Node) -> None:
        require(all(x.is_constant for x in node.inputs[1:]), "weights and bias must be constant")
        require(not (node.is_float and self.product_shift), "product_shift needs an integer type")


@dataclass(frozen=True, eq=False)
class Dense(Linear):
    """A fully connected layer over the last axis. Weights are [outputs, inputs]."""

    name = "dense"
    letter = "F"

    def infer(self, *operands: TensorType) -> TensorType:
        self.check_operands(operands, "outputs, inputs")
        return TensorType(F32, operands[0].shape[:-1] + operands[1].shape[:1])

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return (len(node.shape) - 1,)

    def rows(self, x: Array, weight_shape: tuple[int, ...]) -> Array:
        return x[..., None, :]


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Linear, Windowed):
    """A 2-D convolution, padded with zeros. Weights are [outputs, height, width, inputs/groups]."""

    name = "conv"
    letter = "C"

    groups: int = 1

    @property
    def group_count(self) -> int:
        return self.groups

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        is_depthwise = node.inputs[1].shape[-1] == 1 and self.groups > 1
        return (0, 1) if is_depthwise else (0, 1, 2)

    def infer(self, *operands: TensorType) -> TensorType:
        require(self.groups > 0, "groups must be positive")
        self.check_operands(operands, "outputs, height, width, inputs")
        x, weights = operands[:2]
        return TensorType(F32, (*self.checked_positions(x, weights.shape[1:3]), weights.shape[0]))

    def rows(self, x: Array, weight_shape: tuple[int, ...]) -> Array:
        patches = self.patches(x, weight_shape[1:3])
        grouped = patches.reshape(*patches.shape[:5], self.groups, -1)
        return np.moveaxis(grouped, 5, 3).reshape(*patches.shape[:3], self.groups, -1)

    def products(self, x: Array, weights: Array) -> Array:
        if not (weights.shape[3] == 1 and len(weights) == self.groups > 1):
            return super().products(x, weights)
        # Depthwise. NumPy's inner loop runs over one pixel's channels unless rows are made flat,
        # which takes a copy if there is a stride.
        patches, taps = self.patches(x, weights.shape[1:3]), weights[..., 0].transpose(1, 2, 0)
        if self.strides[1] > 1 and len(weights) >= _MANY_CHANNELS:
            return np.asarray(np.einsum("nyxijc,ijc->nyxc", patches, np.ascontiguousarray(taps)))
        batch, height, width = patches.shape[:3]
        rows = np.moveaxis(patches, 2, 4).reshape(batch, height, *taps.shape[:2], -1)
        sums = np.einsum("nyijk,ijk->nyk", rows, np.ascontiguousarray(np.tile(taps, width)))
        return np.asarray(sums.reshape(batch, height, width, -1))

    def operand_bounds(self, node: Node) -> Bounds:
        bounds = node.inputs[0].bounds
        return bounds.with_zero() if any(self.pads) else bounds
