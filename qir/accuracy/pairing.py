"""Finds, for each tensor that a program stores, the tensor of the source that it stands for.

A tensor's origin says which that is, and its values say which channels pruning has left. A pass
that scales channels, and undoes that further on, says so by setting
`graph.meta["scaled_channels"]`; a channel's gain is then no error.
"""

from typing import NamedTuple

import numpy as np

from qir.accuracy.measurer import counterparts
from qir.accuracy.tracing import Tracer
from qir.ir import Array, Form, Graph, Ints, Node, Role

_ROWS = 4096  # positions enough to tell channels apart


class Twin(NamedTuple):
    node: Node
    channels: Ints | None  # those that the program kept, if not all
    gain: Array | float = 1.0  # by which a pass has scaled each of them

    def kept(self, x: Array) -> Array:
        """Of a tensor of the source, what the program has too."""
        return np.asarray((x if self.channels is None else x[..., self.channels]) * self.gain)

    def filled(self, x: Array, others: Array) -> Array:
        """A tensor of the program, with the channels that it lacks taken from `others`."""
        if self.channels is None:
            return x / self.gain
        whole = others.copy()
        whole[..., self.channels] = x / self.gain
        return whole


def is_stored(node: Node) -> bool:
    """Whether `node` is a rounded tensor or a float one, as opposed to an exact sum or a copy."""
    if node.op.form is Form.SOURCE:
        return True
    return node.op.form is not Form.SELECT and (node.is_float or node.op.form is not Form.EXACT)


def stored_tensors(graph: Graph) -> list[Node]:
    """Those of `is_stored`, and any exact sums that are outputs."""
    ends = set()
    for node in graph.outputs.values():
        while node.op.form is Form.SELECT and len(node.variables) == 1:
            (node,) = node.variables
        ends.add(node)
    tensors = (node for node in graph.live_nodes if not node.is_constant)
    return [x for x in tensors if is_stored(x) or (x in ends and x.op.form is Form.EXACT)]


def pair(ours: Tracer, theirs: Tracer) -> dict[Node, Twin]:
    """The twin of each stored tensor that has one. Both tracers have been fed the same batch."""
    program, source = ours.graph, theirs.graph
    outputs = {
        program.outputs[a]: source.outputs[b] for a, b in counterparts(program, source).items()
    }
    by_name = {node.name: node for node in theirs.layers}
    by_origin = {x.origin: x for x in (*source.inputs, *theirs.layers) if x.role is not Role.PART}
    inputs = dict(zip(program.inputs, source.inputs, strict=True))
    inputs |= {x: by_origin[x.origin] for x in inputs if by_origin.get(x.origin) in source.inputs}
    claims = {twin: node for node, twin in inputs.items() if _could_be(node, twin)}
    for node in (x for x in stored_tensors(program) if x.inputs):
        namesake = by_name.get(node.name)
        if not (namesake and (namesake.origin, namesake.role) == (node.origin, node.role)):
            namesake = None if node.role is Role.PART else by_origin.get(node.origin)
        twin = outputs.get(node) or namesake
        # Of two tensors that stand for one, the later holds the error of both.
        if twin and twin.variables and _could_be(node, twin):
            claims[twin] = node
    scaled = bool(program.meta.get("scaled_channels"))
    return {
        node: _twin(twin, theirs.reals(twin), ours.reals(node), scaled and node not in outputs)
        for twin, node in claims.items()
    }


def _could_be(node: Node, twin: Node) -> bool:
    same_places = len(node.shape) == len(twin.shape) and node.shape[:-1] == twin.shape[:-1]
    return same_places and node.type.channels <= twin.type.channels


def _twin(node: Node, truth: Array, x: Array, scaled: bool) -> Twin:
    twin = Twin(node, _kept_channels(x, truth))
    if not scaled or not node.shape:
        return twin
    kept, others = twin.kept(truth).astype(np.float64), tuple(range(x.ndim - 1))
    gain = (kept * x).sum(others) / np.maximum(np.square(kept).sum(others), 1e-300)
    return twin._replace(gain=np.where(gain > 0, gain, 1).astype(np.float32))


def _kept_channels(part: Array, whole: Array) -> Ints | None:
    """The channels of `whole`, in rising order, that are most like those of `part`."""
    if part.shape == whole.shape:
        return None
    a, b = (x.reshape(-1, x.shape[-1]) for x in (part, whole))
    a, b = (x[:: -(-len(x) // _ROWS)].astype(np.float64) for x in (a, b))
    distance = -(a.T @ b) / np.maximum(np.linalg.norm(b, axis=0), 1e-300)  # whatever their gains
    # totals[j][k] is the least distance up to channel j, if k channels are gone by then.
    gone = b.shape[1] - a.shape[1]
    totals = [np.zeros(gone + 1)]
    for j, row in enumerate(distance):
        totals.append(row[j : j + gone + 1] + np.minimum.accumulate(totals[-1]))
    channels = np.arange(a.shape[1])
    for j in reversed(range(len(channels))):
        gone = int(totals[j + 1][: gone + 1].argmin())
        channels[j] += gone
    return channels
