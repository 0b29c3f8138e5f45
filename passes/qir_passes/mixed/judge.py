"""What a program loses against its source: on the samples at hand, and on those still to come."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qir.compiler import fastest_runner
from qir.data import Dataset
from qir.errors import DataError, PipelineError
from qir.evaluation import batches, checked_labels, classes_of, sqnr
from qir.ir import Array, Floats, Graph, Node
from qir.ops import Move, Softmax
from qir.pipeline.context import Context
from qir_passes.mixed.limits import Accuracy, Limits

_FOLDS = 8  # of the jackknife that gives the standard error of a caller's metric
_SHARPNESS = np.geomspace(1 / 16, 64, 61)  # the factors tried on scores of unit deviation


class Verdict(NamedTuple):
    measured: Accuracy
    expected: Accuracy  # on new data, erring on the bad side by the margin


class Judge:
    def __init__(self, source: Graph, data: Dataset, context: Context, limits: Limits) -> None:
        # Every target gives the same integers, and this machine's own is the quickest to run.
        self._context = replace(context, target=context.registry.create("target", "host"))
        self._data, self._margin = data, limits.margin
        self._reference, self._labels = self._run(source)
        if not all(np.isfinite(y).all() for y in self._reference):
            raise DataError("the model gives NaN or infinity on this data; check its scaling")
        scores = self._reference[0]
        self._classes, self._truth = classes_of(scores), checked_labels(self._labels, scores)
        if self._truth is None and limits.max_drop is None:
            self._classes = None  # nothing says that the outputs are scores of classes
        if limits.max_drop is not None and not self.unit:
            raise PipelineError(
                "max_drop counts classes, but the model's first output is no list of scores; "
                "use min_sqnr= or, from Python, give a metric="
            )
        self._signal = _energies(self._reference)
        self._chances = None if self._truth is None else _chances(scores, self._truth)

    @property
    def unit(self) -> str | None:
        """What a drop counts, if anything."""
        if self._context.metric:
            return "of the metric"
        if self._classes is None:
            return None
        return "points of agreement" if self._truth is None else "points of top-1"

    def verdict(self, program: Graph) -> Verdict:
        outputs, _ = self._run(program)
        noises = _energies([y - r for y, r in zip(outputs, self._reference, strict=True)])
        signal, noise = float(self._signal.sum()), float(noises.sum())
        drop, likely, error = self._drop(outputs)
        measured = Accuracy(drop, sqnr(signal, noise))
        if not self._margin:
            return Verdict(measured, measured)
        doubt = float(np.linalg.norm(noises - self._signal * (noise / signal if signal else 0)))
        doubt = np.hypot(doubt, noise / len(noises)) if len(noises) > 1 else np.inf
        worst_sqnr = sqnr(signal, noise + self._margin * doubt)
        return Verdict(measured, Accuracy(likely + self._margin * error, worst_sqnr))

    def _drop(self, outputs: Sequence[Array]) -> tuple[float, float, float]:
        """The drop on the data, the best guess of it on new data, and the error of that guess."""
        count, classes = len(self._data), classes_of(outputs[0])
        if self._context.metric:
            return self._metric_drop(self._context.metric, outputs)
        if classes is None or self._classes is None:
            return 0, 0, 0
        if self._chances is None:
            changed = int((classes != self._classes).sum())
            return 100 * changed / count, 100 * changed / count, 100 * (changed + 1) ** 0.5 / count
        lost = int((self._classes == self._truth).sum() - (classes == self._truth).sum())
        # Which changes of class happen to hit the label is mostly luck. Weighing each by the
        # chances of the two classes has the same mean, and a third of the error.
        samples = np.arange(count)
        costs = 100 * (self._chances[samples, self._classes] - self._chances[samples, classes])
        # Even if no class has changed so far, that of the next sample may.
        error = np.hypot(costs.std() / count**0.5, 100 / count)
        return 100 * lost / count, float(costs.mean()), float(error)

    def _metric_drop(
        self, metric: Callable[..., float], outputs: Sequence[Array]
    ) -> tuple[float, float, float]:
        def drop(kept: Array | slice) -> float:
            labels = None if self._labels is None else self._labels[kept]
            before, after = (
                float(metric(as_returned([y[kept] for y in ys]), labels))
                for ys in (self._reference, outputs)
            )
            return before - after

        whole, folds = drop(slice(None)), min(_FOLDS, len(self._data))
        if self._margin is None or folds < 2:
            return whole, whole, 0 if self._margin is None else np.inf
        fold = np.random.default_rng(0).permutation(len(self._data)) % folds
        others = [drop(fold != i) for i in range(folds)]
        if spread := float(np.nan_to_num(np.std(others))) * (folds - 1) ** 0.5:
            return whole, whole, spread
        # Samples that all came out right have no spread, yet the next may not. So the error is the
        # cost of one wrong answer, found by giving every sample and class its neighbour's score.
        shifted = [np.roll(y, 1, (0, -1)) for y in self._reference]
        right, wrong = (
            float(metric(as_returned(ys), self._labels)) for ys in (self._reference, shifted)
        )
        return whole, whole, abs(right - wrong) / len(fold)

    def _run(self, graph: Graph) -> tuple[list[Array], Array | None]:
        runner = fastest_runner(graph, self._context, len(self._data))
        outputs, labels = [], []
        for batch in batches(self._data, graph, self._context.reporter, "evaluating"):
            outputs.append(runner.run(batch.x))
            labels += [] if batch.y is None else [batch.y]
        joined = [np.concatenate([part[name] for part in outputs]) for name in graph.outputs]
        return joined, np.concatenate(labels) if labels else None


def as_returned(outputs: Sequence[object]) -> object:
    """A model's outputs as calling it gives them: one as it is, and several in a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def logits_of(output: Node) -> Node | None:
    """The operand of the softmax that `output` is, if it is one."""
    while isinstance(output.op, Move) and output.type.size == output.inputs[0].type.size:
        output = output.inputs[0]
    return output.inputs[0] if isinstance(output.op, Softmax) else None


def are_probabilities(scores: Array) -> bool:
    """Whether each row sums to one, as far as a quantized softmax does."""
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.1))


def _energies(outputs: Sequence[Array]) -> Floats:
    """The sum of squares of each sample."""
    sums = [np.square(y, dtype=np.float64).reshape(len(y), -1).sum(1) for y in outputs]
    return np.asarray(np.sum(sums, 0))


def _chances(scores: Array, truth: Array) -> Array:
    """How likely each class is to be the label: a softmax whose temperature fits the labels."""
    logits = scores.reshape(len(scores), -1)
    if are_probabilities(logits):
        logits = np.log(np.maximum(logits, logits[logits > 0].min() / 2))
    logits = (logits - logits.max(1, keepdims=True)) / max(logits.std(1).mean(), 1e-30)
    at_label = logits[np.arange(len(truth)), truth].mean()
    surprises = [np.log(np.exp(k * logits).sum(1)).mean() - k * at_label for k in _SHARPNESS]
    powers = np.exp(_SHARPNESS[np.argmin(surprises)] * logits)
    return np.asarray(powers / powers.sum(1, keepdims=True))
