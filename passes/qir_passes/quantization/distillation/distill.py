"""The pass `distill`. torch loads only when it runs."""

import time
from dataclasses import dataclass, replace

import numpy as np

from qir import Context
from qir.data import Dataset
from qir.differentiable import differentiable
from qir.errors import PipelineError
from qir.ir import Graph
from qir.quantization import Refinement, has_placed_weights, spread
from qir_passes.quantization.scheme import option

_FEWEST_SAMPLES = 16
_HELD_SHARE, _MOST_HELD = 6, 128  # one sample in so many; samples


@dataclass(frozen=True)
class Distill(Refinement):
    """Learn rounding, steps and biases from the gradients of the float network's outputs.

    It needs torch and no labels, and keeps only what samples that it did not fit confirm.
    """

    name = "distill"
    polishes = True

    minutes: float = option(10, "the time budget; small models need only a part of it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.minutes < np.inf:
            raise PipelineError(f"minutes must be more than 0, not {self.minutes}")

    def refine(self, graph: Graph, data: Dataset, context: Context) -> Graph:
        differentiable(graph, context)  # which says how to get torch, before a draft is spent
        if context.draft or not any(map(has_placed_weights, graph.nodes)):
            return graph
        if len(data) < _FEWEST_SAMPLES:
            context.reporter.warn(
                f"distill does nothing with under {_FEWEST_SAMPLES} samples, as it could not tell "
                "whether it had helped"
            )
            return graph
        from qir_passes.quantization.distillation.lessons import Lessons, OutOfTimeError

        deadline = time.monotonic() + 60 * self.minutes
        held = spread(len(data), min(len(data) // _HELD_SHARE, _MOST_HELD))
        fit = data.subset(np.setdiff1d(np.arange(len(data)), held))
        # Weights that were rounded to fit the held-out samples would be flattered by them. So a
        # stand-in for `graph` is refined again without them.
        first, blind = graph.copy(), replace(context, calib=fit, history=(), draft=True)
        for action in context.history:
            if isinstance(action, Refinement) and not action.first:
                first = action.run(first, blind)
        lessons = Lessons(first, fit, data.subset(held), context, 60 * self.minutes)
        try:
            lessons.run(deadline)
        except OutOfTimeError:
            context.reporter.warn(
                f"distill stopped at its budget of {self.minutes:g} minutes, so the program "
                "depends on this machine's speed; give it more with minutes="
            )
        if (gain := lessons.examiner.sure_gain()) is None:
            context.reporter.note("distill found no sure gain, and left the program as it was")
            return graph
        context.reporter.note(f"distill gained {gain:.1f} dB on {len(held)} held-out samples")
        return lessons.examiner.best
