"""What a program loses against its source: on the samples at hand, and on those still to come."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qir import Context, Dataset, Graph, Node, Trait
from qir.accuracy import Measurement, Measurer, classes_of, sqnr, title_of
from qir.errors import PipelineError
from qir.ir import Array
from qir.ops import Softmax
from qir_passes.mixed.limits import Accuracy, Limits

_FOLDS = 8  # of the jackknife that gives the standard error of a metric
_SHARPNESS = np.geomspace(1 / 16, 64, 61)  # the factors tried on scores of unit deviation


class Verdict(NamedTuple):
    measured: Accuracy
    expected: Accuracy  # on new data, erring on the bad side by the margin


class Judge:
    def __init__(self, source: Graph, data: Dataset, context: Context, limits: Limits) -> None:
        self.measurer = measurer = Measurer(source, data, context)
        self._margin, self._count = limits.margin, len(data)
        self._scored = measurer.metrics(measurer.outputs)
        # Without labels, only the user's limit says that the outputs are scores of classes.
        counts_classes = measurer.task or limits.max_drop is not None
        self._output = measurer.class_scores if counts_classes and not context.metric else None
        if limits.max_drop is not None and not self.unit:
            raise PipelineError(
                "max_drop needs labels, or a first output that is a list of class scores; "
                "use min_sqnr=, or give a metric"
            )
        self._chances = None
        if self._output and measurer.task and measurer.labels is not None:
            self._chances = _chances(measurer.outputs[self._output], measurer.labels)

    @property
    def unit(self) -> str | None:
        """What a drop counts, if anything."""
        if self.measurer.context.metric:
            return "of the metric"
        if self._scored:
            return f"points of {title_of(next(iter(self._scored)))[0]}"
        return "points of agreement" if self._output else None

    def verdict(self, found: Measurement) -> Verdict:
        drop, likely, error = self._drop(found.outputs)
        measured = Accuracy(drop, found.worst_sqnr)
        if not self._margin:
            return Verdict(measured, measured)
        worst = found.ratios + self._margin * self._doubt(found)
        return Verdict(measured, Accuracy(likely + self._margin * error, sqnr(1, worst.max())))

    def _doubt(self, found: Measurement) -> Array:
        """The standard error of each quantity's ratio of noise to signal."""
        if self._count < 2:
            return np.full(1, np.inf)
        each = self.measurer.quantities.relative(found.noise)
        return np.asarray(np.hypot(each.std(0) / self._count**0.5, found.ratios / self._count))

    def _drop(self, outputs: Mapping[str, Array]) -> tuple[float, float, float]:
        """The drop on the data, the best guess of it on new data, and the error of that guess."""
        if self._output is None:
            return self._metric_drop(outputs) if self._scored else (0, 0, 0)
        count, truth = self._count, self.measurer.labels
        ours, theirs = (classes_of(ys[self._output]) for ys in (outputs, self.measurer.outputs))
        if self._chances is None:
            changed = int((ours != theirs).sum())
            return 100 * changed / count, 100 * changed / count, 100 * (changed + 1) ** 0.5 / count
        lost = int((theirs == truth).sum() - (ours == truth).sum())
        # Which changes of class happen to hit the label is mostly luck. Weighing each by the
        # chances of the two classes has the same mean, and a third of the error.
        samples = np.arange(count)
        costs = 100 * (self._chances[samples, theirs] - self._chances[samples, ours])
        # Even if no class has changed so far, that of the next sample may.
        error = np.hypot(costs.std() / count**0.5, 100 / count)
        return 100 * lost / count, float(costs.mean()), float(error)

    def _metric_drop(self, outputs: Mapping[str, Array]) -> tuple[float, float, float]:
        reference = self.measurer.outputs

        def drop(outputs: Mapping[str, Array], kept: Array | slice = slice(None)) -> float:
            before, after = (self.measurer.metrics(ys, kept) for ys in (reference, outputs))
            return next(before[key] - after[key] for key in before)

        whole, folds = drop(outputs), min(_FOLDS, self._count)
        if not self._margin or folds < 2:
            return whole, whole, np.inf
        fold = np.random.default_rng(0).permutation(self._count) % folds
        others = [drop(outputs, fold != i) for i in range(folds)]
        if spread := float(np.nan_to_num(np.std(others))) * (folds - 1) ** 0.5:
            return whole, whole, spread
        # Samples that all came out right have no spread, yet the next may not. So the error is the
        # cost of one wrong answer, found by giving every sample and class its neighbour's score.
        shifted = {name: np.roll(y, 1, (0, -1)) for name, y in reference.items()}
        return whole, whole, abs(drop(shifted)) / self._count


def logits_of(output: Node) -> Node | None:
    """The operand of the softmax that `output` is, if it is one."""
    while output.has(Trait.LAYOUT):
        output = output.inputs[0]
    return output.inputs[0] if isinstance(output.op, Softmax) else None


def are_probabilities(scores: Array) -> bool:
    """Whether each row sums to one, as far as a quantized softmax does."""
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.1))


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
