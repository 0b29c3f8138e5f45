"""Pools over the last one or two axes of [N, C, ...]."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import Array
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import mul, scaled
from qir_frontends.builder.layers import Window, on_images
from qir_frontends.builder.logic import greater
from qir_frontends.builder.movement import reshape, take
from qir_frontends.builder.reductions import reduce
from qir_frontends.builder.resize import resample
from qir_frontends.builder.values import Value, axis_indices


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


def adaptive_pool(b: Builder, x: Value, sizes: Sequence[int], *, greatest: bool = False) -> Value:
    """Pool to the given `sizes`, over windows that may overlap and differ in length."""
    if max(sizes) == 1:
        return reduce(b, "max" if greatest else "mean", x, range(2, x.rank))
    if not np.mod(x.shape[2:], sizes).any():
        size = np.floor_divide(x.shape[2:], sizes).tolist()
        pool = max_pool if greatest else avg_pool
        return x if max(size) == 1 else pool(b, x, Window(size, size))
    for axis, count in enumerate(sizes, 2):
        edges = axis_indices(count + 1)[:, None] * x.shape[axis]
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        wanted = starts + np.arange((stops - starts).max())
        indices = np.minimum(wanted, stops - 1)
        if greatest:
            x = reduce(b, "max", take(b, x, axis, indices), [axis + 1], keep=False)
        else:
            x = resample(b, x, axis, indices, (wanted < stops) / (stops - starts))
    return x


def max_pool(b: Builder, x: Value, window: Window, *, ceil: bool = False) -> Value:
    window = _rounded_up(window, x) if ceil else window
    op = ops.MaxPool(tuple(window.planar().size), **window.attributes)
    return on_images(b, x, window, lambda image: b.emit(op, image))


def max_places(b: Builder, x: Value, window: Window, *, ceil: bool, numbers: Array) -> Value:
    """Which element each window's first maximum is, as the entry of `numbers` at its place."""
    window = _rounded_up(window, x) if ceil else window
    flat, lengths = window.planar(), (1, *x.shape[2:])[-2:]
    # Among equal maxima the earliest wins, by a falling rank. Padding takes a real place's rank.
    ranks = np.arange(numbers.size, 0, -1).reshape(1, *lengths, 1)
    taps = ops.MaxPool(tuple(flat.size), **window.attributes).patches(ranks, tuple(flat.size))
    taps = taps.reshape(*taps.shape[5 - x.rank : 3], -1)
    taps = np.where(taps, taps, taps.max(-1, keepdims=True))
    values = take(b, reshape(x, (*x.shape[:2], -1)), 2, numbers.size - taps)
    for entries in (taps, numbers.ravel()[numbers.size - taps]):
        best = greater(b, values, reduce(b, "max", values, [-1]), strict=False)
        values = mul(b, best, entries.astype(np.float32))
    return reduce(b, "max", values, [-1], keep=False)


def avg_pool(
    b: Builder,
    x: Value,
    window: Window,
    *,
    ceil: bool = False,
    count_pads: bool = False,
    divisor: int | None = None,
) -> Value:
    counted = tuple(np.multiply(window.planar().pads, count_pads))
    window = _rounded_up(window, x) if ceil else window
    if divisor:
        total = ops.SumPool(tuple(window.planar().size), **window.attributes)
        return scaled(b, on_images(b, x, window, lambda image: b.emit(total, image)), 1 / divisor)
    if _is_global(window, x):
        return reduce(b, "mean", x, range(2, x.rank))
    op = ops.AvgPool(tuple(window.planar().size), counted, **window.attributes)
    return on_images(b, x, window, lambda image: b.emit(op, image))
