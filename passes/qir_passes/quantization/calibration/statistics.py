"""Streaming statistics of float activations. Memory does not grow with the number of samples."""

from collections.abc import Sequence

import numpy as np

from qir.ir import Array, Bools, Floats
from qir.quantization import Observed

_SMALL = 4096  # elements
_KEPT = 6  # extents: enough to tell how quickly a tail thins out


class Statistics:
    """Accumulates the mean sample, and each channel's variance and extents. A last column holds
    the extents of the whole tensor."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._channels = shape[-1] if shape else 1
        self._rows = shape[0] if len(shape) > 2 else 1
        self._size = int(np.prod(shape))
        self._samples = self._distinct = 0
        # Small tensors, such as readings, can have an offset that float32 would lose them in.
        self._total: Array = np.zeros(shape, np.float64 if self._size <= _SMALL else np.float32)
        self._squares = np.zeros(self._channels)
        self._top = np.zeros((0, 2, self._channels + 1), np.float32)  # the largest, rising

    def add(self, x: Array, novel: Bools | slice = slice(None)) -> int | None:
        """Returns the number of a sample that is not finite, if there is one. Samples that are not
        `novel` can extend a range, but say nothing of its tail."""
        extents = np.empty((len(x), 2, self._channels + 1), np.float32)
        # Down the rows first: long contiguous runs are what NumPy reduces quickly.
        rows = x.reshape(len(x), self._rows, -1)
        for side, extreme in enumerate((np.minimum, np.maximum)):
            columns = extreme.reduce(rows, 1).reshape(len(x), -1, self._channels)
            extents[:, side, :-1] = extreme.reduce(columns, 1, initial=0)
        np.abs(extents, out=extents)
        extents[..., -1] = extents[..., :-1].max(-1)
        if not (finite := np.isfinite(extents[..., -1]).all(1)).all():
            return self._samples + int(finite.argmin())
        self._samples += len(x)
        x = x.astype(self._total.dtype, copy=False)
        flat = x.reshape(len(x) * self._rows, -1)
        self._squares += np.einsum("ij,ij->j", flat, flat).reshape(-1, self._channels).sum(0)
        self._total += x.sum(0) if len(x) > 1 else x[0]
        self._distinct += len(extents[novel])
        self._top = np.sort(np.concatenate([self._top, extents[novel]]), 0)[-_KEPT:]
        np.maximum(self._top[-1], extents.max(0), out=self._top[-1])
        return None

    @property
    def mean(self) -> Array:
        return self._total / self._samples

    @property
    def variance(self) -> Floats:
        """Of each channel."""
        squares = self._squares * self._channels / (self._samples * self._size)
        variance = squares - self.mean.reshape(-1, self._channels).mean(0, dtype=float) ** 2
        # What is lost in the float32 of the values themselves is no signal.
        return np.asarray(np.where(variance > 1e-13 * squares, variance, 0))

    def magnitude(self, per_channel: bool) -> Floats:
        return self.observed(per_channel, np.ones(self._channels)).magnitude

    def observed(self, per_channel: bool, gain: Floats) -> Observed:
        groups = slice(-1) if per_channel else slice(-1, None)
        extents = self._top[::-1, :, groups].astype(np.float64)
        elements, gain = self._size // extents.shape[2], gain if per_channel else np.ones(1)
        return Observed(self._distinct, elements, extents, extents[0].max(0), gain)


def count_into(counts: Floats, x: Array, magnitude: Floats, gain: Floats | None) -> None:
    """Add `x` to a histogram, [groups, bins + 1], whose spare bin takes the zeros. With
    a `gain`, each element counts for that of its channel."""
    weights = None if gain is None else np.broadcast_to(gain, x.shape).ravel()
    groups, bins = counts.shape[0], counts.shape[1] - 1
    x = x.reshape(-1, groups)
    position = x * (bins / 2 / np.maximum(magnitude, 1e-30)).astype(np.float32)
    position += bins // 2
    index = np.clip(position, 0, bins - 1, out=position).astype(np.intp)
    index[x == 0] = bins
    index += np.arange(groups) * (bins + 1)
    counts += np.bincount(index.ravel(), weights, counts.size).reshape(counts.shape)
