"""Data augmentation that knows nothing of what the data means.

A shift or a mirror image is taken for a natural change if the model's answer stays much the same.
So a photo is mirrored from left to right but not turned over, and a spectrogram slides in time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qir.data import Batch, Dataset
from qir.ir import Array, Graph, Ints, Node
from qir.quantization import spread
from qir_passes.quantization.distillation.teacher import Teacher

_SHORTEST_AXIS = 16
_REACH = 8  # a shift goes at most one such part of the way
_PROBES = 16  # samples
_MOST_CHANGE = 0.6  # of the answers' variance; another sample altogether would make it 2
_BLEND = 0.3  # the greatest share of another sample, where no move is natural


class Move(NamedTuple):
    axis: int  # of a sample
    mirrors: bool  # or else it shifts

    def apply(self, x: Array, amount: float) -> Array:
        """`amount` is from -1 to 1. What a shift uncovers is filled by reflection."""
        if self.mirrors:
            return np.flip(x, self.axis) if amount > 0 else x
        last = x.shape[self.axis] - 1
        places = np.abs(np.arange(last + 1) + round(amount * (last + 1) / _REACH))
        return np.asarray(x.take(last - np.abs(last - places), self.axis))


class Views(Dataset):
    """Each sample of `data` `count` times: as it is, and then changed at random by `moves`, or
    with none by blending. Only the input `name` changes."""

    labelled = False

    def __init__(self, data: Dataset, count: int, name: str | None, moves: Sequence[Move]) -> None:
        self._data, self._count, self._name, self._moves = data, count, name, moves
        if name is None:
            self.scenes = np.arange(len(self)) // count

    def __len__(self) -> int:
        return len(self._data) * self._count

    def read(self, indices: Ints) -> Batch:
        x = self._data.read(indices // self._count).x
        if self._name:
            views = map(self._view, x[self._name], indices)
            x = {**x, self._name: np.stack(list(views))}
        return Batch(x, None)

    def _view(self, x: Array, index: int) -> Array:
        if index % self._count == 0:
            return x
        random = np.random.default_rng(index)
        for move in self._moves:
            x = move.apply(x, random.uniform(-1, 1))
        if self._name and not self._moves:
            (other,) = self._data.read(random.integers(len(self._data), size=1)).x[self._name]
            x = x + np.float32(random.uniform(0, _BLEND)) * (other - x)
        return x


class Augmenter:
    """Finds the moves that suit a model. One with state or several inputs gets none, and integers,
    such as tokens, are never blended."""

    def __init__(self, graph: Graph, teacher: Teacher, data: Dataset) -> None:
        node, *others = graph.data_inputs
        is_alone = not (others or graph.state)
        self.moves = _natural_moves(node, teacher, data) if is_alone else []
        self._name = node.name if is_alone and (self.moves or node.is_float) else None

    def views(self, data: Dataset, count: int) -> Dataset:
        return Views(data, count, self._name, self.moves)


def _natural_moves(node: Node, teacher: Teacher, data: Dataset) -> list[Move]:
    probes = list(data.subset(spread(len(data), _PROBES)).batches(teacher.batch))
    before = teacher.answers(probes)

    def is_natural(move: Move) -> bool:
        moved = (np.stack([move.apply(x, 1) for x in batch.x[node.name]]) for batch in probes)
        after = teacher.answers(Batch({node.name: x}, None) for x in moved)
        return float(teacher.losses(after, before).mean()) < _MOST_CHANGE

    axes = [axis for axis, size in enumerate(node.shape) if size >= _SHORTEST_AXIS]
    tried = (Move(axis, mirrors) for axis in axes for mirrors in (False, True))
    return list(filter(is_natural, tried))
