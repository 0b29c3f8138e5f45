"""Narrower weights for a network that is already in fixed point."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from qir import Context, Pass
from qir.integer_forms import Affine, Grid, add_rescale
from qir.ir import Graph, Node, Role, Stage, constant_reals, constant_values
from qir.ops import Linear, Quantize, Rescale
from qir.pipeline import DEFAULTS
from qir.quantization import original
from qir_passes.accumulators import per_weight
from qir_passes.lowering import MULTIPLIER_TOLERANCE
from qir_passes.quantization.batch_norm import has_float_weights
from qir_passes.quantization.scheme import option


@dataclass(frozen=True)
class Requantize(Pass):
    """Round again the weights of a fixed-point network, where an override gives them fewer bits.

    Every other layer, and every activation, keeps its width.
    """

    name = "requantize"
    needs = (Stage.QUANTIZED, Stage.INTEGER)
    leaves = Stage.INTEGER

    then: str = option("int8", "the pipeline that rounds those weights", kind="pipeline")

    def run(self, graph: Graph, context: Context) -> Graph:
        lowered = {
            node.name
            for node, given in context.layer_options(graph).items()
            if can_round(node) and given.get("weights", np.inf) < weight_bits(node)
        }
        opened = with_float_weights(graph, lowered)
        if not any(map(has_float_weights, opened.live_nodes)):
            return context.run(graph, DEFAULTS[graph.stage])
        sums = {
            reader.name for x in opened.nodes if x.name in lowered for reader in opened.readers(x)
        }
        sums -= graph.named.keys()
        program = context.run(opened, self.then)
        for node in program.nodes:
            if node.name in sums and node in program:
                _merge_into_reader(program, node)
        return program


def weight_bits(layer: Node) -> int:
    return layer.inputs[1].type.dtype.bits


def can_round(node: Node) -> bool:
    """Whether `node` is a layer whose weights can take another width."""
    if not isinstance(node.op, Linear) or node.is_constant:
        return False
    return node.is_float or max(node.inputs[0].type.step.ndim, node.type.step.ndim) <= 1


def with_float_weights(graph: Graph, names: Collection[str]) -> Graph:
    """A copy in which the named layers are float ones, for `calibrate` to find."""
    graph = graph.copy()
    for layer in graph.nodes:
        if layer.name not in names or layer.inputs[1].is_float:
            continue
        if layer.is_float:
            x, weights, *bias = layer.inputs
            reals = graph.constant(constant_reals(original(weights)), f"{layer.name}.weights")
            graph.update(layer, inputs=(x, reals, *bias))
        else:
            _open_integer_layer(graph, layer)
    for node in graph.nodes:  # or `calibrate` would start again, and forget every width
        if original(node) is not node:
            graph.mark(node, role=Role.LAYER)
    return graph


def _open_integer_layer(graph: Graph, layer: Node) -> None:
    """Make it a float layer, and then a quantizer that gives its readers the sums they expect."""
    assert isinstance(layer.op, Linear)
    x, name, kind, bounds = layer.inputs[0], layer.name, layer.type, layer.bounds
    values = constant_values(layer.inputs[1]) / 2.0**layer.op.product_shift
    weights = (values.T * kind.step).T / per_weight(layer, x.type.step)
    parameters = (
        graph.constant(weights, f"{name}.weights"),
        graph.constant(layer.op.bias(layer) * kind.step, f"{name}.bias"),
    )
    opened = graph.add(replace(layer.op, product_shift=0), x, *parameters)
    op = Quantize(rounding="half_up", lo=min(bounds.least, 0), hi=max(bounds.greatest, 0))
    graph.replace(
        layer, graph.add(op, opened, name=f"{name}.sum", dtype=kind.dtype, step=kind.step)
    )
    graph.rename(opened, name)


def _merge_into_reader(program: Graph, inner: Node) -> None:
    """One rescale in place of two, so that the layer stays as fast as it was."""
    outer = program.sole_reader(inner)
    if not (outer and isinstance(outer.op, Rescale) and isinstance(inner.op, Rescale)):
        return
    value = Affine(outer.shape).shifted(outer.op.bias)
    for x, multiplier in zip(outer.inputs, outer.op.multipliers, strict=True):
        term = _unrounded(inner) if x is inner else Affine.of(x, 1.0)
        value = value.plus(term.scaled(multiplier))
    grid = replace(Grid.of(outer), rounding="floor" if outer.op.rounding == "floor" else "half_up")
    value, name = value.scaled(grid.step / 2.0**outer.op.shift), outer.name
    merged = add_rescale(program, value, grid, name, MULTIPLIER_TOLERANCE)
    program.replace(outer, merged)
    program.rename(merged, name)


def _unrounded(node: Node) -> Affine:
    assert isinstance(node.op, Rescale)
    terms = zip(node.inputs, (m.astype(np.float64) for m in node.op.multipliers), strict=True)
    return Affine(node.shape, tuple(terms)).shifted(node.op.bias).scaled(0.5**node.op.shift)
