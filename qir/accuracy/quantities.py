"""What a model's outputs consist of, so that a large one cannot hide the error of a small one.

Each column of a regression is a quantity. Noise is measured against how much a quantity varies
between samples, so an offset hides nothing either.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qir.ir import Array, Bools, Floats, Graph, Ints, Node, Trait
from qir.ops import Clip, IntNormalize, Normalize, Table

_CHUNK_ELEMENTS = 1 << 20
_MOST_COLUMNS = 32  # with more, as in an embedding, those of one scale are measured together
_ONE_SCALE = 1000  # the ratio of variances that counts as one scale
_MOST_MEANS = 256  # a longer list is one signal, such as a spectrum, and so has one mean
FEWEST_SAMPLES = 4  # with fewer, nothing is known of how outputs vary, and noise counts about zero
_FLOAT_NOISE = 1e-10  # of a value's power: less variance than this is float32's own rounding
# Class scores compete, so they have like variances, and the best is within reach of the next.
_LIKE_VARIANCE, _WITHIN_REACH = 64, 10


def sqnr(signal: float, noise: float) -> float:
    """Decibels, from two powers."""
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def chunks(y: Array) -> Iterator[slice]:
    """Groups of samples that are small enough to copy."""
    count = max(1, _CHUNK_ELEMENTS // y[0].size)
    return (slice(start, start + count) for start in range(0, len(y), count))


@dataclass(frozen=True)
class Quantity:
    output: str
    columns: tuple[int, ...] | None  # None for all of the output
    variance: float  # its power about the mean, in one sample
    power: float  # the same, about zero
    is_probability: bool

    @property
    def is_constant(self) -> bool:
        return self.variance <= _FLOAT_NOISE * self.power

    @property
    def signal(self) -> float:
        """What its noise is measured against: the variance, unless it is constant."""
        return self.power if self.is_constant else self.variance

    def __str__(self) -> str:
        if self.columns is None:
            return f"output {self.output!r}"
        if len(self.columns) == 1:
            return f"column {self.columns[0]} of output {self.output!r}"
        kind = "probabilities" if self.is_probability else "columns"
        return f"the group of {len(self.columns)} {kind} of output {self.output!r}"


class Quantities(Sequence[Quantity]):
    """The quantities of `graph`, found from its `outputs` on some samples. An output that is
    known to score `classes` is one quantity."""

    def __init__(self, graph: Graph, outputs: Mapping[str, Array], classes: str | None) -> None:
        self._outputs = {
            name: _Columns(name, graph.outputs[name], y, whole=name == classes)
            for name, y in outputs.items()
        }
        self._all = [each for columns in self._outputs.values() for each in columns.quantities]
        self.signal = np.array([each.signal for each in self._all])

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: int) -> Quantity:  # type: ignore[override]
        return self._all[index]

    def noise(self, errors: Mapping[str, Array]) -> Floats:
        """[samples, quantities]: the power of `errors`, in which an output that has none is left
        out."""
        count = len(next(iter(errors.values())))
        parts = (
            columns.power(errors[name]) if name in errors else np.zeros((count, len(columns)))
            for name, columns in self._outputs.items()
        )
        return np.hstack(list(parts))

    def relative(self, noise: Floats) -> Floats:
        """Each quantity's `noise` as a share of its signal. One that is always zero has none."""
        return np.asarray(
            np.divide(noise, self.signal, np.zeros_like(noise), where=self.signal > 0)
        )

    def has_winners(self, output: str) -> bool:
        """Whether an output looks like class scores, and some class clearly wins in a sample."""
        return self._outputs[output].has_winners

    def weights(self, output: str) -> Floats:
        """For each element of an output, what its squared error adds to the mean of `relative`."""
        own = [each.output == output for each in self._all]
        return self._outputs[output].spread(self.relative(np.ones(len(self)))[own] / len(self))

    def are_class_scores(self, output: str) -> bool:
        """Whether an output looks like a score for each class, when no label says what it is."""
        return self._outputs[output].are_class_scores


