"""Data as passes see it: batches that fit the graph's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qir.ir import Array, Ints


class Batch(NamedTuple):
    x: dict[str, Array]  # by input name: finite float32, [samples, *input shape]
    y: Array | None


class Dataset:
    """Samples that can be read any number of times, in any order, a few at a time."""

    labelled: bool

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, indices: Ints) -> Batch:
        raise NotImplementedError

    def element_type(self, name: str) -> np.dtype[Any]:
        """The type that an input's samples had before they were made float32."""
        return np.dtype(np.float32)

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.read(np.arange(start, min(start + size, len(self))))

    def subset(self, indices: Sequence[int] | Ints) -> Dataset:
        return _Subset(self, np.asarray(indices, np.int64))


class _Subset(Dataset):
    def __init__(self, whole: Dataset, indices: Ints) -> None:
        self._whole, self._indices, self.labelled = whole, indices, whole.labelled

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, indices: Ints) -> Batch:
        return self._whole.read(self._indices[indices])

    def element_type(self, name: str) -> np.dtype[Any]:
        return self._whole.element_type(name)


class ArrayDataset(Dataset):
    def __init__(self, x: Mapping[str, Array], y: Array | None = None) -> None:
        self._x, self._y, self.labelled = x, y, y is not None

    def __len__(self) -> int:
        return len(next(iter(self._x.values())))

    def read(self, indices: Ints) -> Batch:
        x = {name: array[indices].astype(np.float32, copy=False) for name, array in self._x.items()}
        return Batch(x, None if self._y is None else self._y[indices])
