"""From the noise that a range implies: whether one step will do, and whether the width will."""

import numpy as np

from qir.ir import Floats
from qir_passes.quantization.calibration.statistics import Statistics
from qir_passes.quantization.grids import SMALLEST_STEP
from qir_passes.quantization.sites import WIDE_BITS, Site

AMPLE_BITS = 7  # with fewer, it pays to clip values that were seen

# Firmware wants one step for an input, so it gets that unless its noise grows this many times.
_ONE_STEP_NOISE = 16
# Signal to rounding noise, in dB, under which a tensor is widened. Gaussian values get about 38 in
# a byte; a wide tensor is wide so as to add much less noise than that.
_NARROW_DECIBELS, _WIDE_DECIBELS = 30, 45
_COLUMN_HEADROOM = 8  # a column of its own has bits to spare, and may have been quiet by chance
_HEAVY_TAIL = 0.5  # Hill's estimate, from which the variance is infinite


def with_fewest_steps(site: Site, ends: Floats, variance: Floats, gain: Floats) -> Floats:
    """The range of the whole tensor, unless its channels are too unlike to share a step."""
    whole = np.array([[ends.min()], [ends.max()]])
    if site.is_logged:
        gain = 1 / np.maximum(ends[1] - ends[0], SMALLEST_STEP) ** 2
    elif site.in_tail and site.bits >= WIDE_BITS:  # there are no weights to absorb steps
        if _decibels(site, whole, variance, gain) >= _WIDE_DECIBELS:
            return whole
        return np.asarray(np.clip(ends * _COLUMN_HEADROOM, *whole))
    shared, own = gain.sum() * np.ptp(whole) ** 2, (gain * (ends[1] - ends[0]) ** 2).sum()
    if shared <= _ONE_STEP_NOISE * own:
        return whole
    return np.asarray(np.clip(ends * _room(ends, gain), *whole)) if site.bits == 16 else ends


def _room(ends: Floats, gain: Floats) -> Floats:
    """More range for the channels whose rounding hardly counts, as for a band of a spectrum that
    happened to be quiet. Their noise rises half way, in dB, to that of the noisiest."""
    noise = gain * (ends[1] - ends[0]) ** 2
    return np.asarray(np.divide(noise.max(), noise, np.ones_like(noise), where=noise > 0) ** 0.25)


def is_too_narrow(site: Site, ends: Floats, statistics: Statistics, gain: Floats) -> bool:
    """Whether an offset, an outlier or a heavy tail leaves too few steps for the usual values."""
    variance = statistics.variance
    if site.in_stream:  # a norm makes much of the usual channels, however large a few others are
        variance = np.full_like(variance, np.median(variance))
    decibels = _decibels(site, ends, variance, gain)
    if site.bits >= 16:
        return decibels < _WIDE_DECIBELS
    # Between layers, noise may average out or be made up for: only measuring the program can tell.
    is_heavy = statistics.observed(False, gain).tail_index.max() > _HEAVY_TAIL
    return site.before_weights and bool(is_heavy or decibels < _NARROW_DECIBELS)


def _decibels(site: Site, ends: Floats, variance: Floats, gain: Floats) -> float:
    """Signal about the mean, over rounding noise. For an output, that of its worst column."""
    noise = np.broadcast_to(((ends[1] - ends[0]) / 2.0**site.bits) ** 2 / 12, variance.shape)
    if site.final and not site.logits:
        signal, noise = variance[variance > 0], noise[variance > 0]
    else:
        varies = gain * (variance > 0)
        signal, noise = np.array([varies @ variance]), np.array([varies @ noise])
    ratio = np.min(signal[noise > 0] / noise[noise > 0], initial=np.inf)
    return float(10 * np.log10(ratio))
