"""What batches show of one tensor that a program stores."""

from dataclasses import dataclass

import numpy as np

from qir.accuracy.comparison import Comparison, limits, power
from qir.accuracy.quantities import sqnr
from qir.ir import Array, Node

BINS = 32


@dataclass(frozen=True)
class Fidelity:
    """The values and the errors of one stored tensor."""

    histogram: list[int]  # of stored values, from the least that the type holds to the greatest
    contribution: list[float]  # each channel's share of the tensor's peak magnitudes
    own_sqnr: float | None = None  # against the source's layers, given the program's own inputs
    cumulative_sqnr: float | None = None
    clipped: float | None = None  # percent of values beyond the range
    error_share: float | None = None  # percent of the outputs' error
    cause: str | None = None  # the kind that makes most of that


class Tally:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._histogram: Array | int = 0
        self._peaks, self._lo, self._hi = np.zeros((3, node.type.channels))
        self._own, self._cumulative = np.zeros((2, 2))  # each a signal's power and its noise's
        self._compared = self._clipped = 0
        self.overshoot = 1.0  # how many times its range the tensor's ideal reached

    def add(self, batch: Comparison) -> None:
        node = self._node
        x = batch.ours.reals(node)
        self._histogram = self._histogram + _histogram(node, batch.ours.values[node])
        self._peaks += np.nan_to_num(np.abs(x)).reshape(len(x), -1, len(self._peaks)).max(1).sum(0)
        if (ideal := batch.ideal.get(node)) is None:
            return
        for total, wanted in ((self._own, ideal), (self._cumulative, batch.truth(node))):
            total += power(wanted), power(x - wanted)
        rows = ideal.reshape(-1, node.type.channels)
        self._lo, self._hi = np.minimum(self._lo, rows.min(0)), np.maximum(self._hi, rows.max(0))
        self._compared += ideal.size
        if not node.is_float:
            self._clipped += int(np.count_nonzero(batch.is_clipped(node)))
            lo, hi = limits(node)
            reach = np.maximum(np.maximum(-lo, hi), node.type.step)
            beyond = np.maximum(lo - ideal, ideal - hi) / reach
            self.overshoot = max(self.overshoot, 1 + float(beyond.max()))

    @property
    def signal(self) -> float:
        return float(self._own[0])

    @property
    def unlikeness(self) -> float:
        """How many times less power the tensor's step would have, with one for each channel."""
        spans = self._hi - self._lo
        if self._node.type.step.ndim or not spans.any():
            return 1.0
        return float(np.exp(2 * np.log(spans.max() / spans[spans > 0]).mean()))

    def fidelity(self, error_share: float, cause: str | None) -> Fidelity:
        histogram = np.ravel(self._histogram).tolist()
        contribution = (self._peaks / (self._peaks.sum() or 1)).tolist()
        if not self._compared:
            return Fidelity(histogram, contribution)
        own, cumulative = (sqnr(*total.tolist()) for total in (self._own, self._cumulative))
        clipped = None if self._node.is_float else 100 * self._clipped / self._compared
        return Fidelity(histogram, contribution, own, cumulative, clipped, error_share, cause)


def _histogram(node: Node, values: Array) -> Array:
    if node.is_float:
        return np.histogram(values[np.isfinite(values)].astype(np.float64), BINS)[0]
    dtype = node.type.dtype
    levels = dtype.hi - dtype.lo + 1
    bins = min(BINS, 2**dtype.bits)
    places = (node.type.stored(values).ravel().astype(np.float64) - dtype.lo) * (bins / levels)
    return np.bincount(places.astype(np.intp).clip(0, bins - 1), minlength=bins)
