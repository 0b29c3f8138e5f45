"""A classifier reads only the last step of a recurrent layer, so the others need no memory."""

from dataclasses import replace

import numpy as np

from qir import Graph, Layer, Match, Node, ops, rule

_LOOP = Layer(ops.Scan, name="loop")


@rule(Layer(ops.Slice, _LOOP), Layer(ops.Slice, Layer(ops.Reshape, _LOOP)))
def keep_last_step(graph: Graph, match: Match) -> Node | None:
    part, loop = match.root, match["loop"]
    scan, kind = loop.op, loop.type
    outputs = scan.body.outputs
    finals = [x.op.next for x, y in scan.body.state.items() if y is outputs[scan.result]]
    if scan.is_final or not finals:
        return None
    places = np.arange(kind.size).reshape(1, *part.inputs[0].shape)
    last = places.reshape(loop.shape[0], -1)[0 if scan.reverse else -1]
    if not np.array_equal(part.op.compute(places).ravel(), last):
        return None
    op, name = replace(scan, result=finals[0]), loop.name
    graph.rename(loop, f"{name}.sequence")
    final = graph.add(op, *loop.inputs, name=name, dtype=kind.dtype, step=kind.step, zero=kind.zero)
    return graph.add(ops.Reshape(part.shape), final)
