"""Estimates that spare a search most of its trials, all from one run of the quantizer."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property

import numpy as np

from qir import Context, Cost, Override
from qir.accuracy import Cause, Kind, Measurer, attribute, operations
from qir.data import Dataset
from qir.ir import DType, Graph, Node, Stage, ancestry
from qir.ops import Linear
from qir.pipeline import Step, plan, run_pipeline
from qir.quantization import float_network, is_placed, original, spread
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
_WORK = 1e12  # multiply-accumulates for attributing the error to the layers
_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 128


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

    def _causes(self, kind: Kind) -> list[Cause]:
        graphs = self._graph.copy(), float_network(self._graph)
        for graph in graphs:
            # A softmax hides the noise of all but a few samples, so its logits stand in for it.
            graph.set_outputs({name: logits_of(y) or y for name, y in graph.outputs.items()})
        work = len(self._layers) * sum(map(operations, self._graph.live_nodes))
        count = int(np.clip(_WORK / (work + 1), _FEWEST_SAMPLES, _MOST_SAMPLES))
        data = self._data.subset(spread(len(self._data), count))
        quantized, exact = graphs
        measured = Measurer(exact, data, self._context, "numpy", labelled=False).measure(quantized)
        return attribute(measured, [kind], _WORK).causes

    def cost(self, weights: Mapping[str, int], activations: Mapping[str, int]) -> Cost:
        """What a program with these widths takes, from one that only has its structure."""
        sketch = self._graph.copy()
        for name, bits in weights.items():
            _set_bits(sketch, sketch.named[name].inputs[1], bits)
        for name, bits in activations.items():
            _set_bits(sketch, sketch.named[self._stored[name].name], bits)
        target = self._context.target
        return target.cost(prune(lower(sketch, shuffles=target.shuffles)))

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
        losses = dict.fromkeys(self._layers, 0.0)
        for cause in self._causes(Kind.WEIGHTS):
            if cause.layer in losses:
                losses[cause.layer] += float(cause.noise.sum())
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
        noise = {cause.tensor.name: cause.noise.sum() for cause in self._causes(Kind.ROUNDING)}
        return {
            name: float(noise.get(x.name, 0) * 4.0 ** (x.type.dtype.bits - _BITS))
            for name, x in self._stored.items()
        }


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
