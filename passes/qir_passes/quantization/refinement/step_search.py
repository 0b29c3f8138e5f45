"""The pass `stepsearch`."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qir import Context
from qir.data import Dataset
from qir.errors import PipelineError
from qir.ir import Array, Floats, Form, Graph, Node, Role, constant_reals
from qir.ops import Quantize
from qir.quantization import Refinement, float_network, has_placed_weights, is_placed, original
from qir_passes.accumulators import per_weight
from qir_passes.quantization.bias import reset_bias, shift_bias
from qir_passes.quantization.calibration.watcher import Watcher
from qir_passes.quantization.contribution import contributions
from qir_passes.quantization.grids import are_powers_of_two, least_ratio, rounded, value_limits
from qir_passes.quantization.placement import joined_by_moves
from qir_passes.quantization.refinement.rows import by_group, chosen_rows, input_rows
from qir_passes.quantization.scheme import Source, option
from qir_passes.quantization.sites import WIDE_BITS
from qir_passes.quantization.weights import (
    filter_steps,
    set_filter_steps,
    shares_one_step,
)

_JUDGED_WEIGHTS = 1 << 16  # of a layer, that choose its input step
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
        for layer in layers:  # a rounding from an earlier run holds for its own steps alone
            graph.update(layer.inputs[1], inputs=[original(layer.inputs[1])])
        families = _families(graph, layers)
        is_shared = any(map(shares_one_step, layers)) and self.steps != "activations"
        is_searched = any(len(self._input_ratios(quantizers)) > 1 for quantizers, _ in families)
        if self.contribution != "uniform" and not (is_shared or is_searched):
            context.reporter.warn(
                "stepsearch's contribution has no effect, since each step that it may change "
                "belongs to one filter alone"
            )
        for quantizers, readers in context.reporter.progress(families, "searching steps"):
            searches = [
                _LayerSearch(x, rows.pop(x), self._weight_ratios(x, context), shares[x.name])
                for x in readers
            ]
            ratios = self._input_ratios(quantizers)
            best = ratios[np.argmin([sum(s.loss(ratio) for s in searches) for ratio in ratios])]
            steps = [filter_steps(s.layer) * best * s.weight_choice(best) for s in searches]
            for quantizer in quantizers if best < 1 else ():
                graph.update(quantizer, step=quantizer.type.step * best)
            for search, chosen in zip(searches, steps, strict=True):
                set_filter_steps(graph, search.layer, chosen)
                if search.layer.inputs[-1].role is Role.CORRECTION:
                    reset_bias(graph, search.layer)
                    shift_bias(graph, search.layer, search.mean_error(best))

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
    """The squared error of a layer's filters, for any input step and each weight step."""

    def __init__(self, layer: Node, x: Array, weight_ratios: Floats, shares: Floats) -> None:
        self.layer, self._x, self._weight_ratios = layer, x, weight_ratios
        source, quantizer = layer.inputs[:2]
        exact = constant_reals(original(quantizer), np.float32)
        # A filter that contributes nothing still takes the best of its own steps.
        self._weights, self._shares = self._grouped(exact), shares.reshape(len(x), -1) + 1e-12
        step, limits = quantizer.type.step, value_limits(quantizer)
        self._changes = [
            self._grouped(_on_grid(exact, step * r, *limits) - exact) for r in weight_ratios
        ]
        self._input_grid = [
            self._grouped(np.broadcast_to(per_weight(layer, a), exact.shape))[:, None, :, 0]
            for a in (source.type.step, source.bounds.lo, source.bounds.hi)
        ]
        self._shared = shares_one_step(layer)

    def _grouped(self, weights: Array) -> Array:
        return by_group(self.layer, weights.reshape(len(weights), -1))

    def _quantized_input(self, ratio: float) -> Array:
        step, lo, hi = self._input_grid
        return _on_grid(self._x, step * ratio, lo, hi)

    def _errors(self, input_ratio: float, stride: int = 1) -> Floats:
        """[weight steps, every `stride`th filter], for one sample and weighted by contribution."""
        # With weights W + D, the error is (Xq - X) W + Xq D: two products give it for every D.
        xq, some = self._quantized_input(input_ratio), np.s_[..., ::stride]
        base = (xq - self._x) @ np.ascontiguousarray(self._weights[some])
        changes = np.concatenate([change[some] for change in self._changes], 2)
        cross = np.tile(xq.swapaxes(1, 2) @ base, len(self._changes))
        joint = 2 * (changes * cross).sum(1, dtype=float)
        _, rows, size = xq.shape
        if rows > size:
            joint += (changes * (xq.swapaxes(1, 2) @ xq @ changes)).sum(1, dtype=float)
        else:
            joint += np.square(xq @ changes).sum(1, dtype=float)
        errors = joint.reshape(len(xq), len(self._changes), -1).swapaxes(0, 1)
        errors = (errors + np.square(base).sum(1, dtype=float)) * self._shares[some]
        places = self.layer.type.size / self.layer.type.channels
        return np.asarray(errors.reshape(len(errors), -1) * (stride * places / rows))

    def loss(self, input_ratio: float) -> float:
        """The error with the best weight steps. A large layer is judged by some of its filters."""
        errors = self._errors(input_ratio, -(-self._weights.size // _JUDGED_WEIGHTS))
        return float(errors.sum(1).min() if self._shared else errors.min(0).sum())

    def weight_choice(self, input_ratio: float) -> Floats:
        errors = self._errors(input_ratio)
        best = errors.sum(1).argmin() if self._shared else errors.argmin(0)
        return np.asarray(self._weight_ratios[best])

    def mean_error(self, input_ratio: float) -> Array:
        """What the layer, with its weights as they now are, falls short by on average."""
        actual = self._grouped(constant_reals(self.layer.inputs[1], np.float32))
        exact, quantized = (
            x.mean(1, keepdims=True) for x in (self._x, self._quantized_input(input_ratio))
        )
        return np.ravel(exact @ self._weights - quantized @ actual)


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
        and quantizer.inputs[0].role is not Role.CORRECTION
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
