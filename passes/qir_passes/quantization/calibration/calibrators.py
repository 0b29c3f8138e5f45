"""Calibrators: the ways to choose an activation's range from its statistics."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qir.errors import PipelineError
from qir.ir import Floats
from qir.plugins.components import Component
from qir_passes.quantization.calibration.statistics import Observed
from qir_passes.quantization.scheme import option

Range = tuple[Floats, Floats]


@dataclass(frozen=True)
class Calibrator(Component):
    """The base of calibrators, which plugins provide through the `qir_calibrators` hook."""

    bins: ClassVar[int] = 0  # of the histogram that it needs, if any; channels get an eighth
    # Whether, in the histogram of a whole tensor, an element counts for its channel's noise gain.
    weighs_channels: ClassVar[bool] = False

    def range(self, seen: Observed, levels: int) -> Range:
        """The least and greatest real, for each group, that `levels` integers should span."""
        raise NotImplementedError


@dataclass(frozen=True)
class MinMax(Calibrator):
    """The least and the greatest value seen."""

    name = "minmax"

    def range(self, seen: Observed, levels: int) -> Range:
        return seen.lo, seen.hi


@dataclass(frozen=True)
class Holdout(Calibrator):
    """The extremes seen, plus the margin that would have served best for an unseen sample."""

    name = "holdout"

    def range(self, seen: Observed, levels: int) -> Range:
        if levels > 2**10:  # with levels to spare, clipping is the only danger
            extent = 2 * seen.largest if levels <= 2**12 else np.tile(3 * seen.magnitude, (2, 1))
            return -extent[0], extent[1]
        # A candidate is `own * (the channel's extent) + shared * (the tensor's)`. Had the
        # sample with the largest extent been left out, the runner-up would have set the range.
        own = np.array([1, 1.05, 1.1, 1.2, 1.35, 1.5])[:, None, None, None]
        shared = np.array([0.01, 0.03, 0.07, 0.15, 0.3, 0.6])[:, None, None]
        typical = np.quantile(seen.largest, 0.9, axis=1, keepdims=True)
        typical = np.where(typical > 0, typical, seen.largest.max(1, keepdims=True))
        left_out = own * seen.runner_up + shared * typical
        clipping = np.square(np.maximum(seen.largest - left_out, 0)).sum(2) / seen.samples
        rounding = np.square(left_out.sum(2) / (levels - 1)) / 12 * seen.elements
        loss = (rounding + _CLIPPED * clipping) @ seen.gain
        i, j = np.unravel_index(loss.argmin(), loss.shape)
        extent = own[i, 0] * seen.largest + shared[j] * typical
        return -extent[0], extent[1]


# What one clipped peak costs, in elements: its neighbours clip too, and all in one direction.
_CLIPPED = 4.0


@dataclass(frozen=True)
class Percentile(Calibrator):
    """Leave out the rarest values at each end."""

    name = "percentile"
    bins = 4096

    percent: float = option(99.999, "the share of values, above 50, that each end keeps")

    def __post_init__(self) -> None:
        if not 50 < self.percent <= 100:
            raise PipelineError(f"percent must be above 50 and at most 100, not {self.percent}")

    def range(self, seen: Observed, levels: int) -> Range:
        assert seen.histogram is not None
        spare = seen.samples * seen.elements * (1 - self.percent / 100)
        half = len(seen.histogram) // 2
        extents = []
        for inwards in (seen.histogram[:half], seen.histogram[half:][::-1]):
            dropped = (inwards.cumsum(0) <= spare).sum(0)
            extents.append(seen.magnitude * (1 - dropped / half))
        return np.maximum(-extents[0], seen.lo), np.minimum(extents[1], seen.hi)


@dataclass(frozen=True)
class SquaredError(Calibrator):
    """The range with the least squared error, from rounding and clipping together."""

    name = "mse"
    bins = 2048

    def range(self, seen: Observed, levels: int) -> Range:
        assert seen.histogram is not None
        edges = np.linspace(-1, 1, len(seen.histogram) + 1)
        used = np.flatnonzero(seen.histogram.any(1))
        if not used.size:
            return seen.lo, seen.hi
        counts, edges = seen.histogram[used[0] : used[-1] + 1], edges[used[0] : used[-1] + 2, None]
        full = seen.largest / np.maximum(seen.magnitude, 1e-30)
        best, least = full, np.full(len(seen.gain), np.inf)
        two_sided = full.any(1).all()
        # Shrink both ends together, and then each on its own.
        rounds = [
            ((1, 1), np.geomspace(1, 0.1, 28) if len(seen.gain) > 1 else np.geomspace(1, 0.02, 80))
        ]
        rounds += [(side, np.geomspace(1.25, 0.8, 6)) for side in ((1, 0), (0, 1)) if two_sided]
        for side, factors in rounds:
            start = best
            for factor in factors:
                extent = np.minimum(start * factor ** np.array(side)[:, None], full)
                error = _squared_error(counts, edges, extent, levels)
                best, least = np.where(error < least, extent, best), np.minimum(error, least)
        return -best[0] * seen.magnitude, best[1] * seen.magnitude


@dataclass(frozen=True)
class WeightedError(SquaredError):
    """As `mse`, but channels that share a step count as much as the next layers make of them."""

    name = "weighted"
    weighs_channels = True


def _squared_error(counts: Floats, edges: Floats, extent: Floats, levels: int) -> Floats:
    """Up to a constant factor, for values spread evenly within each bin."""
    step = np.maximum(extent.sum(0), 1e-9) / (levels - 1)
    zero, position = np.rint(extent[0] / step), edges / step
    level = np.clip(np.rint(position), -zero, levels - 1 - zero)
    off = position - level
    integral = level / 12 + off * off * off / 3
    return np.asarray((counts * np.diff(integral, axis=0)).sum(0) * step**3)


@dataclass(frozen=True)
class KlDivergence(Calibrator):
    """The threshold on magnitudes whose quantized distribution is nearest to the real one."""

    name = "kl"
    bins = 4096

    def range(self, seen: Observed, levels: int) -> Range:
        assert seen.histogram is not None
        half = len(seen.histogram) // 2
        magnitudes = seen.histogram[half:] + seen.histogram[:half][::-1]
        levels = levels // 2 if seen.largest.any(1).all() else levels
        # Under an eighth of the range, a few spikes match themselves and nothing else is left.
        fewest = min(max(levels, half // 8), half)
        ends = np.unique(np.linspace(fewest, half, 113).astype(int))[::-1]
        divergences = [_divergence(magnitudes, end, min(levels, end)) for end in ends]
        threshold = seen.magnitude * ends[np.argmin(divergences, 0)] / half
        return np.maximum(-threshold, seen.lo), np.minimum(threshold, seen.hi)


def _divergence(counts: Floats, end: int, levels: int) -> Floats:
    """Between the distribution clipped at bin `end`, and its kept bins merged into `levels`."""
    kept = counts[:end]
    real = kept.copy()
    real[-1] += counts[end:].sum(0)
    starts = np.arange(levels) * end // levels
    filled = np.maximum(np.add.reduceat(real > 0, starts, dtype=np.int64), 1)
    merged = np.repeat(np.add.reduceat(kept, starts) / filled, np.diff(starts, append=end), 0)
    # Both are shares of all the values, so that what is clipped counts as lost.
    total = np.maximum(real.sum(0), 1)
    ratio = np.where(real > 0, real / np.maximum(merged, 1e-4), 1)
    return np.asarray((real * np.log(ratio)).sum(0) / total)


CALIBRATORS = (Holdout, MinMax, Percentile, SquaredError, WeightedError, KlDivergence)
