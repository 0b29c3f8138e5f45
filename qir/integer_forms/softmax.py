"""Softmax in integers."""

import math

import numpy as np

from qir.integer_forms.affine import Affine
from qir.integer_forms.scaling import Grid, add_rescale
from qir.integer_forms.tables import add_table
from qir.ir import DType, Graph, Node
from qir.ops import Div, Max, Rescale, Sub, Sum

FRACTION_BITS = 15
_FEW_CLASSES = 64  # up to here, 15-bit powers suffice, and the division fits 32 bits
_FINEST_STEP = 2.0**-20


def add_softmax(graph: Graph, x: Node, step: float, axis: int, name: str) -> Node:
    """The softmax of `x` times `step` along `axis`, as `u16` with 15 fraction bits."""
    peak = graph.add(Max((axis,)), x, name=f"{name}.max")
    below = graph.add_exact(Sub(), peak, x, name=f"{name}.gap", step=step)
    if step < _FINEST_STEP:
        grid = Grid(DType.integer(26, signed=False), np.asarray(_FINEST_STEP))
        below, step = add_rescale(graph, Affine.of(below), grid, f"{name}.coarse"), _FINEST_STEP

    bits = FRACTION_BITS if x.shape[axis] <= _FEW_CLASSES else 22
    grid = Grid(DType.integer(bits + 1, signed=False), np.asarray(2.0**-bits))
    vanishes_at = math.ceil((bits + 1.1) * math.log(2) / step)
    powers = add_table(
        graph,
        below,
        lambda gap: np.exp(-gap * step),
        grid,
        f"{name}.exp",
        tolerance=2.0 ** (bits - 12),
        domain=(0, vanishes_at),
    )
    total = graph.add_exact(Sum((axis,)), powers, name=f"{name}.sum", step=grid.step)
    # Half the divisor, added first, makes the division round to nearest.
    scaled = graph.add(
        Rescale((np.asarray(2 << FRACTION_BITS), np.asarray(1)), np.asarray(1), rounding="floor"),
        powers,
        total,
        name=f"{name}.scaled",
        dtype=DType.integer(32 if bits == FRACTION_BITS else 64, signed=True),
        step=grid.step / 2**FRACTION_BITS,
    )
    shares = graph.add_exact(Div(), scaled, total, name=f"{name}.share", step=2.0**-FRACTION_BITS)
    result = Grid(DType.integer(16, signed=False), shares.type.step, hi=1 << FRACTION_BITS)
    return add_rescale(graph, Affine.of(shares), result, name)
