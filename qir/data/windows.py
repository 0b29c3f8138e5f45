"""Recordings, which are rows over time, cut into the windows that a model takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qir.data.dataset import Batch, Dataset
from qir.ir import Array, Ints, Node


@dataclass(frozen=True)
class Window:
    """How `length` rows of a recording make one sample."""

    length: int
    time_last: bool = False  # the sample is [columns, time], as PyTorch has it

    @staticmethod
    def fitting(node: Node, columns: int, hop: int | None = None) -> Window | None:
        """The window that fills input `node` from rows of `columns` values, if any does."""
        axes, size = [length for length in node.shape if length > 1], node.type.size
        if size == columns or axes[-1:] == [columns]:
            return Window(size // columns)
        if axes[:1] == [columns]:
            return Window(size // columns, time_last=True)
        # A flat input may hold several rows, one after the other. Unless the user speaks of a hop,
        # it is more likely that some columns are missing.
        is_flat = len(axes) == 1 and size % columns == 0 and (columns == 1 or hop is not None)
        return Window(size // columns) if is_flat else None


class WindowedDataset(Dataset):
    """The windows of some recordings, in order. None spans two, and leftover rows are dropped."""

    def __init__(
        self, node: Node, window: Window, hop: int | None, lengths: Sequence[int], y: Ints | None
    ) -> None:
        self._node, self.window, self._y = node, window, y
        self.hop = hop or window.length
        self.counts = np.maximum(np.subtract(lengths, window.length), 0) // self.hop + 1
        self._firsts = np.cumsum(self.counts) - self.counts
        self.labelled = y is not None

    def windows(self, recording: int, starts: Ints) -> Array:
        """[starts, time, columns] of one recording."""
        raise NotImplementedError

    def __len__(self) -> int:
        return int(self.counts.sum())

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """The recording of each sample, and the row at which its window starts."""
        recordings = np.searchsorted(self._firsts, indices, "right") - 1
        return recordings, (indices - self._firsts[recordings]) * self.hop

    def read(self, indices: Ints) -> Batch:
        recordings, starts = self.locate(indices)
        x = np.empty((len(indices), *self._node.shape), np.float32)
        for recording in np.unique(recordings):
            windows = self.windows(int(recording), starts[own := recordings == recording])
            arranged = windows.swapaxes(1, 2) if self.window.time_last else windows
            x[own] = arranged.reshape(-1, *self._node.shape)
        return Batch({self._node.name: x}, None if self._y is None else self._y[recordings])
