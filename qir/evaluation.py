"""Accuracy: against labels, and against another model."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qir.data import Batch, Dataset
from qir.data.fitting import fitted
from qir.errors import DataError
from qir.ir import Array, Graph
from qir.pipeline.context import Reporter
from qir.runner import Runner

_BATCH_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Scores:
    """Each is None where it does not apply. Classes are read from the first output."""

    samples: int
    top1: float | None = None  # percent of labels matched
    against_top1: float | None = None  # the same, for the other model
    agreement: float | None = None  # percent of samples on which the two give one class
    sqnr: float | None = None  # dB, over all outputs; infinite if they are identical


def sqnr(signal: float, noise: float) -> float:
    """Decibels, from two sums of squares."""
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def batches(data: Dataset, graph: Graph, reporter: Reporter, doing: str) -> Iterable[Batch]:
    """`data` in batches of a bounded size, with a progress bar."""
    size = max(1, _BATCH_ELEMENTS // max(node.type.size for node in graph.inputs))
    return reporter.progress(data.batches(size), doing, -(-len(data) // size))


def evaluate(
    model: Runner, data: Dataset, against: Runner | None = None, reporter: Reporter | None = None
) -> Scores:
    hits: dict[str, int] = {}
    signal = noise = 0.0
    for batch in batches(data, model.graph, reporter or Reporter(), "evaluating"):
        ours = model.run(batch.x)
        theirs = _counterparts(ours, against, batch) if against else []
        for got, wanted in zip(ours.values(), theirs, strict=False):
            signal += float(np.square(wanted, dtype=np.float64).sum())
            noise += float(np.square(got - wanted, dtype=np.float64).sum())
        first = next(iter(ours.values()))
        mine, other = classes_of(first), classes_of(theirs[0]) if theirs else None
        truth = checked_labels(batch.y, first)
        pairs = {"top1": (mine, truth), "against_top1": (other, truth), "agreement": (mine, other)}
        for key, (a, b) in pairs.items():
            if a is not None and b is not None:
                hits[key] = hits.get(key, 0) + int((a == b).sum())
    percents = {key: 100 * count / len(data) for key, count in hits.items()}
    return Scores(len(data), sqnr=sqnr(signal, noise) if against else None, **percents)


def classes_of(scores: Array) -> Array | None:
    """The class of each sample, if an output is one list of scores."""
    flat = scores.reshape(len(scores), -1)
    return flat.argmax(1) if 1 < flat.shape[1] == max(scores.shape[1:], default=1) else None


def checked_labels(y: Array | None, scores: Array) -> Array | None:
    if y is None or y.ndim != 1 or y.dtype.kind != "i" or classes_of(scores) is None:
        return None
    if (strange := y[(y < 0) | (y >= scores[0].size)]).size:
        raise DataError(f"a label is {strange[0]}, but the classes are 0 to {scores[0].size - 1}")
    return y


def _counterparts(ours: dict[str, Array], other: Runner, batch: Batch) -> list[Array]:
    """The outputs of `other` that stand for `ours`: by name if the names match, else in order."""
    inputs = other.graph.inputs
    names = [node.name for node in inputs]
    given = [batch.x[n] for n in names] if batch.x.keys() == set(names) else [*batch.x.values()]
    if len(given) != len(inputs):
        raise DataError(f"one model has {len(given)} inputs, and the other {len(inputs)}")
    fit = {
        n.name: np.ascontiguousarray(fitted(x, n)[0]) for n, x in zip(inputs, given, strict=True)
    }
    outputs = other.run(fit)
    theirs = [outputs[n] for n in ours] if ours.keys() <= outputs.keys() else [*outputs.values()]
    shapes = [[list(np.squeeze(y[0]).shape) for y in ys] for ys in (ours.values(), theirs)]
    if shapes[0] != shapes[1]:
        raise DataError(
            f"the models cannot be compared: their outputs are {shapes[0]} and {shapes[1]}"
        )
    return [y.reshape(mine.shape) for y, mine in zip(theirs, ours.values(), strict=True)]
