"""Quantizers spelled with a rounding, a clip and their scaling."""

import numpy as np

from qir.ir import Array
from qir.ir.rounding import Rounding, round_real

MAX_THRESHOLDS = 255


def boundaries(lo: int, hi: int, rounding: Rounding) -> tuple[Array, Array]:
    """Where rounding steps up to each whole number above `lo`, and whether only past there."""
    above = np.arange(lo + 1, hi + 1, dtype=np.float64)
    early, late = (round_real(above - gap, rounding) >= above for gap in (0.75, 0.25))
    at = above - np.where(early, 1, np.where(late, 0.5, 0))
    return at, round_real(at, rounding) < above
