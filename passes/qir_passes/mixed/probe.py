"""Estimates that spare a search most of its trials, all from one run of the quantizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property

import numpy as np

from qir.data import Dataset
from qir.ir import Array, DType, Graph, Node, Stage
from qir.ir.evaluate import constant_reals
from qir.ir.graph import ancestry
from qir.ops import Linear, Quantize
from qir.pipeline.context import Context, Override
from qir.pipeline.plan import Step, plan
from qir.pipeline.run import run_pipeline
from qir.plugins.components import Cost
from qir.quantization import float_network, is_placed, original, spread
from qir.summary import operations
from qir_passes.lowering import lower
from qir_passes.mixed.judge import logits_of
from qir_passes.mixed.requantize import with_float_weights
from qir_passes.pruning import prune
from qir_passes.quantization.quantize import Calibrate, QuantizeModel
from qir_passes.quantization.refinement.feedback import ErrorFeedback
from qir_passes.quantization.scheme import Scheme

_BITS = 4  # the width at which losses are measured; each bit less makes four times the noise
# Fitted to whole runs with one layer lowered: the filter size at which half of the noise goes.
_INPUTS_HALF_UNDONE, _MOST_UNDONE = 64, 4
# In a deep network neighbours are measured together, so that the work stays linear.
_NODES_IN_ALL_RUNS, _FEWEST_RUNS = 30_000, 8
_WORK = 5e11  # operations for all the runs
_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 256


class Probe:
    """`source`, quantized as the pipeline `then` does it, with `layers` at one low width."""

    def __init__(
        self, source: Graph, layers: Sequence[str], then: str, data: Dataset, context: Context
    ) -> None:
        self._layers, self._data, self._context = layers, data, context
        self._given = set(source.named)
        opened = with_float_weights(source, set(layers))
        overrides = (*(Override({"weights": _BITS}, name) for name in layers), *context.overrides)
        steps = [] if opened.stage is Stage.INTEGER else _until_quantized(then, context)
        self._feeds_back = any(isinstance(step.action, ErrorFeedback) for step in steps)
        self._graph = run_pipeline(
            opened, steps, replace(context, overrides=overrides, findings={})
        )
        self._exact = float_network(self._graph)
        # A softmax hides the noise of all but a few samples, so its logits stand in for it.
        self._logits = {name: logits_of(y) for name, y in self._exact.outputs.items()}
        self._exact.set_outputs({k: self._logits[k] or y for k, y in self._exact.outputs.items()})

    def cost(self, weights: Mapping[str, int], activations: Mapping[str, int]) -> Cost:
        """What a program with these widths takes, from one that only has its structure."""
        sketch = self._graph.copy()
        for name, bits in weights.items():
            _set_bits(sketch, sketch.named[name].inputs[1], bits)
        for name, bits in activations.items():
            _set_bits(sketch, sketch.named[self._stored[name].name], bits)
        return self._context.target.cost(prune(lower(sketch)))

    @cached_property
    def _stored(self) -> dict[str, Node]:
        """The quantizers of the activations that an override can narrow."""
        options = self._context.layer_options(self._graph)
        pinned = {node for node, given in options.items() if "activations" in given}
        for node in self._graph.nodes:  # the user's width for a layer reaches the next quantizer
            if any(x in pinned and x.is_float for x in node.variables):
                pinned.add(node)
        return {
            original(node).name: node
            for node in self._graph.live_nodes
            if is_placed(node) and not node.is_constant and node.type.dtype.bits <= 8
            if node not in pinned and node.name not in self._given
        }

    @property
    def activations(self) -> dict[str, int]:
        """The width of each activation that qir chose and stores in a byte or less."""
        return {name: node.type.dtype.bits for name, node in self._stored.items()}

    def loss(self, layer: str, bits: int) -> float:
        """The power of the noise at the outputs, if only this layer's weights are rounded."""
        return float(self._weight_losses[layer] * 4.0 ** (_BITS - bits))

    @cached_property
    def _weight_losses(self) -> dict[str, float]:
        def round_weights(graph: Graph, layer: Node) -> None:
            rounded = map(constant_reals, self._graph.named[layer.name].inputs[1:])
            graph.update(layer, inputs=(layer.inputs[0], *map(graph.constant, rounded)))

        losses = self._losses(self._layers, round_weights, "measuring each layer's loss")
        if not self._feeds_back:
            return losses
        # Later layers, fitted to their real input, undo noise that depends on few values.
        for node in self._before_weights() & {self._graph.named[name] for name in losses}:
            inputs = node.inputs[1].type.size / node.type.channels
            losses[node.name] /= min(1 + _INPUTS_HALF_UNDONE / inputs, _MOST_UNDONE)
        return losses

    def _before_weights(self) -> set[Node]:
        """The nodes that a layer with weights depends on."""
        layers = (node for node in self._graph.live_nodes if isinstance(node.op, Linear))
        return set(ancestry(layer.inputs[0] for layer in layers))

    @cached_property
    def activation_losses(self) -> dict[str, float]:
        """The same for each activation, at one low width."""

        def round_result(graph: Graph, node: Node) -> None:
            kind = self._stored[node.name].type
            quantizer = graph.add(
                Quantize(), node, dtype=kind.dtype, step=kind.step, zero=kind.zero
            )
            _set_bits(graph, quantizer, _BITS)
            graph.replace(node, quantizer)

        return self._losses(list(self._stored), round_result, "measuring each activation's loss")

    def _losses(
        self, names: Sequence[str], disturb: Callable[[Graph, Node], None], doing: str
    ) -> dict[str, float]:
        runs = max(_NODES_IN_ALL_RUNS // len(self._exact.nodes), _FEWEST_RUNS)
        groups = np.array_split(np.arange(len(names)), min(len(names), runs))
        work = len(groups) * sum(map(operations, self._exact.live_nodes))
        count = int(np.clip(_WORK / work, _FEWEST_SAMPLES, _MOST_SAMPLES))
        x = self._data.read(spread(len(self._data), count)).x
        reference, losses = self._outputs(self._exact, x), dict[str, float]()
        for group in self._context.reporter.progress(groups, doing, len(groups)):
            graph = self._exact.copy()
            for i in group:
                disturb(graph, graph.named[names[i]])
            pairs = zip(self._outputs(graph, x), reference, strict=True)
            noise = sum(np.square(y - r, dtype=np.float64).sum() / len(y) for y, r in pairs)
            losses |= {names[i]: float(noise) / len(group) for i in group}
        return losses

    def _outputs(self, graph: Graph, x: Mapping[str, Array]) -> list[Array]:
        """Only the part of the outputs in which noise would last, and would matter."""
        outputs = self._context.simulator(graph).run(x)
        if self._feeds_back and len(self._data) > 1:
            outputs = {name: y - y.mean(0) for name, y in outputs.items()}
        return [y - y.mean(-1, keepdims=True) if self._logits[k] else y for k, y in outputs.items()]


def _until_quantized(pipeline: str, context: Context) -> list[Step]:
    """The steps that place and refine quantizers, without those that make an integer program."""
    kept = []
    for step in plan(pipeline, context.registry, Stage.FLOAT):
        action = step.action
        if isinstance(action, QuantizeModel):
            action = Calibrate(**{f.name: getattr(action, f.name) for f in fields(Scheme)})
        elif action.leaves is Stage.INTEGER:
            break
        elif isinstance(action, ErrorFeedback):
            action = replace(action, alone=True)
        kept.append(replace(step, action=action))
    return kept if any(s.action.leaves for s in kept) else [*kept, Step(Calibrate())]


def _set_bits(graph: Graph, quantizer: Node, bits: int) -> None:
    """Give a quantizer another width over the same range."""
    kind = quantizer.type
    dtype = DType.integer(bits, signed=kind.dtype.signed)
    ratio = (dtype.hi - dtype.lo) / (kind.dtype.hi - kind.dtype.lo)
    zero = np.rint(kind.zero * ratio).astype(np.int64)
    op = replace(quantizer.op, lo=None, hi=None)  # type: ignore[call-arg]
    graph.update(quantizer, op, dtype=dtype, step=kind.step / ratio, zero=zero)
