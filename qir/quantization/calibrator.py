"""The base of calibrators, and the statistics that they choose a range from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from qir.ir import Floats
from qir.pipeline.components import Component


@dataclass(frozen=True)
class Observed:
    """What a calibrator knows of a tensor. The last axis of each array is the *group*: there is
    one for each channel, or one in all for a step per tensor.

    An *extent* is how far one sample reaches from zero: downwards in row 0, upwards in row 1.
    """

    samples: int
    elements: int  # in one group of one sample
    extents: Floats  # [up to 6, 2, groups]: those of the samples that reach farthest, falling
    magnitude: Floats  # [groups]: the greatest absolute value
    gain: Floats  # [groups]: how much the power of noise in each group matters
    # [bins, groups], for a calibrator that asks: equal bins from -magnitude to magnitude, which
    # leave out exact zeros, since every grid holds those.
    histogram: Floats | None = None

    @property
    def lo(self) -> Floats:
        return np.asarray(-self.extents[0, 0])

    @property
    def hi(self) -> Floats:
        return np.asarray(self.extents[0, 1])

    @property
    def tail_index(self) -> Floats:
        """Hill's estimate for each side, [2, 1], over all groups: near 0 for a light tail, and
        large for sparse features that fire on few samples. It is 0 if too few reach that side."""
        totals = self.extents.sum(2, keepdims=True)
        ratios = np.divide(totals[:-1], totals[-1], np.ones_like(totals[1:]), where=totals[-1] > 0)
        return np.asarray(np.log(ratios).sum(0) / max(len(ratios), 1))

    def within(self, lo: float, hi: float) -> Observed:
        """Without what lies outside these limits, where clipping costs nothing."""
        most = np.maximum([[-lo], [hi]], 0)
        histogram = self.histogram
        if histogram is not None:
            edges = np.linspace(-1, 1, len(histogram) + 1)[:, None] * self.magnitude
            histogram = histogram * ((edges[1:] >= lo) & (edges[:-1] <= hi))
        return replace(self, extents=np.minimum(self.extents, most), histogram=histogram)


@dataclass(frozen=True)
class Calibrator(Component):
    """The base of calibrators, which plugins provide through the `qir_calibrators` hook."""

    bins: ClassVar[int] = 0  # of the histogram that it needs, if any; channels get an eighth
    # Whether, in the histogram of a whole tensor, an element counts for its channel's noise gain.
    weighs_channels: ClassVar[bool] = False

    def range(self, seen: Observed, levels: int) -> tuple[Floats, Floats]:
        """The least and greatest real, for each group, that `levels` integers should span."""
        raise NotImplementedError
