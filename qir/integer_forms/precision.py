"""The fixed-point formats of whatever has no quantizer of its own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qir.errors import UnsupportedError
from qir.integer_forms.ranges import Ranges
from qir.integer_forms.scaling import Grid
from qir.ir import Array, DType, Floats, Node
from qir.ir.evaluate import constant_reals

I16 = DType.integer(16, signed=True)

WIDE_BITS = 47  # of a value that 32 cannot serve; it leaves a multiplier 15 bits of 62
HEADROOM = 2  # of a 16-bit value, over the largest magnitude that calibration saw
# The room of a wider value over the largest magnitude found, where no useful range is proven.
LEAST_HEADROOM, _AMPLE_HEADROOM = 2**3, 2**11
# The bits that a value should have at its usual peak: to spare, enough, and the least accepted.
_AMPLE_BITS, _ENOUGH_BITS, _LEAST_BITS = 20, 16, 11
_NEGLIGIBLE_LOSS = 4  # a step this many times that of the integers that it rounds loses nothing
_LEAST_WEIGHT_BITS = 12  # fewer than this, and a layer takes a 64-bit accumulator instead
_FILTER_SPREAD_BITS = 12  # how many more fraction bits a filter may have than its layer's largest


def fraction_bits(magnitude: float, bits: int) -> int:
    """The largest Q for which `magnitude * 2**Q` rounds into a signed integer of `bits`."""
    magnitude = min(max(magnitude, 2.0**-64), 2.0**128)  # float32 ends there
    return bits - 1 - math.frexp(magnitude * (1 + 2.0 ** (1 - bits)))[1]


def fixed_point(magnitude: float, bits: int) -> Grid:
    """The finest signed format of `bits` that holds `magnitude`."""
    return Grid(
        DType.integer(bits, signed=True), np.asarray(2.0 ** -fraction_bits(magnitude, bits))
    )


@dataclass(frozen=True)
class Precision:
    """`q` is the fraction bits of every value and weight, and `layer_q` those of single layers, by
    name; without them, each gets as many as its range allows."""

    ranges: Ranges
    q: int | None = None
    layer_q: Mapping[str, int] = field(default_factory=dict)
    narrow: bool = False  # give 16 bits to the values whose range calibration shows
    # With none, rescales have full precision and keep each quantizer's own tie rule.
    tolerance: float | None = None
    accumulator: int | None = None
    shuffles: bool = True  # as the target has it

    def chosen_q(self, node: Node) -> int | None:
        return self.layer_q.get(node.name, self.q)

    def grid(
        self,
        node: Node,
        proven: float,
        widths: Sequence[int] = (32, WIDE_BITS),
        resolution: float = 0.0,
        *,
        headroom: float | None = None,
    ) -> Grid:
        """The format of `node`, which never exceeds `proven`, in the first of `widths` that is
        precise enough. `resolution` is the step of the integers that it is computed from. A
        value that is given a `headroom` has no more than that, and is never narrow."""
        if self.narrow and not headroom:
            proven = min(proven, HEADROOM * self.ranges[node].greatest or 1.0)
            if self.chosen_q(node) is None:
                return fixed_point(proven, 16)
        if (q := self.chosen_q(node)) is not None:
            return self._with_chosen_q(node, proven, q, widths[-1])
        if (grid := fixed_point(proven, widths[0])).step <= _NEGLIGIBLE_LOSS * resolution:
            return grid

        usual, greatest = self.ranges[node]
        if not greatest:  # the samples say nothing of it
            return fixed_point(proven, widths[-1])
        usual = min(usual or greatest, proven)
        ample = headroom or _AMPLE_HEADROOM
        for bits in widths:
            # Spare bits go to precision until that is ample, and then to headroom.
            room = max(LEAST_HEADROOM * greatest, usual * 2.0 ** (bits - 1 - _AMPLE_BITS))
            magnitude = proven if bits <= 16 else min(proven, room, ample * greatest)
            grid = fixed_point(magnitude, bits)
            needed = _LEAST_BITS if bits in (16, widths[-1]) else _ENOUGH_BITS
            if usual >= grid.step * 2**needed:
                return grid
        raise UnsupportedError(
            f"{node} is near {usual:.3g} for some inputs and can pass {min(proven, greatest):.3g} "
            f"for others, which {bits} bits cannot span; give sample inputs with --calib, or a "
            "narrower --input-range"
        )

    def constant_grid(self, node: Node, magnitude: float) -> Grid:
        q = self.chosen_q(node)
        if q is None:
            return fixed_point(magnitude, 16)
        bits = max(q + 16 - fraction_bits(magnitude, 16), 16)
        return Grid(DType.integer(min(bits, 64), signed=True), np.asarray(2.0**-q))

    def _with_chosen_q(self, node: Node, proven: float, q: int, widest: int) -> Grid:
        if fraction_bits(proven, 32) < q:
            proven = min(proven, LEAST_HEADROOM * self.ranges[node].greatest)
        for bits in (16, min(32, widest), widest):
            if fraction_bits(proven, bits) >= q:
                return Grid(DType.integer(bits, signed=True), np.asarray(2.0**-q))
        raise UnsupportedError(
            f"{node} needs room for {proven:.3g}, which is more than {widest} bits at q={q}; use "
            f"q={fraction_bits(proven, widest)} or less, or narrow its range with --calib"
        )

    @staticmethod
    def widest_operand(layer: Node) -> int:
        """The bits that a layer's input may have, if 64 are to hold its sums and fine weights."""
        filters = np.abs(constant_reals(layer.inputs[1])).reshape(layer.type.channels, -1)
        with np.errstate(invalid="ignore"):
            terms = np.nan_to_num(filters.sum(1) / filters.max(1)).max()
        weights = layer.inputs[1]
        bits = _LEAST_WEIGHT_BITS if weights.is_float else weights.bounds.signed_bits
        return min(max(63 - bits - math.frexp(terms)[1], 32), WIDE_BITS)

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
