"""Quantizers: the ops that turn reals into the integer type that they are given."""

from dataclasses import dataclass

import numpy as np

from qir.ir import (
    BIPOLAR,
    Array,
    Bools,
    Bounds,
    Floats,
    Form,
    Ints,
    Kernel,
    Node,
    Op,
    TensorType,
    Trait,
)
from qir.ir.arrays import broadcasts_to
from qir.ir.node import default, require, working_type
from qir.ir.rounding import Rounding, round_real
from qir.ir.sources import saturate

_FEW_THRESHOLDS = 15  # up to here, comparing with each is faster than searching


@dataclass(frozen=True, eq=False, kw_only=True)
class Saturating(Op):
    """An op whose stored result is clamped to its type, and to `lo` and `hi` where given."""

    lo: int | None = None
    hi: int | None = None

    def stored_limits(self, node: Node) -> tuple[int, int]:
        dtype = node.type.dtype
        return dtype.lo if self.lo is None else self.lo, dtype.hi if self.hi is None else self.hi

    def limits(self, node: Node) -> Bounds:
        """The clamp, in values."""
        lo, hi = self.stored_limits(node)
        return Bounds(np.asarray(lo - node.type.zero), np.asarray(hi - node.type.zero))

    def check(self, node: Node) -> None:
        lo, hi = self.stored_limits(node)
        require(lo <= hi and node.type.dtype.holds(lo, hi), f"lo and hi must fit {node.type.dtype}")


@dataclass(frozen=True, eq=False)
class Quantize(Saturating):
    """`x / step`, rounded and clamped."""

    name = "quantize"
    letter = "Q"
    traits = Trait.ELEMENTWISE | Trait.MONOTONE
    form = Form.QUANTIZER

    rounding: Rounding = "half_even"

    def kernel(self, node: Node) -> Kernel:
        step, limits = node.type.step, self.limits(node)
        return lambda x: saturate(node, round_real(x / step.astype(x.dtype), self.rounding), limits)

    def bounds(self, node: Node) -> Bounds:
        return self.limits(node)


@dataclass(frozen=True, eq=False, kw_only=True)
class Staircase(Op):
    """`base`, plus the number of thresholds that `sign * x` reaches.

    Thresholds are [count] or [channels, count], in rising order; `sign` is 1 or -1, per tensor
    or per channel. A bipolar result has one threshold, and is -1 below it and 1 from it on.
    """

    letter = "Q"
    traits = Trait.ELEMENTWISE | Trait.MONOTONE
    can_be_bipolar = True

    sign: Ints = default(1)
    base: int = 0

    def thresholds(self) -> Array:
        """The least `sign * x` that reaches each threshold."""
        raise NotImplementedError

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        at, channels = self.thresholds(), (result.channels,)
        require(
            at.ndim in (1, 2) and at.size and broadcasts_to(at.shape[:-1], channels),
            f"its thresholds must be [count] or [{result.channels}, count]",
        )
        signs = broadcasts_to(self.sign.shape, channels) and (np.abs(self.sign) == 1).all()
        require(signs, "sign must be 1 or -1, per tensor or per channel")
        return result

    def check(self, node: Node) -> None:
        at = self.thresholds()
        require((at[..., 1:] >= at[..., :-1]).all(), "its thresholds must be in rising order")
        require(node.type.dtype != BIPOLAR or at.shape[-1] == 1, "bipolar takes one threshold")

    def levels(self, node: Node, reached: Array) -> Array:
        """The result where `reached` thresholds are reached."""
        return 2 * reached - 1 if node.type.dtype == BIPOLAR else reached + self.base

    def kernel(self, node: Node) -> Kernel:
        at, result = self.thresholds(), working_type(node.bounds)
        count, flips = at.shape[-1], bool((self.sign < 0).any())
        (operand,) = node.inputs
        sign = self.sign.astype(np.int8)
        if self.form is Form.INTEGER:
            # Thresholds out of reach come just outside the range, so that narrow types serve.
            reach = operand.bounds.magnitude + 1
            at = np.clip(at, -reach, reach).astype(
                working_type(Bounds(np.asarray(-reach), np.asarray(reach)))
            )
            sign = sign.astype(at.dtype)
        columns = np.ascontiguousarray(at.T)

        def run(x: Array) -> Array:
            x = x * sign if flips else x
            if count <= _FEW_THRESHOLDS:
                reached = (x >= columns[0]).view(np.int8)
                for column in columns[1:]:
                    reached += (x >= column).view(np.int8)
            elif at.size == count:
                reached = np.searchsorted(at.ravel(), x, "right")
            else:
                found = [np.searchsorted(row, x[..., c], "right") for c, row in enumerate(at)]
                reached = np.stack(found, -1)
            return self.levels(node, reached.astype(result))

        return run

    def bounds(self, node: Node) -> Bounds:
        at = self.thresholds()
        fewest, most = np.asarray(0), np.asarray(at.shape[-1])
        if self.form is Form.INTEGER:
            x = node.inputs[0].bounds * Bounds(self.sign, self.sign)
            fewest, most = (x.lo[:, None] >= at).sum(-1), (x.hi[:, None] >= at).sum(-1)
        return Bounds(self.levels(node, fewest), self.levels(node, most))


@dataclass(frozen=True, eq=False)
class Threshold(Staircase):
    """A quantizer that counts the real thresholds `at` that `sign * x` reaches or, where
    `strict`, exceeds."""

    name = "threshold"
    form = Form.QUANTIZER

    at: Floats
    strict: Bools = default(False)

    def infer(self, *operands: TensorType) -> TensorType:
        require(broadcasts_to(self.strict.shape, self.at.shape), "strict must broadcast to at")
        require(not np.isnan(self.at).any(), "a threshold is NaN")
        return super().infer(*operands)

    def thresholds(self) -> Array:
        return np.where(self.strict, np.nextafter(self.at, np.inf), self.at)
