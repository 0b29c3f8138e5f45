"""The weight limits that let the commonest vector units sum products of bytes in 16 bits.

They depend on no machine, so the default target wishes for them too. AVX2 and NEON without dot
products gain; to other processors they make no difference.
"""

from __future__ import annotations

from qir import WeightLimit, ops
from qir.ir import Node
from qir_backends.c.filters import FEW_CHANNELS, FEW_PIXELS

PAIRS = WeightLimit(2, 128)
# The share of a layer's time that each saves with AVX2, as measured on Zen 3: from 81 billion
# products a second in 16 bits to 97, 122 and 138.
_SAVINGS = {
    PAIRS: 0.17,
    WeightLimit(4, 128, alternating=True): 0.34,
    WeightLimit(8, 128, alternating=True): 0.41,
}
_SAVINGS_ON_FEW_PIXELS = {PAIRS: 0.35, WeightLimit(4, 128, alternating=True): 0.4}


def multiplies_bytes(layer: Node) -> bool:
    """Whether a kernel will multiply its bytes as they are, rather than as 16-bit numbers."""
    x, weights, op = *layer.inputs[:2], layer.op
    by_winograd = isinstance(op, ops.Conv) and (*weights.shape[1:3], *op.strides) == (3, 3, 1, 1)
    of_bytes = x.type.dtype.bits == weights.type.dtype.bits == 8
    return of_bytes and getattr(op, "groups", 1) == 1 and not by_winograd


def byte_wishes(layer: Node) -> dict[WeightLimit, float]:
    *_, channels = shape = layer.inputs[1].shape
    if not multiplies_bytes(layer) or channels < FEW_CHANNELS:
        return {}
    is_few = layer.type.size // layer.type.channels <= FEW_PIXELS
    savings = _SAVINGS_ON_FEW_PIXELS if is_few else _SAVINGS
    # Kernels start their runs afresh at each tap, and pad the last with zeros.
    taps = layer.inputs[1].type.size // (shape[0] * channels)
    return {
        limit: saving
        for limit, saving in savings.items()
        if not channels % (block := limit.run * (1 + limit.alternating))
        or (taps == 1 and channels >= 4 * block)
    }
