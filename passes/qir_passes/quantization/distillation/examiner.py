"""Which of some quantized graphs is the best, on samples that none of them was fitted to."""

import numpy as np

from qir.data import Dataset
from qir.ir import Floats, Graph
from qir_passes.quantization.distillation.teacher import Teacher

_LEAST_LOSS = 0.5  # of the mean, added to each, so that the worst samples still count
_SURE = 2  # standard errors


class Examiner:
    """`data` has the views of each of `samples` side by side. Losses are compared by their
    logarithms, or else the luck of one or two samples would decide."""

    def __init__(self, teacher: Teacher, data: Dataset, samples: int, first: Graph) -> None:
        self._teacher, self._data, self._samples = teacher, data, samples
        self._wanted = teacher.answers(data.batches(teacher.batch))
        self.best = first
        self._first_logs = self._best_logs = self._logs(first)

    @property
    def best_loss(self) -> float:
        return float(np.exp(self._best_logs.mean()))

    def admit(self, graph: Graph) -> bool:
        """Whether `graph` is the new best."""
        logs = self._logs(graph)
        if is_better := bool(logs.mean() < self._best_logs.mean()):
            self.best, self._best_logs = graph, logs
        return is_better

    def sure_gain(self) -> float | None:
        """The dB by which the best beats the first, unless chance could explain them."""
        gains = (self._first_logs - self._best_logs) * 10 / np.log(10)
        is_sure = gains.mean() > _SURE * gains.std(ddof=1) / len(gains) ** 0.5
        return float(gains.mean()) if is_sure else None

    def _logs(self, graph: Graph) -> Floats:
        teacher = self._teacher
        actual = teacher.answers(self._data.batches(teacher.batch), teacher.runner(graph))
        losses = teacher.losses(actual, self._wanted).double().cpu().numpy()
        logs = np.log(losses + _LEAST_LOSS * losses.mean() + 1e-300)
        return np.asarray(logs.reshape(self._samples, -1).mean(1))
