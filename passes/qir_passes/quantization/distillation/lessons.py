"""The course of a distillation: layer by layer, and then end to end."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np

from qir import Context
from qir.accuracy import operations
from qir.data import Batch, Dataset
from qir.ir import Graph, Node
from qir_passes.quantization.distillation.examiner import Examiner
from qir_passes.quantization.distillation.guided import Slopes
from qir_passes.quantization.distillation.teacher import Teacher
from qir_passes.quantization.distillation.tuning import Tuner
from qir_passes.quantization.distillation.views import Augmenter
from qir_passes.quantization.refinement.feedback import ErrorFeedback
from qir_passes.quantization.refinement.rows import Rows
from qir_passes.quantization.refinement.sweep import Sweep

# Work is planned from the graph's size, never from the clock, so that equal inputs give an equal
# program. These are the seconds that a slow processor takes to learn from one sample.
_SECONDS_PER_OPERATION, _SECONDS_PER_ELEMENT = 5e-11, 4e-9
_ROUNDING_SHARE, _TUNING_SHARE = 0.1, 0.25  # of the budget: for gradients; for each leg of tuning
_VIEWS_TO_ROUND, _VIEWS_TO_EXAMINE, _VIEWS_TO_TUNE = 4096, 512, 1 << 16
_MOST_VIEWS = 8  # of one sample, in rounding and examining
_MOST_TURNS, _FEWEST_TURNS = 500, 20
_EXAMS, _PATIENCE = 5, 3  # in one leg; failures in a row that end it
_CANDIDATES, _SWEEP_ROOM = 48, 4


class OutOfTimeError(Exception):
    pass


class Lessons:
    """Improves on `graph` with the samples `fit`, as far as the samples `held` confirm. The work
    is planned to take at most `seconds`."""

    def __init__(
        self, graph: Graph, fit: Dataset, held: Dataset, context: Context, seconds: float
    ) -> None:
        self._fit, self._context, self._deadline = fit, context, np.inf
        nodes = [x for x in graph.live_nodes if not x.is_constant]
        each = sum(
            operations(x) * _SECONDS_PER_OPERATION + x.type.size * _SECONDS_PER_ELEMENT
            for x in nodes
        )
        self._affordable = seconds / each  # samples
        self._teacher = Teacher(graph, fit, context)
        self._augmenter = Augmenter(graph, self._teacher, fit)
        examined = self._views(held, min(_VIEWS_TO_EXAMINE, self._affordable / 50))
        self.examiner = Examiner(self._teacher, examined, len(held), graph)

    def run(self, deadline: float) -> None:
        """Past `deadline`, on the monotonic clock, it raises `OutOfTimeError`."""
        self._deadline = deadline
        self._round()
        for rounds in (False, True):
            self._tune(rounds=rounds)

    def _round(self) -> None:
        graph, context = self.examiner.best.copy(), self._context
        data = self._views(self._fit, min(_VIEWS_TO_ROUND, self._affordable * _ROUNDING_SHARE))
        slopes = Slopes(graph, self._teacher, data)

        def rows(layer: Node, sweep: Sweep, count: int) -> Rows:
            self._check_time()
            return slopes.rows(layer, sweep, count)

        sweep = Sweep(graph, data, context.reporter, room=_SWEEP_ROOM)
        ErrorFeedback(candidates=_CANDIDATES).fit(graph, sweep, context.target, rows)
        self.examiner.admit(graph)

    def _tune(self, *, rounds: bool) -> None:
        examiner, context = self.examiner, self._context
        turns = int(min(self._affordable * _TUNING_SHARE / self._teacher.batch, _MOST_TURNS))
        if turns < _FEWEST_TURNS:
            return
        some = next(self._batches(1))
        tuner = Tuner(examiner.best, self._teacher, context.target, some, rounds=rounds)
        doing = "tuning weights" if rounds else "tuning steps and biases"
        batches, failed = context.reporter.progress(self._batches(turns), doing, turns), 0
        for turn in tuner.run(batches, turns, min(examiner.best_loss, 1) ** 0.5):
            self._check_time()
            if turn * _EXAMS % turns < _EXAMS:
                graph = tuner.graph()
                failed = 0 if graph and examiner.admit(graph) else failed + 1
                if not graph or failed == _PATIENCE:
                    return

    def _views(self, data: Dataset, total: float) -> Dataset:
        return self._augmenter.views(data, int(np.clip(total // len(data), 1, _MOST_VIEWS)))

    def _batches(self, turns: int) -> Iterator[Batch]:
        data = self._augmenter.views(self._fit, -(-_VIEWS_TO_TUNE // len(self._fit)))
        random = np.random.default_rng(0)
        for _ in range(turns):
            yield data.read(np.sort(random.choice(len(data), self._teacher.batch, replace=False)))

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError
