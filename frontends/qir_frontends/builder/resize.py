"""Resizing, one axis at a time: `take` for the nearest element, and otherwise `resample`."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from qir import ops
from qir.ir import Array, Precision, round_real
from qir_frontends.builder import movement
from qir_frontends.builder.core import Builder
from qir_frontends.builder.values import Value, axis_indices, checked_size

Alignment: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
Nearest: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def positions(
    alignment: Alignment,
    length: int,
    size: int,
    scale: float | None = None,
    precision: Precision = np.float64,
) -> Array:
    """Where in an axis of `length` each of `size` results lies. `scale` is `size / length`, unless
    the source states one that was rounded to get `size`."""
    index, factor = axis_indices(size).astype(precision), precision(scale or size / length)
    if alignment == "align_corners":
        return index * (length - 1) / max(size - 1, 1)
    if alignment == "asymmetric" or (alignment == "pytorch_half_pixel" and size == 1):
        return index / factor
    centres = (index + 0.5) / factor
    if alignment == "half_pixel_symmetric":
        centres += (length - size / factor) / 2
    return centres if alignment == "tf_half_pixel_for_nn" else centres - 0.5


def nearest(b: Builder, x: Value, axis: int, at: Array, rounding: Nearest = "floor") -> Value:
    # Whole positions and ties survive the rounding of a scale.
    ties = np.floor(at) + 0.5
    at = np.where(np.abs(at - ties) <= 1e-6, ties, at).astype(np.float64).round(9)
    if rounding == "round_prefer_floor":
        indices = -round_real(-at, "half_up")
    else:
        indices = round_real(at, "half_up" if rounding == "round_prefer_ceil" else rounding)
    return movement.take(b, x, axis, indices.clip(0, x.shape[axis] - 1).astype(np.int64))


@dataclass(frozen=True)
class Kernel:
    """A triangle or, given its coefficient, Keys' cubic. Antialiasing widens it by `stretch`."""

    cubic: float | None = None
    stretch: float = 1.0
    exclude_outside: bool = False  # rather than repeat the edge

    def __call__(self, distance: Array) -> Array:
        d, a = np.abs(distance) / self.stretch, self.cubic
        if a is None:
            return np.asarray((1 - d).clip(0))
        near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return np.where(d <= 1, near, far * (d < 2))


def interpolate(b: Builder, x: Value, axis: int, at: Array, kernel: Kernel) -> Value:
    reach = int(np.ceil((1 if kernel.cubic is None else 2) * kernel.stretch))
    checked_size([len(at), 2 * reach])
    indices = np.floor(at).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    weights, inside = kernel(indices - at[:, None]), indices.clip(0, x.shape[axis] - 1)
    if kernel.exclude_outside:
        weights = weights * (indices == inside)
    return resample(b, x, axis, inside, weights / weights.sum(1, keepdims=True))


def resample(b: Builder, value: Value, axis: int, indices: Array, weights: Array) -> Value:
    """Each result is a weighted sum of elements: both arrays are [results, taps]."""
    heaviest = np.take_along_axis(indices, weights.argmax(1)[:, None], 1)
    if ((indices == heaviest) | (np.abs(weights) < 1e-12)).all() and np.allclose(weights.sum(1), 1):
        return movement.take(b, value, axis, heaviest[:, 0])
    x, used = b.tensor(value), weights.any(0)
    node, (position,) = movement.along(b, x, [axis])
    op = ops.Resample(position, indices[:, used], weights[:, used])
    return x.laid_out(b.emit(op, node), x.layout)
