"""Pools over the last one or two axes of [N, C, ...]."""

from dataclasses import replace

import numpy as np

from qir import ops
from qir_frontends.builder.core import Builder
from qir_frontends.builder.layers import Window, on_images
from qir_frontends.builder.reductions import reduce
from qir_frontends.builder.values import Value


def _rounded_up(window: Window, x: Value) -> Window:
    """Ceil mode: more padding for a last, partial window, unless that starts in the padding."""
    rank, pads = len(window.size), list(window.pads)
    for i, (length, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        slack = length + pads[i] + pads[i + rank] - window.spans[i]
        extra = -slack % stride
        if slack + extra < length + pads[i]:
            pads[i + rank] += extra
    return replace(window, pads=pads)


def _is_global(window: Window, x: Value) -> bool:
    return tuple(window.size) == window.spans == x.shape[2:] and not any(window.pads)


def max_pool(b: Builder, x: Value, window: Window, *, ceil: bool = False) -> Value:
    window = _rounded_up(window, x) if ceil else window
    op = ops.MaxPool(tuple(window.planar().size), **window.attributes)
    return on_images(b, x, window, lambda image: b.emit(op, image))


def avg_pool(
    b: Builder, x: Value, window: Window, *, ceil: bool = False, count_pads: bool = False
) -> Value:
    counted = tuple(np.multiply(window.planar().pads, count_pads))
    window = _rounded_up(window, x) if ceil else window
    if _is_global(window, x):
        return reduce(b, "mean", x, range(2, x.rank))
    op = ops.AvgPool(tuple(window.planar().size), counted, **window.attributes)
    return on_images(b, x, window, lambda image: b.emit(op, image))
