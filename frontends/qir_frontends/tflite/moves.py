"""The operators that only move or pick elements. They serve floats and integers alike."""

from collections.abc import Callable

import numpy as np

from qir_frontends.builder import Const, Value, movement, pooling, reductions, resize
from qir_frontends.builder.values import checked_axis, checked_size, fixed, integers
from qir_frontends.tflite.site import Rule, Site


def _reshape(site: Site, x: Value, shape: Value | None = None) -> Value:
    if shape and shape.rank == 1:
        return movement.reshape(x, integers(shape, "shape"))
    lengths = tuple(site.option("new_shape", ())) or site.operator.outputs[0].shape
    return movement.reshape(x, lengths)


def _squeeze(site: Site, x: Value) -> Value:
    return movement.squeeze(x, list(site.option("squeeze_dims", ())) or None)


def _slice(site: Site, x: Value, begin: Value, size: Value) -> Value:
    pairs = zip(integers(begin, "begin"), integers(size, "size"), strict=True)
    slices = {axis: slice(i, None if n == -1 else i + n) for axis, (i, n) in enumerate(pairs)}
    return movement.strided_slice(site.b, x, slices)


def _strided_slice(site: Site, x: Value, *limits: Value) -> Value:
    entries = list(zip(*(integers(v, "begin, end and strides") for v in limits), strict=True))
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    no_begin, no_end, ellipsis, new_axis, shrinks = map(site.option, masks)
    axis, slices, gone = 0, {}, []
    for i, (begin, end, stride) in enumerate(entries):
        if ellipsis >> i & 1:
            axis = x.rank - sum(not new_axis >> j & 1 for j in range(i + 1, len(entries))) - 1
        elif new_axis >> i & 1:
            x = movement.unsqueeze(x, [axis])
        elif shrinks >> i & 1:
            if no_begin >> i & 1:
                begin = 0 if stride > 0 else -1
            slices[axis] = slice(begin, begin + 1 or None)
            gone.append(axis)
        else:
            stop = None if no_end >> i & 1 else end + begin * site.option("offset")
            slices[axis] = slice(None if no_begin >> i & 1 else begin, stop, stride)
        axis += 1
    return movement.squeeze(movement.strided_slice(site.b, x, slices), gone)


