"""The fixed-point formats of whatever has no quantizer of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qir.errors import UnsupportedError
from qir.integer_forms import Grid
from qir.ir import I32, Array, DType, Floats, Node

I16 = DType.integer(16, signed=True)

# Worst-case ranges grow with every layer, far past what real inputs reach. From here on a 32-bit
# value saturates rather than give up more fraction bits.
LEAST_FRACTION_BITS = 16
HEADROOM = 2  # over the largest magnitude that calibration saw
_LEAST_WEIGHT_BITS = 12  # fewer than this, and a layer takes a 64-bit accumulator instead
_FILTER_SPREAD_BITS = 12  # how many more fraction bits a filter may have than its layer's largest


def fraction_bits(magnitude: float, bits: int) -> int:
    """The largest Q for which `magnitude * 2**Q` rounds into a signed integer of `bits`."""
    return bits - 1 - math.frexp(max(magnitude, 2.0**-64) * (1 + 2.0 ** (1 - bits)))[1]


@dataclass(frozen=True)
class Precision:
    """`q` is the fraction bits of every value and weight, and `layer_q` those of single layers, by
    name; without them, each gets as many as its range allows."""

    q: int | None = None
    layer_q: Mapping[str, int] = field(default_factory=dict)
    magnitudes: Mapping[str, float] = field(default_factory=dict)  # seen in calibration, by name
    wide: bool = False  # keep 32 bits even where calibration gives a range
    # With none, rescales have full precision and keep each quantizer's own tie rule.
    tolerance: float | None = None
    accumulator: int | None = None

    def chosen_q(self, node: Node) -> int | None:
        return self.layer_q.get(node.name, self.q)

    def grid(self, node: Node, magnitude: float, *, is_tight: bool = False) -> Grid:
        """The format of `node`, which never exceeds `magnitude`; `is_tight` if it can reach it."""
        if (seen := self.magnitudes.get(node.name)) is not None and not self.wide:
            magnitude, is_tight = min(magnitude, HEADROOM * seen or 1.0), True
        if (q := self.chosen_q(node)) is not None:
            dtype = I16 if fraction_bits(magnitude, 16) >= q else I32
        elif is_tight:
            dtype, q = I16, fraction_bits(magnitude, 16)
        else:
            least = min(LEAST_FRACTION_BITS, fraction_bits(HEADROOM * (seen or 0), 32))
            dtype, q = I32, max(fraction_bits(magnitude, 32), least)
        return Grid(dtype, np.asarray(2.0**-q))

    def weight_steps(self, layer: Node, weights: Array, input_magnitude: int) -> Floats:
        """The step of each filter of float `weights`, whose inputs are integers up to a size."""
        filters = np.abs(weights).reshape(len(weights), -1)
        if not np.isfinite(filters).all():
            raise UnsupportedError(f"{layer} has a weight that is infinite")
        largest = float(filters.max())
        if (q := self.chosen_q(layer)) is not None:
            if fraction_bits(largest, 32) < q:
                raise UnsupportedError(
                    f"{layer} has a weight of {largest:g}, which needs more than 32 bits at q={q}; "
                    f"use q={fraction_bits(largest, 32)} or less"
                )
            return np.full(len(weights), 2.0**-q)
        peaks = np.maximum(filters.max(1), max(largest, 2.0**-64) * 2.0**-_FILTER_SPREAD_BITS)
        by_type = 15 - np.frexp(peaks * (1 + 2.0**-15))[1]
        # A quarter of the accumulator is left for the bias and for rounding.
        sums = np.maximum(filters.sum(1), peaks) * max(input_magnitude, 1) / 0.75
        by_sum = 31 - np.frexp(sums)[1]
        if (by_type - by_sum).max() > 16 - _LEAST_WEIGHT_BITS:
            by_sum += 32
        return np.asarray(2.0 ** -np.minimum(by_type, by_sum))
