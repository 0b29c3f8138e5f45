"""The passes `errorfeedback` and `biascorrect`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from qir import Context, Target
from qir.data import Dataset
from qir.errors import PipelineError
from qir.ir import Array, Floats, Graph, Ints, Node, Trait, ancestry
from qir.quantization import Refinement, float_network, has_placed_weights, set_weights, spread
from qir_passes.quantization.contribution import place_weights
from qir_passes.quantization.grids import least_ratio, value_limits
from qir_passes.quantization.refinement.least_squares import Grids, coupled, nearest_filters, pose
from qir_passes.quantization.refinement.limits import Budget, Limits
from qir_passes.quantization.refinement.rows import (
    Rows,
    by_group,
    weighted_rows,
)
from qir_passes.quantization.refinement.sweep import Sweep
from qir_passes.quantization.scheme import Source, option
from qir_passes.quantization.weights import (
    absorbed_weights,
    filter_steps,
    has_free_steps,
    input_steps,
    set_filter_steps,
)

_MOST_POLISHED = 1 << 17  # weights of a layer; polishing reads them all for each element
_MOST_ELEMENTS = 8192  # of a filter; past this, the data has far too few rows to fit it
_PART_ELEMENTS = 1536  # that are fitted together; their matrices take 20 MB each
_RUN = 8  # parts are cut at multiples of so many channels
_GRAM_PRODUCTS = 2**31  # for each unit of `rows`, the most work that one layer's matrix may take

# From a layer, the sweep that has reached it, and how many rows it is worth.
ChooseRows = Callable[[Node, Sweep, int], Rows]


class _Part(NamedTuple):
    elements: Ints  # of a flattened filter
    inputs: Array  # the integers that they multiply: [groups, rows, elements]


@dataclass(frozen=True)
class BiasCorrect(Refinement):
    """Shift each bias so that the layer's mean result is that of the float network."""

    name = "biascorrect"

    def refine(self, graph: Graph, data: Dataset, context: Context) -> None:
        Sweep(graph, data, context.reporter).run("correcting biases")


