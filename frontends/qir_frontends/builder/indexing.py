"""Ops that take indices or give them: gathers, embeddings, one-hot codes, top-k and argmax."""

import math
from collections.abc import Callable

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.integer_forms import clamped
from qir.ir import Array
from qir_frontends.builder import movement
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import negative, scaled
from qir_frontends.builder.values import (
    BatchLost,
    Const,
    Tensor,
    Value,
    checked_axis,
    checked_size,
    fixed,
)


def counted(*limits: Value) -> Const:
    """The numbers from a start up to a stop, a step apart."""
    start, stop, step = (fixed(x, "limits").array.reshape(()) for x in limits)
    (count,) = checked_size([max(math.ceil((stop.item() - start.item()) / step.item()), 0)])
    return Const((start + np.arange(count) * step).astype(start.dtype))


def gather(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    """As `numpy.take`. Indices that depend on the inputs make it an embedding."""
    if isinstance(indices, Const):
        return movement.take(b, x, axis, indices.array)
    if isinstance(x, Tensor):
        raise UnsupportedError("its indices, or else what they pick from, must be constant")
    axis, rank = checked_axis(axis, x.rank), indices.rank
    table = x.moved(lambda array: np.moveaxis(array, axis, 0).reshape(x.shape[axis], -1))
    node = b.arranged(indices, indices.layout)
    rows = b.emit(ops.Embedding(), b.exact(node) or node, b.constant(table, "table"))
    shape = (*indices.shape, *x.shape[:axis], *x.shape[axis + 1 :])
    y = movement.reshape(indices.laid_out(rows, (*indices.layout, rank)), shape)
    order = (*range(rank, rank + axis), *range(rank), *range(rank + axis, y.rank))
    return movement.transpose(b, y, order)


def picked(b: Builder, x: Value, pick: Callable[[Array], Array]) -> Value:
    """What `pick`, any NumPy indexing with constant indices, takes from `x`."""
    if isinstance(x, Const):
        return x.moved(pick)
    size = math.prod(checked_size(x.shape))
    places = np.asarray(pick(np.arange(size).reshape(x.shape)))
    if x.batch > 1 and places.shape[:1] != (x.batch,):
        raise BatchLost
    each = places.reshape(x.batch, -1) - np.arange(0, size, size // x.batch)[:, None]
    if (each != each[0]).any():
        raise BatchLost
    flat = movement.take(b, movement.reshape(x, (x.batch, -1)), 1, each[0])
    return movement.reshape(flat, places.shape)


def at_coordinates(b: Builder, x: Value, indices: Value) -> Value:
    """The last axis of `indices` holds coordinates on the first axes of `x`."""
    if indices.shape[-1] == 1:  # exporters transpose the axis that they index to the front
        return gather(b, x, 0, movement.squeeze(indices, [-1]))
    checked_size([*indices.shape[:-1], *x.shape[indices.shape[-1] :]])
    coordinates = tuple(np.moveaxis(fixed(indices, "indices").array, -1, 0))
    return picked(b, x, lambda array: array[coordinates])


def along_axis(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    """As `torch.gather`: each element comes from its own place, but for its index on `axis`."""
    places = list(np.indices(indices.shape, sparse=True))
    if isinstance(indices, Const):
        places[axis] = indices.array
        return picked(b, x, lambda array: array[tuple(places)])
    if isinstance(x, Const) and not np.ptp(x.array):  # as are default token types
        return Const(np.broadcast_to(x.array.flat[0], indices.shape), x.name)
    places[axis] = np.zeros_like(places[axis])
    starts, stride = np.ravel_multi_index(places, x.shape), math.prod(x.shape[axis:][1:])
    return gather(b, movement.reshape(x, [-1]), 0, scaled(b, indices, stride, starts))


def one_hot(b: Builder, x: Value, classes: Array) -> Value | None:
    """Whether `x` equals each of the whole numbers `classes`, along a new last axis: as a lookup,
    which a dense layer after it joins. None unless `x` follows exactly from integer inputs."""
    if isinstance(x, Const) or (classes % 1).any() or not (exact := b.exact(x.node)):
        return None
    lo, hi = int(classes.min()) - 1, int(classes.max()) + 1  # each end has a row of zeros
    checked_size([hi - lo + 1, len(classes)])
    table = (np.arange(lo, hi + 1)[:, None] == classes).astype(np.float32)
    index = clamped(b.graph, exact, 0, hi - lo, -lo, name=f"{exact.name}.index")
    return gather(b, Const(table), 0, x.holding(index))


def top_k(b: Builder, value: Value, axis: int, k: int, *, largest: bool = True) -> list[Value]:
    """The `k` largest or smallest elements along `axis`, in order, and their indices."""
    if isinstance(value, Const):
        keys = value.array.astype(np.float64) * (-1 if largest else 1)
        order = keys.argsort(axis, kind="stable").take(range(k), axis)
        return [Const(np.take_along_axis(value.array, order, axis)), Const(order)]
    x = b.tensor(value if largest else negative(b, value))
    node, (position,) = movement.along(b, x, [checked_axis(axis, x.rank)])
    places, values = (
        x.laid_out(b.emit(op(position, k), node), x.layout) for op in (ops.ArgTopK, ops.TopK)
    )
    return [values if largest else negative(b, values), places]


def arg_extreme(b: Builder, x: Value, axis: int, *, largest: bool, keep: bool) -> Value:
    """Argmax or argmin. Of equal elements, it is the first."""
    if isinstance(x, Const):
        function = np.argmax if largest else np.argmin
        return Const(np.asarray(function(x.array, axis, keepdims=keep)))
    x = b.tensor(x if largest else negative(b, x))
    node, (position,) = movement.along(b, x, [checked_axis(axis, x.rank)])
    places = x.laid_out(b.emit(ops.ArgTopK(position), node), x.layout)
    return places if keep else movement.squeeze(places, [axis])
