"""Converters spell a padded max-pool as padding with a very low number, and then the pool."""

from dataclasses import replace

import numpy as np

from qir import Graph, Layer, Match, Node, ops, rule


def _pads_image_low(node: Node[ops.Pad]) -> bool:
    pad = node.op
    on_image = not (any(pad.interior) or pad.before[2] or pad.after[2])
    return node.is_float and pad.value < 0 and on_image


@rule(Layer(ops.MaxPool, Layer(ops.Pad, "x", name="pad", where=_pads_image_low, shared=True)))
def absorb_pool_padding(graph: Graph, match: Match) -> Node | None:
    """The fill is then never stored, so it cannot set a step. A finite one stays as a floor under
    the windows that met it, which costs nothing where it lies below the quantizer's range."""
    x, pad, pool = match["x"], match["pad"].op, match.root.op
    wider = replace(pool, pads=tuple(np.add(pool.pads, pad.before[:2] + pad.after[:2])))
    inside = wider.counts(x.shape)
    if not inside.all():
        return None
    pooled = graph.add(wider, x, name=f"{match.root.name}.pool")
    if pad.value == -np.inf or (isinstance(x.op, ops.Clip) and x.op.lo >= pad.value):
        return pooled
    floor = np.where(inside < pool.counts(match["pad"].shape), pad.value, np.finfo(np.float32).min)
    return graph.add(ops.Maximum(), pooled, graph.constant(floor, f"{match.root.name}.floor"))
