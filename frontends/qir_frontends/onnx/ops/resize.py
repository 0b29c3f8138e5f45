"""Resize, and Upsample before it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from qir import ops
from qir.ir import Array
from qir_frontends.builder import Tensor, Value, elementwise, resize
from qir_frontends.builder.values import axis_indices, checked_axis, fixed, integers
from qir_frontends.onnx.table import Site, rule

Transformation = Literal[resize.Alignment, "tf_crop_and_resize"]


def _targets(
    lengths: Sequence[int], scales: Value | None, sizes: Value | None, policy: str
) -> list[tuple[int, float | None]]:
    """Each axis's new size, and its scale where that is not simply the ratio of the sizes."""
    if scales and math.prod(scales.shape):
        factors = zip(lengths, fixed(scales, "scales").array, strict=True)
        return [(int(np.float32(length) * scale), float(scale)) for length, scale in factors]
    wanted = integers(sizes, "sizes") if sizes else ()
    ratios = [size / length for size, length in zip(wanted, lengths, strict=True)]
    if policy == "stretch":
        return [(size, None) for size in wanted]
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(length * ratio + 0.5), ratio) for length in lengths]


def _cropped(length: int, size: int, start: float, end: float) -> Array:
    fractions = axis_indices(size) / (size - 1) if size > 1 else np.array([0.5])
    return np.asarray((start + fractions * (end - start)) * (length - 1))


@rule("Resize", keeps_codes=True)
def _resize(
    site: Site,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: resize.Nearest = "round_prefer_floor",
) -> Value:
    b, source, alignment = site.b, x, coordinate_transformation_mode
    if site.opset < 11:
        scales, alignment = scales or roi, "asymmetric"
    axes = [checked_axis(axis, x.rank) for axis in axes or range(x.rank)]
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    if [size for size, _ in targets] == [x.shape[k] for k in axes] and site.opset < 11:
        return x  # as in ONNX Runtime, whatever the scales
    inside = np.ones((1,) * x.rank, np.float32)
    for i, (axis, (size, scale)) in enumerate(zip(axes, targets, strict=True)):
        length = x.shape[axis]
        if alignment == "tf_crop_and_resize":
            box = fixed(roi or x, "region").array.tolist()
            at = _cropped(length, size, box[i], box[i + len(axes)])
            if not (within := (at >= 0) & (at <= length - 1)).all():
                inside = inside * within.reshape(-1, *(1,) * (x.rank - 1 - axis))
        elif size == length and scale in (None, 1):
            continue
        else:
            # ONNX Runtime picks elements in float32, and which one it picks can depend on that.
            precision = np.float32 if mode == "nearest" else np.float64
            at = resize.positions(alignment, length, size, scale, precision)
        if mode == "nearest":
            if site.opset < 11:  # the spec is silent, and this is ONNX Runtime's choice
                nearest_mode = "ceil" if size < length else "floor"
            x = resize.nearest(b, x, axis, at, nearest_mode)
        else:
            stretch = max(1 / (scale or size / length), 1) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            kernel = resize.Kernel(cubic, stretch, bool(exclude_outside))
            x = resize.interpolate(b, x, axis, at, kernel)
    x = elementwise.scaled(b, x, inside, (1 - inside) * extrapolation_value)
    if isinstance(x, Tensor) and isinstance(source, Tensor) and source.coded and x.node.is_float:
        kind = source.node.type  # interpolated integers keep their scale and zero point
        node = b.emit(ops.Quantize(), x.node, dtype=kind.dtype, step=kind.step, zero=kind.zero)
        return replace(x, node=node, coded=True)
    return x


@rule("Upsample")
def _upsample(
    site: Site, x: Value, scales: Value, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Value:
    return _resize(site.at_opset(10), x, scales, mode=mode)
