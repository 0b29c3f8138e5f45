"""The ops that have no operands."""

from dataclasses import dataclass

import numpy as np

from qir.ir.arrays import Array, Floats, broadcasts_to
from qir.ir.bounds import Bounds
from qir.ir.node import Form, Kernel, Node, Op, default, require
from qir.ir.rounding import Rounding, round_real
from qir.ir.types import BIPOLAR, F32, TensorType

# Some backends hand state on as float32. That keeps this many bits if the step is a power of two,
# and otherwise two fewer.
STATE_BITS = 24


@dataclass(frozen=True, eq=False)
class Input(Op):
    """An input of the graph.

    `range` declares the reals that a float input can take. An integer input can take all that
    its type stores; callers who hold reals get there by `rounding` and saturating.
    """

    name = "input"
    operands = ""
    letter = ""
    form = Form.SOURCE

    shape: tuple[int, ...]
    range: tuple[float, float] | None = None
    rounding: Rounding = "half_even"

    def infer(self, *operands: TensorType) -> TensorType:
        require(not operands, "it takes no operands")
        if self.range:
            lo, hi = self.range
            require(-np.inf < lo < hi < np.inf, "its range must be finite and rise")
        return TensorType(F32, self.shape)

    def admit(self, node: Node, reals: Array) -> Array:
        """The values that `node` takes when it is fed `reals`, which are first made float32."""
        reals = reals.astype(np.float32, copy=False)
        if node.is_float:
            return reals
        if node.type.dtype == BIPOLAR:
            return np.where(reals >= 0, np.int8(1), np.int8(-1))
        return saturate(node, round_real(reals / node.type.step, self.rounding), self.bounds(node))


@dataclass(frozen=True, eq=False, kw_only=True)
class State(Input):
    """An input that is fed the graph's output `next` of the step before, and at first `initial`.

    In an integer program, it and that output have one type.
    """

    name = "state"

    next: str
    initial: Floats = default(0.0)

    def infer(self, *operands: TensorType) -> TensorType:
        fits = broadcasts_to(self.initial.shape, self.shape) and np.isfinite(self.initial).all()
        require(fits, f"initial must be finite, and broadcast to {list(self.shape)}")
        return super().infer(*operands)

    def check(self, node: Node) -> None:
        if not node.is_float:
            is_exact = (np.frexp(node.type.step)[0] == 0.5).all()
            most = STATE_BITS if is_exact else STATE_BITS - 2
            require(
                node.type.dtype.bits <= most, f"with this step, it may have {most} bits at most"
            )


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """An immutable array, as it is stored."""

    name = "const"
    operands = ""
    letter = ""
    form = Form.SOURCE

    stored: Array

    def infer(self, *operands: TensorType) -> TensorType:
        require(not operands, "it takes no operands")
        return TensorType(F32, self.stored.shape)

    def values(self, node: Node) -> Array:
        return self.stored - node.type.zero if node.type.zero.any() else self.stored

    def compute(self, *operands: Array) -> Array:
        return self.stored[None]

    def kernel(self, node: Node) -> Kernel:
        values = np.asarray(self.values(node))[None]
        return lambda: values

    def bounds(self, node: Node) -> Bounds:
        values = np.asarray(self.values(node))
        return Bounds(values, values)

    def check(self, node: Node) -> None:
        dtype = node.type.dtype
        require(self.stored.dtype == dtype.storage, f"{dtype} is stored as {dtype.storage}")
        if dtype.is_float:
            require(not np.isnan(self.stored).any(), "it holds NaN")
        elif dtype == BIPOLAR:
            require((np.abs(self.stored) == 1).all(), "a bipolar element is -1 or 1")


def saturate(node: Node, whole: Array, bounds: Bounds) -> Array:
    """Clamp whole floats to `bounds`, as integers."""
    if node.type.dtype.bits > 16:
        # The limits themselves may be no floats, so the last step is taken in integers.
        wide = np.clip(whole, -(2.0**62), 2.0**62).astype(np.int64)
        return np.asarray(np.clip(wide, bounds.lo.astype(np.int64), bounds.hi.astype(np.int64)))
    lo, hi = bounds.lo.astype(whole.dtype), bounds.hi.astype(whole.dtype)
    return np.asarray(np.clip(whole, lo, hi)).astype(np.int32)
