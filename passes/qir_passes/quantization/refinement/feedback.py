"""The passes `errorfeedback` and `biascorrect`."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from qir.data import Dataset
from qir.errors import PipelineError
from qir.ir import Array, Floats, Graph, Node
from qir.ir.evaluate import constant_reals
from qir.pipeline.context import Context
from qir.plugins.components import Target
from qir_passes.quantization.grids import are_powers_of_two, least_ratio, value_limits
from qir_passes.quantization.marks import corrected, original
from qir_passes.quantization.refinement.base import Refinement
from qir_passes.quantization.refinement.least_squares import pose, round_with_feedback
from qir_passes.quantization.refinement.rows import by_group, chosen_rows, input_rows, output_rows
from qir_passes.quantization.refinement.sweep import Sweep
from qir_passes.quantization.scheme import option
from qir_passes.quantization.weights import (
    absorbed_weights,
    filter_steps,
    input_steps,
    set_filter_steps,
    shares_one_step,
)

_MOST_ELEMENTS = 8192  # of a filter; past this, the matrices take gigabytes


@dataclass(frozen=True)
class BiasCorrect(Refinement):
    """Shift each bias so that the layer's mean result is that of the float network."""

    name = "biascorrect"

    def refine(self, graph: Graph, data: Dataset, context: Context) -> None:
        Sweep(graph, data, context.reporter).run("correcting biases")


@dataclass(frozen=True)
class ErrorFeedback(Refinement):
    """Round weights so that each layer, on its quantized input, best gives the float result.

    Each weight makes up for the rounding of those before it, and for the error in the layer's
    input as far as that can be predicted. Biases are corrected too.
    """

    name = "errorfeedback"

    candidates: int = option(8, "the most steps to try for each filter; 1 keeps its step")
    alone: bool = option(False, "fit each layer as if no layer before it had rounded weights")
    rows: int = option(
        16,
        "how many places in the data to fit on, for each weight of a filter; doubled under 8 bits",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.candidates, self.rows) < 1:
            raise PipelineError("candidates and rows must each be at least 1")

    def refine(self, graph: Graph, data: Dataset, context: Context) -> None:
        adjust = partial(self._round, graph, context.target)
        Sweep(graph, data, context.reporter, self.alone).run("rounding weights", adjust)

    def _round(self, graph: Graph, target: Target, layer: Node, x: Array, wanted: Array) -> None:
        quantizer, filters = layer.inputs[1], absorbed_weights(layer)
        if filters.shape[1] > _MOST_ELEMENTS:
            return
        weights, size = by_group(layer, filters), filters.shape[1]
        groups = len(weights)
        effort = self.rows * (1 if quantizer.type.dtype.bits >= 8 else 2)
        count = effort * min(max(size, 256 if groups == 1 else 64), 2**31 // size**2)
        rows = chosen_rows(layer, len(x), max(count, 2 * size))
        inputs = input_rows(layer, x, rows)
        steps = np.broadcast_to(input_steps(layer), quantizer.shape).reshape(groups, -1, size)
        inputs *= (1 / steps[:, :1]).astype(np.float32)
        problem = pose(inputs, output_rows(layer, wanted, rows) - inputs @ weights)
        del inputs

        lo, hi = (np.broadcast_to(a.ravel(), len(filters)) for a in value_limits(quantizer))
        current = filter_steps(layer)
        # A filter or an input channel that rounds to nothing stays so, for `prune` to remove.
        live = np.abs(filters).max(1) > current / 2
        tried = self._steps_to_try(layer, filters, current, live)

        def side_by_side(per_filter: Array) -> Array:
            each = np.broadcast_to(per_filter, tried.shape).astype(np.float32)
            return each.reshape(len(tried), groups, -1).swapaxes(0, 1).reshape(groups, -1)

        whole, errors = round_with_feedback(
            problem._replace(predictable=np.tile(problem.predictable, len(tried))),
            np.tile(weights, len(tried)),
            side_by_side(tried),
            (side_by_side(lo * live), side_by_side(hi * live)),
            target.weight_limit(layer) if quantizer.type.dtype.signed else None,
        )
        best = errors.reshape(groups, len(tried), -1).argmin(1)
        whole = np.take_along_axis(
            whole.reshape(groups, size, len(tried), -1), best[:, None, None], 2
        )
        set_filter_steps(graph, layer, tried[best.ravel(), np.arange(len(filters))])
        reals = whole[:, :, 0].swapaxes(1, 2).reshape(quantizer.shape) * quantizer.type.step
        change = reals - constant_reals(original(quantizer), np.float32)
        graph.update(quantizer, inputs=[corrected(graph, quantizer, change)])

    def _steps_to_try(self, layer: Node, filters: Array, current: Floats, live: Array) -> Floats:
        """[candidates, filters]. Steps that are shared, or powers of two, are left as they are."""
        dtype = layer.inputs[1].type.dtype
        if shares_one_step(layer) or are_powers_of_two(current) or not dtype.signed:
            return current[None]
        affordable = self.candidates * (2**17 if dtype.bits >= 8 else 2**21) // filters.size
        count = min(self.candidates, affordable) - 1
        widest = np.maximum(current, np.abs(filters).max(1) / -dtype.lo)
        ratios = np.geomspace(1, least_ratio(dtype.bits), max(count, 0) + 1)[1:, None]
        return np.vstack([current, np.where(live, widest * ratios, current)])
