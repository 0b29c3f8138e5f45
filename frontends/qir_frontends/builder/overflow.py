"""Integers that leave their type wrap around, in ONNX Runtime and in PyTorch alike.

That is spelled out only where interval analysis cannot rule it out.
"""

import math

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.integer_forms import MAX_FLOAT_INTEGER
from qir.ir import DType, Node
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import apply, scaled, sub
from qir_frontends.builder.values import Tensor, Value


def wrap(b: Builder, x: Tensor, dtype: DType) -> Value:
    """The whole numbers `x`, modulo the size of `dtype`."""
    lo, hi = b.interval(x)
    if dtype.lo <= lo and hi <= dtype.hi:
        return x
    if dtype.bits > 32 or (dtype.bits == 32 and math.isinf(hi - lo)):
        return x  # float32 has lost the last digits long before such a value wraps
    if (exact := b.exact(x.node)) and exact.bounds.signed_bits < 63:
        return x.holding(wrap_exactly(b, exact, dtype))
    if dtype.bits < 32 and isinstance(x.node.op, ops.Mul) and max(-lo, hi) > MAX_FLOAT_INTEGER:
        raise UnsupportedError(f"its product wraps around {dtype}, past what float32 can follow")
    size = 2.0**dtype.bits
    turns = apply(b, ops.Floor(), scaled(b, x, 1 / size, -dtype.lo / size))
    result = b.tensor(sub(b, x, scaled(b, turns, size)))
    b.intervals[result.node] = dtype.lo, dtype.hi
    return result


def wrap_exactly(b: Builder, x: Node, dtype: DType) -> Node:
    one, bits = np.array(1), np.array(dtype.bits)
    count = ops.Rescale((one,), bits, np.array(-dtype.lo), "floor")
    wide = DType.integer(max(x.bounds.signed_bits - dtype.bits, 0) + 2, signed=True)
    turns = b.emit(count, x, role="turns", dtype=wide)
    return b.emit(ops.Rescale((one, -one << bits)), x, turns, dtype=dtype)
