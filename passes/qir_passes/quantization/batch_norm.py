"""Folding batch norms, and any other constant scale or shift, into the layer before them."""

from dataclasses import dataclass

import numpy as np

from qir.ir import Floats, Graph, Node, Stage
from qir.ir.arrays import collapsed
from qir.ir.evaluate import constant_reals
from qir.ops import Add, BatchNorm, Div, Linear, Mul, Sub
from qir.pipeline.context import Context
from qir.plugins.components import Pass


@dataclass(frozen=True)
class FoldBatchNorm(Pass):
    """Fold each batch norm, scale or shift into the float convolution or dense layer before it."""

    name = "foldbn"
    needs = (Stage.FLOAT, Stage.QUANTIZED)

    def run(self, graph: Graph, context: Context) -> None:
        fold_batch_norms(graph)


def fold_batch_norms(graph: Graph) -> dict[Node, Node]:
    """Returns the layer that each removed node went into."""
    folded = {}
    for layer in graph.nodes:
        if not has_float_weights(layer):
            continue
        scale, shift, last = np.ones(layer.type.channels), bias_of(layer), layer
        while (reader := graph.sole_reader(last)) and (affine := channel_affine(reader)):
            scale, shift, last = scale * affine[0], shift * affine[0] + affine[1], reader
            folded[reader] = layer
        if last is not layer:
            weights = constant_reals(layer.inputs[1])
            set_parameters(graph, layer, (weights.T * scale).T, shift)
            graph.replace(last, layer)
    return folded


def has_float_weights(node: Node) -> bool:
    return isinstance(node.op, Linear) and not node.is_constant and node.inputs[1].is_float


def bias_of(layer: Node) -> Floats:
    has_bias = len(layer.inputs) > 2
    return constant_reals(layer.inputs[2]) if has_bias else np.zeros(layer.type.channels)


def set_parameters(graph: Graph, layer: Node, weights: Floats, bias: Floats) -> None:
    """Give `layer` constants of its own, since another layer may share the old ones."""
    names = f"{layer.name}.weights", f"{layer.name}.bias"
    constants = [graph.constant(array, "parameter") for array in (weights, bias)]
    graph.update(layer, inputs=(layer.inputs[0], *constants))
    for constant, name in zip(constants, names, strict=True):
        graph.rename(constant, name)


def channel_affine(node: Node) -> tuple[Floats, Floats] | None:
    """The scale and shift, per tensor or per channel, if `node` applies only that to one tensor."""
    if isinstance(node.op, BatchNorm):
        return node.op.affine(node)
    if node.letter != "S" or not node.is_float or node.shape != node.variables[0].shape:
        return None
    constant_first = node.inputs[0].is_constant
    value = collapsed(constant_reals(node.inputs[0 if constant_first else 1]))
    if value.ndim > 1 or not np.isfinite(value).all():
        return None
    one, zero = np.ones(()), np.zeros(())
    match node.op:
        case Add():
            return one, value
        case Sub():
            return (-one, value) if constant_first else (one, -value)
        case Mul():
            return value, zero
        case Div() if value.all():
            return 1 / value, zero
    return None
