"""An example pass, written as a rewrite rule: `qir compile MODEL --plugin THIS_FILE -p merge`."""

from dataclasses import dataclass

import numpy as np

import qir
from qir.ir import constant_reals
from qir.ops import Conv


def is_plain(node: qir.Node[Conv]) -> bool:
    return node.op.groups == 1 and all(x.is_float for x in node.inputs[1:])


def is_pointwise(node: qir.Node[Conv]) -> bool:
    one_pixel = node.inputs[1].shape[1:3] == node.op.strides == (1, 1) and not any(node.op.pads)
    return is_plain(node) and one_pixel


def parameters(node: qir.Node[Conv]) -> tuple[np.ndarray, np.ndarray]:
    weights, *bias = map(constant_reals, node.inputs[1:])
    return weights, bias[0] if bias else np.zeros(len(weights))


@qir.rule(qir.Layer(Conv, qir.Layer(Conv, "x", where=is_plain), where=is_pointwise))
def merge_convolutions(graph: qir.Graph, match: qir.Match) -> qir.Node:
    """`W2 (W1 * x + b1) + b2` is `(W2 W1) * x + (W2 b1 + b2)`."""
    first, second = match.layers
    (w1, b1), (w2, b2) = parameters(first), parameters(second)
    mixing = w2[:, 0, 0, :]  # weights are [outputs, height, width, inputs]
    weights = graph.constant(np.einsum("om,mhwi->ohwi", mixing, w1))
    return graph.add(first.op, match["x"], weights, graph.constant(mixing @ b1 + b2))


@dataclass(frozen=True)
class Merge(qir.Pass):
    """Merge each convolution with a 1 x 1 convolution that directly follows it."""

    name = "merge"
    needs = (qir.Stage.FLOAT,)

    def run(self, graph: qir.Graph, context: qir.Context) -> None:
        merged = qir.rewrite(graph, merge_convolutions)
        context.reporter.note(f"merged {merged} pairs of convolutions")


@qir.hookimpl
def qir_passes() -> list[type[qir.Pass]]:
    return [Merge]
