"""Sums that mean less than they spell."""

import numpy as np

from qir import ops
from qir.ir import Graph
from qir_frontends.builder.idioms.matching import with_constant


def attach_biases(graph: Graph) -> None:
    """A constant added to each channel of a layer that has no bias becomes its bias."""
    for node in graph.nodes:
        if not isinstance(node.op, ops.Add) or not (pair := with_constant(node)):
            continue
        layer, bias = pair
        if not isinstance(layer.op, ops.Linear) or not isinstance(bias.op, ops.Constant):
            continue
        channels = layer.shape[-1:]
        if len(layer.inputs) > 2 or graph.sole_reader(layer) is not node or len(bias.shape) > 1:
            continue
        if bias.shape != channels:
            if channels != (1,):
                continue
            stored, kind = np.reshape(bias.op.stored, channels), bias.type
            name = bias.name
            graph.rename(bias, f"{name}.scalar")
            bias = graph.constant(stored, name, kind.dtype, kind.step, kind.zero)
        graph.update(layer, inputs=(*layer.inputs, bias))
        graph.replace(node, layer)
