"""From a range of reals to the type, step and zero point that cover it."""

from typing import NamedTuple

import numpy as np

from qir.ir import Array, DType, Floats, Ints, Node
from qir.ops import Quantize

SMALLEST_STEP = 1e-30  # so that a step, and dividing by one, stay within float32


class Grid(NamedTuple):
    dtype: DType
    step: Floats
    zero: Ints


def covering(lo: Floats, hi: Floats, bits: int, symmetric: bool, pow2: bool) -> Grid:
    """The finest grid, for each element of `lo` and `hi`, that holds the range and zero."""
    lo, hi = np.minimum(lo, 0), np.maximum(hi, 0)
    symmetric |= bits > 16  # so wide a type can spare a bit, and no format has such a zero point
    dtype = DType.integer(bits, signed=bits > 16 or (symmetric and bool(lo.any())))
    step = np.maximum(lo / dtype.lo, hi / dtype.hi) if dtype.signed else (hi - lo) / dtype.hi
    # A channel that was never seen to move may yet do so, like the others.
    step = np.maximum(np.where(step > 0, step, step.max() or 1 / dtype.hi), SMALLEST_STEP)
    step = power_of_two(step) if pow2 else step
    zero = np.zeros(step.shape) if symmetric else np.rint(-lo / step)
    return Grid(dtype, step, zero.astype(np.int64))


def power_of_two(step: Floats) -> Floats:
    """The least power of two that is no smaller, rounding errors apart."""
    return np.asarray(np.exp2(np.ceil(np.log2(step) - 1e-9)))


def value_limits(quantizer: Node) -> tuple[Array, Array]:
    """The least and the greatest value that a quantizer gives."""
    assert isinstance(quantizer.op, Quantize)
    limits = quantizer.op.limits(quantizer)
    return limits.lo.astype(np.float32), limits.hi.astype(np.float32)


def rounded(x: Array, lo: Array, hi: Array) -> Array:
    """Round `x`, in place, to whole numbers from `lo` to `hi`."""
    np.rint(x, out=x)
    return np.asarray(np.minimum(np.maximum(x, lo, out=x), hi, out=x))


def are_powers_of_two(steps: Floats) -> bool:
    return bool(np.allclose(steps, power_of_two(steps), 1e-9, 0))


def least_ratio(bits: int) -> float:
    """The finest step worth trying for weights, as a share of the one that clips none."""
    return float(1 - 0.7 * 2 ** ((2 - bits) / 3))