class _Columns:
    """One output, as columns along one axis, which are grouped into quantities."""

    def __init__(self, name: str, node: Node, y: Array, *, whole: bool) -> None:
        self._whole_shape = y.shape[1:]
        self._shape = tuple(n for n in y.shape[1:] if n > 1) or (1,)
        y = y.reshape(len(y), *self._shape)
        mean = y.mean(0, dtype=np.float64)
        squares = sum(np.square(y[part] - mean).sum(0) for part in chunks(y))
        variances = np.asarray(squares) / max(len(y) - 1, 1)
        self._axis = _column_axis(node, variances)
        variance, level = self._by_column(variances), self._by_column(mean**2)
        power = level + variance * (1 - 1 / len(y))
        if len(y) < FEWEST_SAMPLES:
            whole, variance = True, power
        signal = np.where(variance > _FLOAT_NOISE * power, variance, power)

        beyond = sum(((y[part] < 0) | (y[part] > 1)).sum(0) for part in chunks(y))
        probable = (self._by_column(np.asarray(beyond)) == 0) & is_squashed(node)
        zeros = self._by_column(np.asarray(sum((y[part] == 0).sum(0) for part in chunks(y))))
        sparse = zeros > y.size / len(signal) / 2
        self._group = _groups(signal, probable | whole, sparse, len(y))
        members = [np.flatnonzero(self._group == i) for i in range(self._group.max() + 1)]
        spread = variance.copy()
        if len(y) >= FEWEST_SAMPLES and mean.ndim == 1 and len(mean) > _MOST_MEANS:
            for each in members:
                spread[each] += mean[each].var()
        self.quantities = [
            Quantity(
                name,
                tuple(map(int, each)) if len(members) > 1 else None,
                float(spread[each].sum()),
                float(power[each].sum()),
                bool(probable[each].all()),
            )
            for each in members
        ]
        is_list = len(self._shape) == 1 and len(signal) > 1
        self.are_class_scores = is_list and (
            bool(np.allclose(y.sum(1), 1, atol=0.1))
            if probable.all()
            else _is_a_head(node) and (len(y) < FEWEST_SAMPLES or _compete(mean, variance))
        )
        # Among many classes the winner stands out. No feature of an embedding does.
        is_unclear = probable.all() or len(signal) <= _MOST_COLUMNS or len(y) < FEWEST_SAMPLES
        self.has_winners = self.are_class_scores and (is_unclear or _stand_out(y, mean))

    def __len__(self) -> int:
        return len(self.quantities)

    def power(self, error: Array) -> Floats:
        squares = np.square(error, dtype=np.float64).reshape(len(error), *self._shape)
        others = tuple(axis + 1 for axis in range(len(self._shape)) if axis != self._axis)
        # An output that is not a number is as wrong as can be, but sums of such must stay finite.
        columns = np.nan_to_num(squares.sum(others), nan=1e200, posinf=1e200)
        members = self._group[:, None] == np.arange(len(self))
        return np.asarray(columns.reshape(len(error), -1) @ members)

    def spread(self, by_quantity: Floats) -> Floats:
        """Each quantity's value at all of its elements."""
        shape = [n if axis == self._axis else 1 for axis, n in enumerate(self._shape)]
        columns = by_quantity[self._group].reshape(shape)
        return np.broadcast_to(columns, self._shape).reshape(self._whole_shape)

    def _by_column(self, elements: Array) -> Floats:
        others = tuple(axis for axis in range(elements.ndim) if axis != self._axis)
        return np.atleast_1d(elements.sum(others))


def _column_axis(node: Node, variances: Floats) -> int | None:
    """The first axis or the last, whichever has the more unlike scales. A picture of one channel
    has no columns."""
    if variances.ndim == 1:
        return 0
    if len(node.shape) > 2 and 1 in (node.shape[0], node.shape[-1]):
        return None

    def unlikeness(axis: int) -> float:
        each = np.moveaxis(variances, axis, 0).reshape(variances.shape[axis], -1).sum(1)
        return float(np.log(each[each > 0]).std()) if each.any() else 0

    return max(variances.ndim - 1, 0, key=unlikeness)


def _groups(signal: Floats, probable: Bools, sparse: Bools, samples: int) -> Ints:
    """The quantity of each column, numbered from 0.

    Probabilities share one scale, and the column of a rare class says little alone. The same goes
    for features that are mostly zero.
    """
    keys = np.where(probable, -2, np.where(sparse, -1, np.arange(len(signal))))
    if np.count_nonzero(~probable) > _MOST_COLUMNS:
        top = signal[~probable].max()
        # In a few samples, some of many columns vary very little by chance.
        width = np.log10(_ONE_SCALE) + 16 / samples
        scales = np.log10(top / np.maximum(signal, top * 1e-100)) // width if top else 0
        # Training leaves some features of an embedding dead, at 1e-9 or 1e-30 of the usual size.
        dead = signal < _FLOAT_NOISE * np.median(signal[~probable])
        keys = np.where(probable, -2, np.where(sparse | dead, 0, scales))
    return np.asarray(np.unique(keys, return_inverse=True)[1])


def _compete(mean: Floats, variance: Floats) -> bool:
    if not variance.any():
        return True
    least, most = np.quantile(variance, (0.1, 0.9), method="nearest")
    second, best = np.sort(mean)[-2:]
    return bool(most < _LIKE_VARIANCE * least and best - second < _WITHIN_REACH * most**0.5)


def _is_a_head(output: Node) -> bool:
    """Whether no norm comes after the last weights before `output`, as one does in an embedding."""
    return not any(isinstance(x.op, Normalize | IntNormalize) for x in _tail(output))


def _stand_out(y: Array, mean: Floats) -> bool:
    """Whether a sample's greatest score usually lies beyond the greatest of normal deviates."""
    peaks = [
        (x := y[part] - mean).max(1) - x.mean(1) > x.std(1) * np.sqrt(2 * np.log(len(mean)))
        for part in chunks(y)
    ]
    return bool(np.concatenate(peaks).mean() >= 0.5)


def _tail(output: Node) -> list[Node]:
    """The nodes from `output` back to the last layers with weights."""
    found, seen = [output], {output}
    for node in found:
        if not node.has(Trait.WEIGHTED):
            found += (fresh := [x for x in dict.fromkeys(node.variables) if x not in seen])
            seen.update(fresh)
    return found


def is_squashed(output: Node) -> bool:
    """Whether a function that gives probabilities comes after the last weights before `output`."""
    return any(
        x.op.name in ("sigmoid", "hard_sigmoid", "softmax")
        or isinstance(x.op, Table)
        or (isinstance(x.op, Clip) and (x.op.lo, x.op.hi) == (0, 1))
        for x in _tail(output)
    )
