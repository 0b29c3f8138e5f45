"""Data as passes see it: batches that fit the graph's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qir.data.reading import Reading
from qir.ir import Array, Bools, Ints


class Batch(NamedTuple):
    x: dict[str, Array]  # by input name: finite float32, [samples, *input shape]
    y: Array | None


class Dataset:
    """Samples that can be read any number of times, in any order, a few at a time."""

    labelled: bool
    # For a model with state: each sample's time. It counts up by one within a recording, and
    # leaves a gap between two.
    steps: Ints | None = None
    # The options that its files were read with, and what the files themselves settled.
    reading: Reading | None = None
    scenes: Ints | None = None  # a number for each sample, which its near copies share

    @property
    def novel(self) -> Bools:
        """Which samples do not nearly repeat an earlier one."""
        if self.scenes is None:
            return np.ones(len(self), bool)
        return np.isin(np.arange(len(self)), np.unique(self.scenes, return_index=True)[1])

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, indices: Ints) -> Batch:
        raise NotImplementedError

    def element_type(self, name: str) -> np.dtype[Any]:
        """The type that an input's samples had before they were made float32."""
        return np.dtype(np.float32)

    def number(self, index: int) -> int:
        """Where a sample stands in the data that the user gave, for messages."""
        return index

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.read(np.arange(start, min(start + size, len(self))))

    def subset(self, indices: Sequence[int] | Ints) -> Dataset:
        return _Subset(self, np.asarray(indices, np.int64))


class _Subset(Dataset):
    def __init__(self, whole: Dataset, indices: Ints) -> None:
        self._whole, self._indices, self.labelled = whole, indices, whole.labelled
        if whole.steps is not None:
            self.steps = whole.steps[indices]
        if whole.scenes is not None:
            self.scenes = whole.scenes[indices]

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, indices: Ints) -> Batch:
        return self._whole.read(self._indices[indices])

    def element_type(self, name: str) -> np.dtype[Any]:
        return self._whole.element_type(name)

    def number(self, index: int) -> int:
        return self._whole.number(int(self._indices[index]))


class Joined(Dataset):
    """One data set after another. As `recordings`, each is steps in time that begin at a reset."""

    def __init__(self, parts: Sequence[Dataset], *, recordings: bool) -> None:
        self._parts, self._ends = parts, np.cumsum([len(part) for part in parts])
        self.labelled = all(part.labelled for part in parts)
        self.reading = parts[0].reading
        if recordings:
            each = [np.arange(len(x)) if x.steps is None else x.steps for x in parts]
            starts = np.cumsum([0, *(steps[-1] + 2 for steps in each[:-1])])
            self.steps = np.concatenate(list(map(np.add, each, starts)))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def read(self, indices: Ints) -> Batch:
        owners = np.searchsorted(self._ends, indices, "right")
        batches = [
            self._parts[i].read(indices[owners == i] - self._ends[i] + len(self._parts[i]))
            for i in np.unique(owners)
        ]
        order = np.argsort(np.argsort(owners, kind="stable"))
        x = {name: np.concatenate([b.x[name] for b in batches])[order] for name in batches[0].x}
        ys = [batch.y for batch in batches if batch.y is not None]
        return Batch(x, np.concatenate(ys)[order] if self.labelled else None)

    def element_type(self, name: str) -> np.dtype[Any]:
        return np.result_type(*{part.element_type(name) for part in self._parts})