def _split(site: Site, axis: Value, x: Value) -> list[Value]:
    (position,), count = integers(axis, "axis"), len(site.operator.outputs)
    return movement.split(site.b, x, position, [x.shape[position] // count] * count)


def _split_v(site: Site, x: Value, sizes: Value, axis: Value) -> list[Value]:
    (position,), lengths = integers(axis, "axis"), integers(sizes, "sizes")
    rest = x.shape[position] - sum(lengths) - 1
    return movement.split(site.b, x, position, [rest if n == -1 else n for n in lengths])


def _pack(site: Site, *parts: Value) -> Value:
    axis = site.option("axis")
    return movement.concat(site.b, [movement.unsqueeze(x, [axis]) for x in parts], axis)


def _unpack(site: Site, x: Value) -> list[Value]:
    axis = checked_axis(site.option("axis"), x.rank)
    parts = movement.split(site.b, x, axis, [1] * len(site.operator.outputs))
    return [movement.squeeze(part, [axis]) for part in parts]


def _amounts(paddings: Value, first_axis: int = 0) -> dict[int, tuple[int, int]]:
    pairs = fixed(paddings, "paddings").array.reshape(-1, 2).tolist()
    return {axis: (before, after) for axis, (before, after) in enumerate(pairs, first_axis)}


def _pad(site: Site, x: Value, paddings: Value, value: Value | None = None) -> Value:
    fill = 0.0
    if value:  # in float64, so that a whole number of steps stays one
        given = fixed(value, "value")
        if given.dtype is None and (grid := site.operator.outputs[0].grid):
            given = Const(given.stored, step=grid.step, zero=grid.zero)
        fill = (
            np.subtract(given.stored, given.zero, dtype=float).item()
            * np.asarray(given.step).item()
        )
    return movement.pad(site.b, x, _amounts(paddings), value=fill)


def _mirror_pad(site: Site, x: Value, paddings: Value) -> Value:
    return movement.pad(
        site.b, x, _amounts(paddings), "symmetric" if site.option("mode") else "reflect"
    )


def _reverse(site: Site, x: Value, axes: Value) -> Value:
    backwards = dict.fromkeys(integers(axes, "axes"), slice(None, None, -1))
    return movement.strided_slice(site.b, x, backwards)


def _depth_and_space(site: Site, x: Value) -> Value:
    to_space = site.operator.kind == "DEPTH_TO_SPACE"
    move = movement.depth_to_space if to_space else movement.space_to_depth
    block = site.option("block_size")
    return site.on_planes(x, lambda planes: move(site.b, planes, block, channels_first=False))


def _space_to_batch(site: Site, x: Value, blocks: Value, paddings: Value) -> Value:
    sizes = integers(blocks, "block shape")
    x, count = movement.pad(site.b, x, _amounts(paddings, 1)), len(sizes)
    lengths = [n // size for n, size in zip(x.shape[1:-1], sizes, strict=True)]
    x = movement.reshape(x, (x.shape[0], *np.ravel([lengths, sizes], "F"), x.shape[-1]))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return movement.reshape(movement.transpose(site.b, x, order), (-1, *lengths, x.shape[-1]))


def _batch_to_space(site: Site, x: Value, blocks: Value, crops: Value) -> Value:
    sizes, (*lengths, channels) = integers(blocks, "block shape"), x.shape[1:]
    x, count = movement.reshape(x, (*sizes, -1, *lengths, channels)), len(sizes)
    order = (count, *(axis for i in range(count) for axis in (count + 1 + i, i)), x.rank - 1)
    x = movement.transpose(site.b, x, order)
    x = movement.reshape(x, (-1, *np.multiply(lengths, sizes), channels))
    return movement.pad(site.b, x, {k: (-a, -b) for k, (a, b) in _amounts(crops, 1).items()})


def alignment(site: Site) -> resize.Alignment:
    if site.option("align_corners"):
        return "align_corners"
    return "half_pixel" if site.option("half_pixel_centers") else "asymmetric"


def _resize_nearest(site: Site, x: Value, sizes: Value) -> Value:
    kind = alignment(site)
    for axis, size in enumerate(integers(sizes, "size"), 1):
        at = resize.positions(kind, x.shape[axis], size)
        rounding: resize.Nearest = "floor" if kind == "asymmetric" else "round_prefer_ceil"
        x = resize.nearest(site.b, x, axis, at, rounding)
    return x


def _fill(site: Site, shape: Value, value: Value) -> Value:
    lengths = checked_size(integers(shape, "shape"))
    return fixed(value, "value").moved(lambda array: np.broadcast_to(array.reshape(()), lengths))


MOVES: dict[str, Rule] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": lambda site, x, shape: movement.expand(site.b, x, integers(shape, "shape")),
    "CONCATENATION": lambda site, *parts: movement.concat(site.b, parts, site.option("axis")),
    "DENSIFY": lambda site, x: x,  # a sparse constant is read as a dense one
    "DEPTH_TO_SPACE": _depth_and_space,
    "EXPAND_DIMS": lambda site, x, axis: movement.unsqueeze(x, integers(axis, "axis")),
    "FILL": _fill,
    "MAX_POOL_2D": lambda site, x: site.on_planes(
        x, lambda planes: pooling.max_pool(site.b, planes, site.pool_window(x))
    ),
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "REDUCE_MAX": lambda site, x, axes: reductions.reduce(
        site.b, "max", x, integers(axes, "axes"), site.option("keep_dims")
    ),
    "RESHAPE": _reshape,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "REVERSE_V2": _reverse,
    "SHAPE": lambda site, x: Const(np.array(x.shape, np.int32)),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _depth_and_space,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda site, x, counts: movement.tile(site.b, x, integers(counts, "multiples")),
    "TRANSPOSE": lambda site, x, order: movement.transpose(site.b, x, integers(order, "order")),
}
SPLITS: dict[str, Callable[..., list[Value]]] = {
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "UNPACK": _unpack,
}
