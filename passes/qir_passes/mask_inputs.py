"""Recognises inputs that are additive masks: 0 where a key is seen, and hugely negative elsewhere.

Only the samples can tell such an input from a bias. It becomes one bit, which a softmax reads.
"""

import numpy as np

from qir import Context, ops
from qir.data import Dataset
from qir.integer_forms import HIDDEN, find_masks
from qir.ir import DType, Graph, Node, Trait

_BIT = DType.parse("u1")
_BATCH_ELEMENTS = 1 << 18


def declare_mask_inputs(graph: Graph, context: Context) -> None:
    """Give each such input a type that holds 0 as 1, and any penalty, by saturating, as 0."""
    for x in graph.data_inputs if context.calib else ():
        if not (x.is_float and graph.readers(x) and _feeds_only_softmaxes(graph, x)):
            continue
        penalty = _mildest_penalty(x, context.calibration("finding masks", graph))
        # A trial on a copy first, since the model may scale the penalty down to an ordinary bias.
        if penalty and _make_mask(graph.copy(), x.name, penalty):
            _make_mask(graph, x.name, penalty)
            context.reporter.note(
                f"input {x.name!r} is a mask, and takes one bit: 1 for 0, and 0 for what hides"
            )


def _feeds_only_softmaxes(graph: Graph, x: Node) -> bool:
    """Whether all paths from `x` lead through moves and arithmetic into a softmax."""
    found, pending = {x}, [x]
    while pending:
        node = pending.pop()
        if isinstance(node.op, ops.Softmax | ops.MaskedSoftmax):
            continue
        if graph.is_output(node) or not (node is x or node.has(Trait.ELEMENTWISE | Trait.MOVES)):
            return False
        pending += set(graph.readers(node)) - found
        found.update(pending)
    return True


def _mildest_penalty(x: Node, data: Dataset) -> float | None:
    """None, unless every value in the samples is 0 or a penalty."""
    mildest = -np.inf
    for batch in data.batches(max(_BATCH_ELEMENTS // x.type.size, 1)):
        values = batch.x[x.name]
        mildest = max(mildest, float(values.max(where=values != 0, initial=-np.inf)))
        if mildest > HIDDEN:
            return None
    return HIDDEN if mildest == -np.inf else mildest


def _make_mask(graph: Graph, name: str, penalty: float) -> bool:
    """Make the input one bit, and say whether softmaxes then take all of it as their mask."""
    x = graph.named[name]
    readers = graph.readers(x)
    graph.update(x, ops.Input(x.shape), dtype=_BIT, step=-HIDDEN, zero=1)
    with graph.parts_of(x):
        stored = ops.Rescale((np.array(1),), bias=np.array(1))
        seen = graph.add(stored, x, name=f"{name}.seen", dtype=_BIT)
        hidden = graph.add(ops.Sub(), graph.constant(1.0), seen)
        spelled = graph.add(ops.Mul(), hidden, graph.constant(penalty))
    graph.replace(x, spelled, readers)
    find_masks(graph)
    return spelled not in graph
