"""Recognises inputs that are raw bytes, such as pixels, which a device passes as they are."""

import numpy as np

from qir.data import Dataset
from qir.ir import DType, Graph
from qir.ops import Input
from qir.pipeline.context import Context

_BYTES = (DType.integer(8, signed=False), DType.integer(8, signed=True))
_SAMPLES = 64


def declare_byte_inputs(graph: Graph, context: Context) -> None:
    """Give a byte type to each float input whose declared range is exactly a byte's or, with no
    range, whose samples are whole numbers that fill at least half of one."""
    for node in graph.inputs:
        if not node.is_float or not isinstance(node.op, Input):
            continue
        if node.op.range:
            fitting = [t for t in _BYTES if node.op.range == (t.lo, t.hi)]
            if context.calib and not _whole_range(context.calib, node.name):
                continue
        else:
            lo, hi = (context.calib and _whole_range(context.calib, node.name)) or (0, 0)
            fitting = [t for t in _BYTES if t.holds(lo, hi) and hi - lo >= 128]
        if fitting:
            graph.update(node, Input(node.shape), dtype=fitting[0])
            context.reporter.note(f"input {node.name!r} takes raw bytes ({fitting[0]})")


def _whole_range(data: Dataset, name: str) -> tuple[int, int] | None:
    """The range of the samples, if they are all whole numbers."""
    lo, hi = np.inf, -np.inf
    for batch in data.batches(_SAMPLES):
        x = batch.x[name]
        if (x != np.rint(x)).any():
            return None
        lo, hi = min(lo, x.min()), max(hi, x.max())
    return int(lo), int(hi)
