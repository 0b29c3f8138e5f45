"""The weight limits that let the commonest vector units sum products of bytes in 16 bits.

They depend on no machine, so the default target wishes for them too. AVX2 and NEON without dot
products gain; to other processors they make no difference.
"""

from __future__ import annotations

from qir import WeightLimit, ops
from qir.ir import Node
from qir_backends.c.filters import FEW_PIXELS, reads_rows

PAIRS = WeightLimit(2, 128)
# The cycles that AVX2 takes on Zen 3 for one step of so many inputs and eight filters: in 16 bits,
# and then in bytes, with a run of half as many inputs in each 16-bit lane.
_WORD_CYCLES = 2, 0.63
_BYTE_CYCLES = {4: 1.06, 8: 1.68, 16: 3.0}
# Few pixels wait for their weights, which 16 bits must widen, and gain little from long runs.
_WORD_CYCLES_ON_FEW_PIXELS, _BYTE_CYCLES_ON_FEW_PIXELS = (2, 0.8), {4: 1.06, 8: 1.9}


def multiplies_bytes(layer: Node) -> bool:
    """Whether a kernel will multiply its bytes as they are, rather than as 16-bit numbers."""
    x, weights, op = *layer.inputs[:2], layer.op
    by_winograd = isinstance(op, ops.Conv) and (*weights.shape[1:3], *op.strides) == (3, 3, 1, 1)
    of_bytes = x.type.dtype.bits == weights.type.dtype.bits == 8
    return of_bytes and getattr(op, "groups", 1) == 1 and not by_winograd


def byte_wishes(layer: Node) -> dict[WeightLimit, float]:
    """Kernels take a filter a tap at a time, or with few channels a row, and pad each piece."""
    if not multiplies_bytes(layer):
        return {}
    shape = layer.inputs[1].shape
    by_rows = isinstance(layer.op, ops.Conv) and reads_rows(layer.op, shape[-1])
    length = shape[-1] * (shape[2] if by_rows else 1)
    is_few = layer.type.size // layer.type.channels <= FEW_PIXELS
    depth, cycles = _WORD_CYCLES_ON_FEW_PIXELS if is_few else _WORD_CYCLES
    wishes, in_words, best = {}, -(-length // depth) * cycles, 0.02
    for depth, cycles in (_BYTE_CYCLES_ON_FEW_PIXELS if is_few else _BYTE_CYCLES).items():
        if (saving := 1 - -(-length // depth) * cycles / in_words) > best:
            wishes[WeightLimit(depth // 2, 128, alternating=True, restart=length)] = best = saving
    return wishes
