"""The passes `calibrate` and `quantize`."""

from collections import deque
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from qir import Context
from qir.data import Dataset
from qir.ir import Floats, Graph, Node, Stage, Trait, decompose
from qir.ops import BUILT_IN
from qir.quantization import (
    calibration_of,
    float_network,
    is_placed,
    original,
    replay,
    some_samples,
)
from qir.state import loop_data, loops, set_body
from qir_passes.integer_inputs import declare_integer_inputs
from qir_passes.lowering import Lower
from qir_passes.pruning import prune
from qir_passes.quantization.attention import fuse_attention
from qir_passes.quantization.batch_norm import fold_batch_norms, has_float_weights
from qir_passes.quantization.bias import cancel_mean_error
from qir_passes.quantization.calibration.ranges import Ranges, judged
from qir_passes.quantization.contribution import channel_weights
from qir_passes.quantization.embeddings import has_float_table, keep_indices_whole, quantize_table
from qir_passes.quantization.placement import Placement
from qir_passes.quantization.scheme import Scheme, option
from qir_passes.quantization.sensitivity import noise_gains
from qir_passes.quantization.state import place_feedback, typed_body
from qir_passes.quantization.survey import FINE_BITS, Survey
from qir_passes.quantization.weights import quantize_weights


@dataclass(frozen=True)
class Calibrate(Scheme):
    """Fold batch norms, then give weights and activations quantizers, from calibration data."""

    name = "calibrate"
    needs = (Stage.FLOAT, Stage.QUANTIZED)
    leaves = Stage.QUANTIZED

    def run(self, graph: Graph, context: Context) -> Graph:
        data = context.calibration("quantizing a float model", graph)
        if any(map(is_placed, graph.nodes)):
            is_done = context.history and calibration_of(context) == self
            return graph if is_done else replay(float_network(graph), context, self)
        graph.remove_dead()
        decompose(
            graph, lambda node: bool(type(node.op) in BUILT_IN or node.op.lowering("integer"))
        )
        keep_indices_whole(graph)
        declare_integer_inputs(graph, context)
        options = _fold_keeping_options(graph, context)
        _fuse_keeping_options(graph, options)
        reference = graph.copy()
        for x in filter(has_float_table, graph.nodes):
            quantize_table(graph, x, self.overridden(options.get(x, {}), x.name).embeddings)
        placement = Placement(graph, self, options, place_feedback(graph, data, options))
        placement.place()
        # A layer that reads unrounded values is left to lowering, which gives it wide weights.
        layers = [x for x in graph.nodes if has_float_weights(x) and not x.inputs[0].is_float]
        if placement.sites or layers:
            self._calibrate(graph, reference, placement, layers, options, context)
        steps = {node.name: own for node, own in loop_data(reference, data).items()}
        for loop in loops(graph):
            scheme = self.overridden(options.get(loop[0], {}), loop[0].name)
            scheme = replace(scheme, edges=2)  # every layer of a body is its first and its last
            set_body(
                graph,
                loop,
                Calibrate(**asdict(scheme)).run(
                    typed_body(loop[0]), replace(context, calib=steps[loop[0].name])
                ),
            )
        return graph

    def _calibrate(
        self,
        graph: Graph,
        reference: Graph,
        placement: Placement,
        layers: list[Node],
        options: dict[Node, dict[str, Any]],
        context: Context,
    ) -> None:
        data = context.calibration(self.name, graph)
        if (some := some_samples(reference, data, self.samples)) is not data:
            deque(data.batches(16), 0)  # reading checks a sample, and none may be bad unnoticed
        watched = [site.node for site in placement.sites] + [layer.inputs[0] for layer in layers]
        watched += [judged(graph, site) for site in placement.sites]
        ranges = Ranges(reference, [original(node) for node in watched], some, context)
        gains = noise_gains(graph, {s.node: ranges.scales(s) for s in placement.sites if s.in_tail})
        schemes = {x: self._of_layer(x, placement.survey, options.get(x, {})) for x in layers}
        mixing = {x: schemes[x].weights for x in layers if getattr(x.op, "groups", 1) == 1}
        weighed = [site.node for site in placement.sites if not site.in_tail] + list(mixing)
        judged_gains = gains | self._measured(reference, weighed, gains, some, context)
        ranges.calibrate(graph, placement.sites, judged_gains, mixing)
        for layer, scheme in schemes.items():
            quantize_weights(graph, layer, scheme, gains[layer], context.target)
            if scheme.correct_bias:
                x = layer.inputs[0]
                cancel_mean_error(graph, layer, ranges.mean(x), ranges.offset(x))

    def _measured(
        self,
        reference: Graph,
        nodes: list[Node],
        gains: dict[Node, Floats],
        data: Dataset,
        context: Context,
    ) -> dict[Node, Floats]:
        """The gains of `nodes`, shared out among their channels by `contribution`."""
        if self.contribution == "uniform":
            return {}
        if self.calibrator not in (None, "holdout", "weighted") and not (
            self.balance and self.activation_steps == "channel"
        ):
            context.reporter.warn(
                f"contribution has no effect on the {self.calibrator} calibrator, unless steps per "
                "channel are balanced"
            )
        tensors = [reference.named[original(node).name] for node in nodes]
        weights = channel_weights(reference, tensors, self.contribution, data, context)
        measured = {x: gains[x].mean() * weights[original(x).name] for x in nodes}
        return measured | {original(x): gain for x, gain in measured.items()}

    def _of_layer(self, layer: Node, survey: Survey, options: dict[str, Any]) -> Scheme:
        # A transform's rounded weights would leak loud bins into quiet ones, before a logarithm.
        least = FINE_BITS if layer in survey.spectral else self.edges * survey.is_edge(layer)
        scheme = replace(self, weights=max(self.weights, least)).overridden(options, layer.name)
        return replace(scheme, weights=min(scheme.weights, self.widest))


@dataclass(frozen=True)
class QuantizeModel(Scheme):
    """`calibrate`, `lower` and `prune`: from a float network to a finished integer program."""

    name = "quantize"
    needs = Calibrate.needs
    leaves = Stage.INTEGER

    accumulator: int | None = option(None, "bits of the accumulator; products lose bits to fit")

    def run(self, graph: Graph, context: Context) -> Graph:
        scheme = {field.name: getattr(self, field.name) for field in fields(Scheme)}
        graph = Calibrate(**scheme).run(graph, context)
        return prune(Lower(self.accumulator).run(graph, context))


def _fold_keeping_options(graph: Graph, context: Context) -> dict[Node, dict[str, Any]]:
    """Fold batch norms. Overrides match before that, and pass to the layer that absorbs theirs."""
    options = context.layer_options(graph)
    layers = {node: node.variables[0] for node in graph.nodes if node.has(Trait.AFFINE)}
    fold_batch_norms(graph)
    for node, layer in layers.items():
        if node not in graph:
            layers[node] = layer = layer if layer in graph else layers[layer]
            options[layer] = options.pop(node, {}) | options.get(layer, {})
    return options


def _fuse_keeping_options(graph: Graph, options: dict[Node, dict[str, Any]]) -> None:
    """Fuse attention. The layers that this makes take the overrides of those that they replace."""
    by_origin = {node.origin: own for node, own in options.items()}
    with graph.recording() as added:
        fuse_attention(graph)
    options.update({node: by_origin[node.origin] for node in added if node.origin in by_origin})
