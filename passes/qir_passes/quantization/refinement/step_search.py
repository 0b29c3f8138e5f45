"""The pass `stepsearch`."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qir.data import Dataset
from qir.errors import PipelineError
from qir.ir import Array, Floats, Form, Graph, Node
from qir.ir.evaluate import constant_reals
from qir.ops import Quantize
from qir.pipeline.context import Context
from qir_passes.accumulators import per_weight
from qir_passes.quantization.bias import reset_bias, shift_bias
from qir_passes.quantization.calibration.watcher import Watcher
from qir_passes.quantization.grids import are_powers_of_two, least_ratio, rounded, value_limits
from qir_passes.quantization.marks import float_network, is_correction, is_placed, original
from qir_passes.quantization.placement import WIDE_BITS, joined_by_moves
from qir_passes.quantization.recipe import recorded
from qir_passes.quantization.refinement.base import Refinement
from qir_passes.quantization.refinement.contribution import Source, contributions
from qir_passes.quantization.refinement.rows import by_group, chosen_rows, input_rows
from qir_passes.quantization.scheme import option
from qir_passes.quantization.weights import (
    filter_steps,
    has_placed_weights,
    set_filter_steps,
    shares_one_step,
)

_ROW_ELEMENTS = 1 << 22  # of the input rows kept for one layer


@dataclass(frozen=True)
class StepSearch(Refinement):
    """Search each layer's weight and input steps together, for the least squared error in its
    result, with each output channel weighted by its contribution."""

    name = "stepsearch"
    first = True

    contribution: Source = option("uniform", "what says how much an output channel matters")
    steps: Literal["both", "weights", "activations"] = option("both", "which steps may change")
    candidates: int = option(12, "how many steps to try, for weights and for activations each")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.candidates <= 1000:
            raise PipelineError(f"candidates must be 1 to 1000, not {self.candidates}")

    def refine(self, graph: Graph, data: Dataset, context: Context) -> None:
        layers = [node for node in graph.nodes if has_placed_weights(node)]
        if not layers:
            return
        reference = float_network(graph)
        twins = {node.name: node for node in reference.nodes}
        shares = contributions(
            reference, [twins[x.name] for x in layers], self.contribution, data, context
        )
        context.findings["contribution"] = dict(shares)
        rows = _float_rows(reference, layers, data, context)
        corrects_bias = getattr(recorded(graph, context)[0], "correct_bias", False)
        families = _families(graph, layers)
        for quantizers, readers in context.reporter.progress(families, "searching steps"):
            input_ratios = self._input_ratios(quantizers)
            searches = [
                _LayerSearch(x, rows.pop(x), input_ratios, self._weight_ratios(x, context))
                for x in readers
            ]
            best = int(np.argmin(sum(s.losses(shares[s.layer.name]) for s in searches)))
            steps = [filter_steps(layer) for layer in readers]
            for quantizer in quantizers if best else ():
                graph.update(quantizer, step=quantizer.type.step * input_ratios[best])
            for search, old in zip(searches, steps, strict=True):
                layer = search.layer
                ratios = search.weight_choice(best, shares[layer.name])
                set_filter_steps(graph, layer, old * input_ratios[best] * ratios)
                if corrects_bias:
                    reset_bias(graph, layer)
                    shift_bias(graph, layer, search.mean_error(best))

    def _input_ratios(self, quantizers: list[Node]) -> Floats:
        if self.steps == "weights" or not all(map(_may_change, quantizers)):
            return np.ones(1)
        bits = min(x.type.dtype.bits for x in quantizers)  # activations have the longer tails
        return self._ratios(
            least_ratio(bits) ** 2.5, all(are_powers_of_two(x.type.step) for x in quantizers)
        )

    def _weight_ratios(self, layer: Node, context: Context) -> Floats:
        if self.steps == "activations" or context.target.weight_limit(layer):
            return np.ones(1)
        bits = layer.inputs[1].type.dtype.bits
        return self._ratios(least_ratio(bits), are_powers_of_two(filter_steps(layer)))

    def _ratios(self, least: float, pow2: bool) -> Floats:
        """The candidates, as multiples of the initial step."""
        if pow2:
            return np.array([1, 0.5, 0.25][: self.candidates])
        return np.geomspace(1, least, self.candidates)


class _LayerSearch:
    """The squared error of each filter of a layer, for each pair of input and weight steps."""

    def __init__(self, layer: Node, x: Array, input_ratios: Floats, weight_ratios: Floats) -> None:
        self.layer, self._weight_ratios = layer, weight_ratios
        source, quantizer = layer.inputs[:2]
        exact = constant_reals(original(quantizer), np.float32)
        self._weights = weights = self._grouped(exact)
        step, limits = quantizer.type.step, value_limits(quantizer)
        changes = [self._grouped(_on_grid(exact, step * r, *limits) - exact) for r in weight_ratios]
        step, *ends = (
            self._grouped(np.broadcast_to(per_weight(layer, a), exact.shape))[:, None, :, 0]
            for a in (source.type.step, source.bounds.lo, source.bounds.hi)
        )
        self._exact_mean = x.mean(1, keepdims=True)
        self._means: list[Array] = []
        self._errors = np.empty((len(input_ratios), len(weight_ratios), len(exact)))
        for i, ratio in enumerate(input_ratios):
            # With weights W + D, the error is (Xq - X) W + Xq D: two products give it for every D.
            xq = _on_grid(x, step * ratio, *ends)
            base = (xq - x) @ weights
            gram, cross = xq.swapaxes(1, 2) @ xq, xq.swapaxes(1, 2) @ base
            alone = np.square(base).sum(1, dtype=float)
            for j, change in enumerate(changes):
                joint = (change * (gram @ change + 2 * cross)).sum(1, dtype=float)
                self._errors[i, j] = (alone + joint).ravel() * (
                    layer.type.size / len(exact) / x.shape[1]
                )
            self._means.append(xq.mean(1, keepdims=True))

    def _grouped(self, weights: Array) -> Array:
        return by_group(self.layer, weights.reshape(len(weights), -1))

    def losses(self, shares: Floats) -> Floats:
        """For each input step, the weighted error with the best weight steps."""
        if shares_one_step(self.layer):
            return np.asarray((self._errors @ shares).min(1))
        return np.asarray(self._errors.min(1) @ shares)

    def weight_choice(self, input_choice: int, shares: Floats) -> Floats:
        errors = self._errors[input_choice]
        best = (errors @ shares).argmin() if shares_one_step(self.layer) else errors.argmin(0)
        return np.asarray(self._weight_ratios[best])

    def mean_error(self, input_choice: int) -> Array:
        """What the layer, with its weights as they now are, falls short by on average."""
        actual = self._grouped(constant_reals(self.layer.inputs[1], np.float32))
        return np.ravel(self._exact_mean @ self._weights - self._means[input_choice] @ actual)


def _on_grid(x: Array, step: Array, lo: Array, hi: Array) -> Array:
    step, lo, hi = (a.astype(np.float32) for a in (step, lo, hi))
    return np.asarray(rounded(x / step, lo, hi) * step)


def _may_change(quantizer: Node) -> bool:
    """Whether this is a placed quantizer that is neither wide nor fitted to integer inputs."""
    return (
        is_placed(quantizer)
        and isinstance(quantizer.op, Quantize)
        and quantizer.op.rounding == "half_up"
        and quantizer.type.dtype.bits < WIDE_BITS
        and not is_correction(quantizer.inputs[0])
    )


def _families(graph: Graph, layers: list[Node]) -> list[tuple[list[Node], list[Node]]]:
    """Quantizers and the layers that read them. A concatenation ties its operands together."""
    joined = joined_by_moves(graph)
    families: dict[Node, tuple[list[Node], list[Node]]] = {}
    for layer in layers:
        families.setdefault(joined[layer.inputs[0]], ([], []))[1].append(layer)
    for node in joined:
        if joined[node] in families and (node.op.form is not Form.SELECT or _pads_a_value(node)):
            families[joined[node]][0].append(node)
    return list(families.values())


def _pads_a_value(node: Node) -> bool:
    return bool(getattr(node.op, "value", 0))


def _row_size(layer: Node) -> int:
    return math.prod(layer.inputs[1].shape[1:-1]) * layer.inputs[0].type.channels


def _float_rows(
    reference: Graph, layers: list[Node], data: Dataset, context: Context
) -> dict[Node, Array]:
    """Each layer's float input, as rows; a sample of them, where there are many."""
    chosen = {
        x: chosen_rows(x, len(data), min(max(_ROW_ELEMENTS // _row_size(x), 1024), 16384))
        for x in layers
    }
    parts: dict[Node, list[Array]] = {layer: [] for layer in layers}
    names = {layer: original(layer.inputs[0]).name for layer in layers}
    done = 0
    for batch in Watcher(reference, list(names.values()), data, context).batches("reading inputs"):
        for layer, name in names.items():
            places, x = layer.type.size // layer.type.channels, batch[name]
            here = slice(*np.searchsorted(chosen[layer], np.array([done, done + len(x)]) * places))
            parts[layer].append(input_rows(layer, x, chosen[layer][here] - done * places))
        done += len(x)
    return {layer: np.concatenate(parts.pop(layer), 1) for layer in layers}