@dataclass(frozen=True)
class ErrorFeedback(Refinement):
    """Round weights so that each layer, on its quantized input, best gives the float result.

    As in GPTQ, each weight makes up for the rounding of those before it, and for the error in
    the layer's input as far as that can be predicted. Biases are corrected too.
    """

    name = "errorfeedback"

    candidates: int = option(8, "the most steps to try for each filter; 1 keeps its step")
    keep_variance: bool = option(True, "scale each filter to the variance of its float result")
    alone: bool = option(False, "fit each layer as if no layer before it had rounded weights")
    contribution: Source = option("uniform", "what says how much the error at a place matters")
    rows: int = option(
        16,
        "how many places in the data to fit on, for each weight of a filter; doubled under 8 bits",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.candidates, self.rows) < 1:
            raise PipelineError("candidates and rows must each be at least 1")

    def refine(self, graph: Graph, data: Dataset, context: Context) -> None:
        places = {}
        if self.contribution != "uniform":
            reference = float_network(graph)
            twins = [reference.named[x.name] for x in graph.nodes if has_placed_weights(x)]
            places = place_weights(reference, twins, self.contribution, data, context)

        def rows(layer: Node, sweep: Sweep, count: int) -> Rows:
            counted = sweep.counted(layer)
            if layer.name in places:
                return Rows(
                    layer, weighted_rows(places[layer.name][sweep.samples] * counted, count)
                )
            every = np.flatnonzero(counted)
            return Rows(layer, every[spread(len(every), count)])

        self.fit(graph, Sweep(graph, data, context.reporter, self.alone), context.target, rows)

    def fit(self, graph: Graph, sweep: Sweep, target: Target, choose: ChooseRows) -> None:
        """Round each layer for the least squared error over the rows that `choose` gives it."""
        layers = [node for node in graph.nodes if node.has(Trait.WEIGHTED)]
        inner, limits = set(ancestry(x.inputs[0] for x in layers)), Limits(graph, target)

        def adjust(layer: Node, x: Array, wanted: Array) -> None:
            if layer.inputs[1].type.size > _MOST_ELEMENTS * layer.type.channels:
                return
            rows = choose(layer, sweep, self._row_count(layer))
            parts, results = _parts(layer, x, rows), rows.results(wanted)
            novelty = min(2 * sweep.data.subset(sweep.samples).novel.mean(), 1)  # a few do no harm
            novelty *= len(np.unique(rows.places)) / len(rows.places)
            whole, steps = self._rounded(layer, parts, results, novelty, limits, rows.coupling)
            if self.keep_variance and layer in inner and has_free_steps(layer):
                sums = sum(part.inputs @ whole[:, part.elements] for part in parts)
                steps = steps * _variance_ratio(results, np.asarray(sums), steps) ** 0.5
            set_filter_steps(graph, layer, steps)
            kind = layer.inputs[1].type
            reals = whole.swapaxes(1, 2).reshape(kind.shape) * kind.step.astype(np.float32)
            set_weights(graph, layer, reals)

        sweep.run("rounding weights", adjust)

    def _row_count(self, layer: Node) -> int:
        weights = layer.inputs[1].type
        size = weights.size // weights.shape[0]
        effort = self.rows * (1 if weights.dtype.bits >= 8 else 2)
        fewest = 256 if getattr(layer.op, "groups", 1) == 1 else 64
        return max(effort * min(max(size, fewest), _GRAM_PRODUCTS // size**2), 2 * size)

    def _rounded(
        self,
        layer: Node,
        parts: list[_Part],
        results: Array,
        novelty: float,
        limits: Limits,
        coupling: Array | None,
    ) -> tuple[Array, Floats]:
        """The integers, [groups, elements, filters], and each filter's step. Centres the inputs.

        Each part of the filters makes up for those before it, and the first chooses the steps.
        """
        quantizer, filters = layer.inputs[1], absorbed_weights(layer)
        dtype, weights = quantizer.type.dtype, by_group(layer, filters)
        groups = len(weights)
        errors = results - sum(part.inputs @ weights[:, part.elements] for part in parts)
        # A filter that rounds to nothing stays so, for `prune` to remove.
        live = np.abs(filters).max(1) > filter_steps(layer) / 2
        lo, hi = (end.ravel() * live for end in value_limits(quantizer))
        tried = self._steps_to_try(layer, filters, live)
        budget: Budget | None = None

        result = np.empty_like(weights)
        for elements, inputs in parts:
            problem, own = pose(inputs, errors, novelty), weights[:, elements]
            if elements is parts[0].elements and limits.concern(layer):
                steady = np.empty(filters.shape[1], bool)
                for part in parts:
                    steady[part.elements] = np.ptp(part.inputs[0], 0) < 0.5
                if chosen := limits.choose(layer, problem, errors, steady):
                    budget, tried = chosen[0], chosen[1][None]
            is_narrow = dtype.bits < 8 and not budget
            search = partial(
                nearest_filters,
                spend=partial(budget.spend, elements) if budget else None,
                polishes=is_narrow and filters.size <= _MOST_POLISHED,
            )
            grids = Grids(
                *(x.astype(np.float32).reshape(-1, groups, own.shape[2]) for x in (tried, lo, hi))
            )
            if is_narrow and coupling is not None:
                whole, best = coupled(search, problem, own, grids, coupling)
            else:
                whole, best = search(problem, own, grids)
            tried = tried[best.ravel(), np.arange(len(filters))][None]
            result[:, elements] = whole
            if len(parts) > 1:
                errors -= inputs @ (whole * grids.chosen(best)[:, None] - own)
        return result, tried[0]

    def _steps_to_try(self, layer: Node, filters: Array, live: Array) -> Floats:
        """[candidates, filters]. Large layers get fewer, above all where bits are plentiful."""
        dtype, current = layer.inputs[1].type.dtype, filter_steps(layer)
        if not (has_free_steps(layer) and dtype.signed):
            return current[None]
        affordable = self.candidates * (2**17 if dtype.bits >= 8 else 2**21) // filters.size
        count = max(min(self.candidates, affordable), 1)
        widest = np.maximum(current, np.abs(filters).max(1) / -dtype.lo)
        ratios = np.geomspace(1, least_ratio(dtype.bits), count)[1:, None]
        return np.vstack([current, np.where(live, widest * ratios, current)])


def _parts(layer: Node, x: Array, rows: Rows) -> list[_Part]:
    """The filters' elements, cut between channels so that each part's matrices stay small."""
    shape, groups = layer.inputs[1].shape, getattr(layer.op, "groups", 1)
    elements = np.arange(math.prod(shape[1:])).reshape(shape[1:])
    steps = np.broadcast_to(input_steps(layer), shape)[:: shape[0] // groups].reshape(groups, 1, -1)
    can_cut = (groups == 1 and shape[-1] % _RUN == 0) or len(shape) == 2
    count = -(-elements.size // _PART_ELEMENTS) if can_cut else 1
    width = _RUN * -(-shape[-1] // (_RUN * count))
    parts = []
    for start in range(0, shape[-1], width):
        channels = slice(start, start + width) if count > 1 else slice(None)
        own, inputs = elements[..., channels].ravel(), rows.inputs(x[..., channels])
        inputs *= (1 / steps[..., own]).astype(np.float32)
        parts.append(_Part(own, inputs))
    return parts


def _variance_ratio(wanted: Array, sums: Array, steps: Floats) -> Floats:
    """Of each filter's float result to its quantized one, within reason.

    Least squares shrinks whatever it cannot predict. Through many rectifiers that compounds, until
    sparse features stop firing; so it pays to give each channel its variance back.
    """
    actual = sums.var(1, dtype=float).ravel() * steps**2
    ratio = np.divide(
        wanted.var(1, dtype=float).ravel(), actual, np.ones_like(steps), where=actual > 0
    )
    return np.asarray(np.clip(ratio, 2 / 3, 3 / 2))
