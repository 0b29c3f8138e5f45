"""Scores against labels. The shape and the values of the labels say which task they are for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from qir.accuracy.quantities import chunks, is_squashed
from qir.errors import DataError
from qir.ir import Array, Graph

_PERCENTS = {"top1": "top-1", "accuracy": "accuracy", "f1": "F1", "iou": "IoU", "r2": "R-squared"}


def title_of(score: str) -> tuple[str, Callable[[float], str]]:
    """What people call a score, and how they write its value."""
    if score in _PERCENTS:
        return _PERCENTS[score], "{:.2f}%".format
    return "RMSE" if score == "rmse" else score, "{:.5g}".format


class Task(NamedTuple):
    output: str  # the one that the labels are for
    # From that output and the labels. The first is in percent, and is
    # the one to keep high.
    scores: Callable[[Array, Array], dict[str, float]]

    @property
    def classifies(self) -> bool:
        return self.scores is _classes


def task_of(graph: Graph, outputs: Mapping[str, Array], labels: Array | None) -> Task | None:
    """The task of the first output that `labels` fit, if there is one."""
    if labels is None:
        return None
    whole = all((labels[part] % 1 == 0).all() for part in chunks(labels))
    for name, y in outputs.items():
        size, shape = y[0].size, _squeezed(y)
        if labels[0].size == size:
            if not (whole and labels.min() >= 0 and labels.max() <= 1):
                return Task(name, _regression)
            probable = is_squashed(graph.outputs[name]) and y.min() >= 0 and y.max() <= 1.01
            return Task(name, partial(_flags, threshold=0.5 if probable else 0))
        axes = [i for i in (len(shape) - 1, 0) if shape[:i] + shape[i + 1 :] == _squeezed(labels)]
        if whole and shape and axes:
            if len(shape) > 1:
                return Task(name, partial(_segments, axis=axes[0] + 1))
            if (strange := labels[(labels < 0) | (labels >= size)]).size:
                raise DataError(f"a label is {strange[0]}, but the classes are 0 to {size - 1}")
            return Task(name, _classes)
    return None


def _squeezed(batch: Array) -> tuple[int, ...]:
    return tuple(n for n in batch.shape[1:] if n > 1)


def classes_of(scores: Array) -> Array:
    return np.asarray(scores.reshape(len(scores), -1).argmax(1))


def _classes(y: Array, labels: Array) -> dict[str, float]:
    return {"top1": 100 * int((classes_of(y) == labels.ravel()).sum()) / len(y)}


def _flags(y: Array, labels: Array, threshold: float) -> dict[str, float]:
    """One yes or no, several of them, or a mask."""
    said, true = y > threshold, labels.reshape(y.shape) > 0
    both, wrong = np.count_nonzero(said & true), np.count_nonzero(said != true)
    scores = {
        "accuracy": 100 * (1 - wrong / y.size),
        "f1": 200 * both / (2 * both + wrong) if both + wrong else 100.0,
        "iou": 100 * both / (both + wrong) if both + wrong else 100.0,
    }
    # Where most answers are no, as in a mask, accuracy is high whatever the model says.
    order = {0: ("accuracy", "f1"), 1: ("f1", "accuracy")}.get(len(_squeezed(y)))
    return {key: float(scores[key]) for key in order or ("iou", "accuracy")}


def _segments(y: Array, labels: Array, axis: int) -> dict[str, float]:
    """A class at each place. A label that is no class, such as 255, marks a place to ignore."""
    y = y.reshape(len(y), *_squeezed(y))
    count = y.shape[axis]
    hits, said, true = np.zeros((3, count))
    for part in chunks(y):
        ours, theirs = y[part].argmax(axis).ravel(), labels[part].ravel().astype(np.int64)
        known = (theirs >= 0) & (theirs < count)
        hits += np.bincount(theirs[ours == theirs], minlength=count)
        said += np.bincount(ours[known], minlength=count)
        true += np.bincount(theirs[known], minlength=count)
    if not true.any():
        raise DataError(f"no label of the masks is one of the classes, 0 to {count - 1}")
    union = said + true - hits
    overlap = np.mean(hits[union > 0] / union[union > 0])
    return {"iou": float(100 * overlap), "accuracy": float(100 * hits.sum() / true.sum())}


def _regression(y: Array, labels: Array) -> dict[str, float]:
    """R-squared is the mean over the columns, so that their units do not matter."""
    y, labels = y.reshape(len(y), -1), labels.reshape(len(y), -1)
    mean = labels.mean(0, dtype=np.float64)
    error, spread = np.zeros((2, y.shape[1]))
    for part in chunks(y):
        error += np.square(y[part] - labels[part].astype(np.float64)).sum(0)
        spread += np.square(labels[part] - mean).sum(0)
    explained = 1 - error[spread > 0] / spread[spread > 0]
    return {
        "r2": float(100 * explained.mean()) if explained.size else 0.0,
        "rmse": float(np.sqrt(error.sum() / y.size)),
    }
