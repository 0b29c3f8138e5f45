"""Folding batch norms, and any other constant scale or shift, into the layer before them."""

from dataclasses import dataclass

import numpy as np

from qir import Context, Pass
from qir.ir import Floats, Graph, Node, Stage, Trait, constant_reals
from qir.ops import channel_affine
from qir.patterns import Layer, Match, rewrite, rule


@dataclass(frozen=True)
class FoldBatchNorm(Pass):
    """Fold each batch norm, scale or shift into the float convolution or dense layer before it."""

    name = "foldbn"
    needs = (Stage.FLOAT, Stage.QUANTIZED)

    def run(self, graph: Graph, context: Context) -> None:
        fold_batch_norms(graph)


def fold_batch_norms(graph: Graph) -> None:
    rewrite(graph, _fold_scales)


@rule(Layer(Trait.WEIGHTED, where=lambda node: has_float_weights(node)))
def _fold_scales(graph: Graph, match: Match) -> Node | None:
    """A whole run of scales and shifts at once, so that the weights are rounded once."""
    layer = last = match.root
    scale, shift = np.ones(layer.type.channels), bias_of(layer)
    while (reader := graph.sole_reader(last)) and (affine := channel_affine(reader)):
        scale, shift, last = scale * affine[0], shift * affine[0] + affine[1], reader
    if last is layer:
        return None
    set_parameters(graph, layer, (constant_reals(layer.inputs[1]).T * scale).T, shift)
    graph.replace(last, layer)
    graph.mark(layer, last.origin)
    return layer


def has_float_weights(node: Node) -> bool:
    return node.has(Trait.WEIGHTED) and not node.is_constant and node.inputs[1].is_float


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
