"""Constants, shape arithmetic, and the ops that rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from onnx import TensorProto

from qir.ir import Array, DType
from qir_frontends.builder import Const, Tensor, Value, codes, indexing, logic, movement
from qir_frontends.builder.values import checked_axis, checked_size, fixed, integers
from qir_frontends.onnx.files import INTEGER_TYPES, check_numeric
from qir_frontends.onnx.table import Site, rule


@rule("Constant")
def _constant(
    site: Site,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    floats = [np.array(x, np.float32) for x in (value_float, value_floats) if x is not None]
    whole = [np.array(x, np.int64) for x in (value_int, value_ints) if x is not None]
    (given,) = (x for x in (value, sparse_value, *floats, *whole) if x is not None)
    return Const(given)


@rule("ConstantOfShape")
def _constant_of_shape(site: Site, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.float32(0) if value is None else value.reshape(())
    return Const(np.broadcast_to(fill, checked_size(integers(shape, "shape"))))


@rule("Range")
def _range(site: Site, *limits: Value, stash_type: int = 1) -> Value:
    return indexing.counted(*limits)


@rule("Shape", keeps_codes=True)
def _shape(site: Site, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return Const(np.array(x.shape[start:end], np.int64))


@rule("Size", keeps_codes=True)
def _size(site: Site, x: Value) -> Value:
    return Const(np.array(math.prod(x.shape), np.int64))


@rule("Identity", keeps_codes=True)
def _identity(site: Site, x: Value) -> Value:
    return x


@rule("Cast")
def _cast(site: Site, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    check_numeric(to)
    if isinstance(x, Const) and to == TensorProto.FLOAT16:
        x = Const(x.array.astype(np.float16), x.name)
    return _converted(site, x, INTEGER_TYPES.get(to))


@rule("CastLike")
def _cast_like(
    site: Site, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _converted(site, x, site.types[1])


def _converted(site: Site, x: Value, dtype: DType | None) -> Value:
    if isinstance(x, Const) and dtype is None and x.dtype is None:
        return Const(x.array.astype(np.float32), x.name)
    return x if dtype is None else logic.cast(site.b, x, dtype, site.types[0])


@rule("Reshape", keeps_codes=True)
def _reshape(site: Site, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    lengths = integers(shape, "shape")
    return movement.reshape(x, [n if n or allowzero else x.shape[i] for i, n in enumerate(lengths)])


@rule("Flatten", keeps_codes=True)
def _flatten(site: Site, x: Value, *, axis: int = 1) -> Value:
    return movement.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze", keeps_codes=True)
def _squeeze(
    site: Site, x: Value, given: Value | None = None, *, axes: Sequence[int] | None = None
) -> Value:
    return movement.squeeze(x, (integers(given, "axes") if given else axes) or None)


@rule("Unsqueeze", keeps_codes=True)
def _unsqueeze(
    site: Site, x: Value, given: Value | None = None, *, axes: Sequence[int] = ()
) -> Value:
    return movement.unsqueeze(x, integers(given, "axes") if given else axes)


@rule("Transpose", keeps_codes=True)
def _transpose(site: Site, x: Value, *, perm: Sequence[int] = ()) -> Value:
    return movement.transpose(site.b, x, perm or range(x.rank)[::-1])


@rule("Concat", keeps_codes=True)
def _concat(site: Site, *parts: Value, axis: int) -> Value:
    if not all(isinstance(x, Tensor) and x.coded for x in parts):
        parts = tuple(codes.as_numbers(site.b, x) for x in parts)
    return movement.concat(site.b, parts, axis)


@rule("Split", keeps_codes=True)
def _split(
    site: Site,
    x: Value,
    given: Value | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int = 0,
) -> list[Value]:
    length = x.shape[checked_axis(axis, x.rank)]
    each = -(-length // site.outputs)
    even = [max(min(each, length - i * each), 0) for i in range(site.outputs)]
    return movement.split(site.b, x, axis, (integers(given, "split") if given else split) or even)


@rule("Slice", keeps_codes=True)
def _slice(
    site: Site,
    x: Value,
    *given: Value | None,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] = (),
) -> Value:
    steps: Sequence[int] = ()
    if given:
        starts, ends, axes, steps = (
            integers(v, "limits") if v else () for v in (*given, None, None)[:4]
        )
    parts = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    # Unlike Python's, a start before the first element is the first when stepping backwards.
    slices = {k: slice(max(start, -x.shape[k]), end, step) for k, start, end, step in parts}
    return movement.strided_slice(site.b, x, slices)


def _as_rows(x: Value, indices: Value) -> tuple[Value, Array]:
    """`x` with the axes that `indices` point into made one, and the indices into that."""
    given = fixed(indices, "indices").array
    lengths = x.shape[: given.shape[-1]]
    places = np.ravel_multi_index(tuple(np.moveaxis(given + (given < 0) * lengths, -1, 0)), lengths)
    return movement.reshape(x, (-1, *x.shape[len(lengths) :])), np.asarray(places)


@rule("ScatterND")
def _scatter_nd(
    site: Site, x: Value, indices: Value, updates: Value, *, reduction: Literal["none"] = "none"
) -> Value:
    b, (rows, places) = site.b, _as_rows(x, indices)
    places, length = places.ravel(), rows.shape[0]
    updates = movement.reshape(updates, (len(places), *rows.shape[1:]))
    if (np.diff(places) == 1).all():
        return movement.reshape(movement.overwrite(b, rows, updates, 0, int(places[0])), x.shape)
    sources = np.arange(length)
    sources[places] = length + np.arange(len(places))
    joined = movement.concat(b, [rows, updates], 0)
    return movement.reshape(movement.take(b, joined, 0, sources), x.shape)


@rule("Expand", keeps_codes=True)
def _expand(site: Site, x: Value, shape: Value) -> Value:
    return movement.expand(site.b, x, integers(shape, "shape"))


@rule("Tile", keeps_codes=True)
def _tile(site: Site, x: Value, repeats: Value) -> Value:
    return movement.tile(site.b, x, integers(repeats, "repeats"))


@rule("Pad", keeps_codes=True)
def _pad(
    site: Site,
    x: Value,
    amounts: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Value:
    pads = integers(amounts, "pads") if amounts else pads
    value = fixed(fill, "value").array.item() if fill else value
    if isinstance(x, Tensor) and x.coded:
        kind = x.node.type
        if kind.step.ndim or kind.zero.ndim:
            x = codes.as_numbers(site.b, x)
        else:
            value = float((value - kind.zero) * kind.step)
    which = integers(axes, "axes") if axes else range(x.rank)
    pairs = zip(pads[: len(which)], pads[len(which) :], strict=True)
    return movement.pad(site.b, x, dict(zip(which, pairs, strict=True)), mode, float(value))


@rule("DepthToSpace", keeps_codes=True)
def _depth_to_space(
    site: Site, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Value:
    return movement.depth_to_space(site.b, x, blocksize, channels_first=mode == "CRD")


@rule("SpaceToDepth", keeps_codes=True)
def _space_to_depth(
    site: Site, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Value:
    return movement.space_to_depth(site.b, x, blocksize, channels_first=mode == "CRD")
