"""Calibrators: the ways to choose an activation's range from its statistics."""

from dataclasses import dataclass

import numpy as np

from qir.errors import PipelineError
from qir.ir import Floats
from qir.quantization import Calibrator, Observed
from qir_passes.quantization.scheme import option

Range = tuple[Floats, Floats]

_USUAL_HILL = 0.33  # up to which a few loud samples explain a tail
_MOST_MARGIN = 2  # times the farthest that any channel was seen to reach
_WIDE_MARGINS = 3, 16  # the least and the most that a wide tensor gets, times what was seen
_WIDE_TAIL = 3  # a Pareto tail reaches exp(3 * index) times as far in twenty times the samples
_CLIPPED = 3  # what a clipped peak costs, in elements, since its neighbours clip too


@dataclass(frozen=True)
class MinMax(Calibrator):
    """The least and the greatest value seen."""

    name = "minmax"

    def range(self, seen: Observed, levels: int) -> Range:
        return seen.lo, seen.hi


@dataclass(frozen=True)
class Holdout(Calibrator):
    """The extremes seen, plus the margin that gives unseen samples the least expected error."""

    name = "holdout"

    def range(self, seen: Observed, levels: int) -> Range:
        largest = seen.extents[0]
        if levels > 2**12:  # with levels to spare, clipping is the only danger
            room = np.clip(np.exp(_WIDE_TAIL * seen.tail_index.max()), *_WIDE_MARGINS)
            reach = room * np.maximum(largest, _dormant_reach(seen)).max(0)
            return -reach, reach
        weight = _tail_weight(seen)
        tail = _tail_length(seen, weight)
        # An unseen sample passes the largest by m with a chance of exp(-m / tail) / samples. At
        # this margin, more range would cost as much in rounding as it would save in clipping.
        span = np.maximum((largest + tail).sum(0), 1e-300)
        odds = _CLIPPED * 12 * levels**2 * tail / (seen.samples * seen.elements * span)
        # A heavy tail lengthens on the way out, as a generalized Pareto distribution's does.
        lengths = np.log1p(odds)
        extent = largest + tail * np.minimum(np.expm1(weight * lengths) / weight, 1.5 * lengths)
        extent = np.maximum(extent, _dormant_reach(seen))
        # A handful of unlike samples suggest a tail far longer than any that they show.
        extent = np.minimum(extent, _MOST_MARGIN * largest.max(1, keepdims=True))
        return -extent[0], extent[1]


def _dormant_reach(seen: Observed) -> Floats:
    """A channel that fired on hardly any sample says nothing of how far it can go. It is given what
    is usual for its gain, which costs little: while it rests at zero, it has no rounding error."""
    largest, least_kept = seen.extents[0], seen.extents[-1]
    dormant = 1 - np.divide(least_kept, largest, np.zeros_like(largest), where=largest > 0)
    usual = _usual(largest, seen.gain, 2)
    return np.asarray(np.clip(2 * dormant.min(0) - 1, 0, 1) * usual)


def _usual(lengths: Floats, gain: Floats, spare: float = 1) -> Floats:
    """The mean of `lengths` over the channels, but less for a channel whose noise matters more."""
    weight = np.sqrt(np.maximum(gain, 1e-300))
    by_gain = spare * (lengths * weight).mean(1, keepdims=True) / weight
    return np.asarray(np.minimum(by_gain, lengths.mean(1, keepdims=True)))


def _tail_weight(seen: Observed) -> Floats:
    """How much heavier than an exponential one each side's tail is: near 0 for most tensors, and
    large for sparse features that fire on few samples. Hill's estimate, less what is usual."""
    totals = np.maximum(seen.extents.sum(2, keepdims=True), 1e-300)
    hill = np.log(totals[:-1] / totals[-1]).mean(0) if len(totals) > 1 else np.zeros((2, 1))
    return np.asarray(np.clip(hill - _USUAL_HILL, 1e-3, 0.25))


def _tail_length(seen: Observed, heaviness: Floats) -> Floats:
    """The scale of an exponential tail, from how far the farthest samples, held out, would have
    passed the rest. So few samples are a rough guide, so the channels pool them."""
    largest, count = seen.extents[0], len(seen.extents) - 1
    own = (seen.extents[:-1] - seen.extents[-1]).mean(0) if count else largest / 4
    share = own.sum(1, keepdims=True) / np.maximum(largest.sum(1, keepdims=True), 1e-300)
    tail = (own + share * largest) / 2
    # A channel that has hardly been active may yet be, and then as much as is usual for its gain.
    return np.asarray(np.maximum(tail, (0.15 + 10 * heaviness) * _usual(tail, seen.gain)))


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
        full = seen.extents[0] / np.maximum(seen.magnitude, 1e-30)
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

    def range(self, seen: Observed, levels: int) -> Range:
        lo, hi = super().range(seen, levels)
        if levels < 2**7:
            return lo, hi
        # Where hardly anything seen is worth clipping, what is unseen needs room.
        below, above = Holdout().range(seen, levels)
        return np.where(lo <= 0.8 * seen.lo, below, lo), np.where(hi >= 0.8 * seen.hi, above, hi)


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
        # Spikes, from flat backgrounds and saturation, would favour whichever grid isolates them.
        around = np.pad(magnitudes, ((2, 2), (0, 0)), "reflect")
        usual = np.median(np.lib.stride_tricks.sliding_window_view(around, 5, 0), -1)
        spikes = np.maximum(magnitudes - usual - 3 * np.sqrt(usual + 1), 0)
        spikes[-1] = 0  # clipping what saturates is a loss all the same
        magnitudes = magnitudes - spikes
        levels = levels // 2 if seen.extents[0].any(1).all() else levels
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
