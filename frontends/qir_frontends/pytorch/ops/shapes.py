"""Constants, sizes, and the ops that rearrange elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qir.errors import UnsupportedError
from qir_frontends.builder import Builder, Const, Value, logic, movement
from qir_frontends.builder.movement import concat, expand, reshape, strided_slice, take, transpose
from qir_frontends.builder.values import axis_indices, checked_axis, checked_size, const, fixed
from qir_frontends.pytorch.table import rule

# The importer converts each result to the element type that the program gives it.
rule("alias", "detach", "clone", "contiguous", "lift_fresh_copy", "to", "_to_copy", "type_as")(
    lambda b, x, *options, **named: x
)


def _full(shape: Sequence[int], value: Any) -> Value:
    number = value.array if isinstance(value, Const) else np.asarray(value)
    return Const(np.broadcast_to(number, checked_size(shape)))


def _filled_with(number: int) -> dict[str, Callable[..., Value]]:
    return {
        "{}": lambda b, shape, **options: _full(shape, number),
        "{}_like": lambda b, x, **options: _full(x.shape, number),
        "new_{}": lambda b, x, shape, **options: _full(shape, number),
    }


for _word, _number in (("zeros", 0), ("ones", 1), ("empty", 0)):
    for _pattern, _function in _filled_with(_number).items():
        rule(_pattern.format(_word))(_function)


def _fill(b: Builder, x: Value, value: Any, *options: Any, **named: Any) -> Value:
    return expand(b, const(value), x.shape)


def _view(b: Builder, x: Value, shape: Sequence[int] | str) -> Value:
    if isinstance(shape, str):
        raise UnsupportedError("reading a tensor's bits as another type is not covered")
    return reshape(x, shape)


def _one_axis(axes: int | Sequence[int]) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes


def _swapped(b: Builder, x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.rank))
    if x.rank > 1:
        order[first], order[second] = order[second], order[first]
    return transpose(b, x, order)


def _split(b: Builder, x: Value, size: int | Sequence[int], dim: int = 0) -> list[Value]:
    if isinstance(size, int):
        size = [min(size, x.shape[dim] - start) for start in range(0, x.shape[dim], size)]
    return movement.split(b, x, dim, size)


def _select(b: Builder, x: Value, dim: int, index: int) -> Value:
    return take(b, x, dim, np.asarray(index))


def _slice(
    b: Builder,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    return strided_slice(b, x, {dim: slice(start, end, step)})


def _expand(b: Builder, x: Value, size: Sequence[int], implicit: bool = False) -> Value:
    return expand(b, x, [1 if length == -1 else length for length in size])


_PLAIN: dict[str, Callable[..., Any]] = {
    "full": lambda b, shape, value, **options: _full(shape, value),
    "new_full": lambda b, x, shape, value, **options: _full(shape, value),
    "scalar_tensor": lambda b, value, **options: _full((), value),
    "full_like fill copy": _fill,
    "zero": lambda b, x: _full(x.shape, 0),
    "sym_size": lambda b, x, dim: x.shape[dim],
    "sym_numel": lambda b, x: math.prod(x.shape),
    "item _local_scalar_dense": lambda b, x: fixed(x, "operand").array.item(),
    "view reshape _unsafe_view": _view,
    "view_as reshape_as": lambda b, x, other: reshape(x, other.shape),
    "unsqueeze": lambda b, x, dim: movement.unsqueeze(x, [dim]),
    "permute": transpose,
    "transpose swapaxes t mT": _swapped,
    "numpy_T": lambda b, x: transpose(b, x, range(x.rank)[::-1]),
    "movedim": movement.move_axis,
    "expand broadcast_to": _expand,
    "expand_as": lambda b, x, other: expand(b, x, other.shape),
    "repeat tile": movement.tile,
    "slice": _slice,
    "narrow": lambda b, x, dim, start, n: _slice(b, x, dim, start, start % x.shape[dim] + n),
    "select": _select,
    "flip": lambda b, x, dims: strided_slice(b, x, dict.fromkeys(dims, slice(None, None, -1))),
    "split split_with_sizes": _split,
    "chunk": lambda b, x, count, dim=0: _split(b, x, -(-x.shape[dim] // count), dim),
    "unbind": lambda b, x, dim=0: [_select(b, x, dim, i) for i in range(x.shape[dim])],
    "cat concat concatenate": lambda b, parts, dim=0: concat(b, parts, dim),
    "stack": lambda b, parts, dim=0: concat(b, [movement.unsqueeze(x, [dim]) for x in parts], dim),
    "pixel_shuffle": lambda b, x, n: movement.depth_to_space(b, x, n, channels_first=True),
    "pixel_unshuffle": lambda b, x, n: movement.space_to_depth(b, x, n, channels_first=True),
    "channel_shuffle": lambda b, x, groups: take(
        b, x, 1, np.arange(x.shape[1]).reshape(groups, -1).T.ravel()
    ),
}
for _names, _function in _PLAIN.items():
    rule(*_names.split())(_function)


@rule("arange")
def _arange(b: Builder, *limits: float, **options: Any) -> Value:
    start, stop, step = (0, limits[0], 1) if len(limits) == 1 else (*limits, 1)[:3]
    (count,) = checked_size([math.ceil((stop - start) / step)])
    return Const(start + np.arange(count) * step)


@rule("flatten")
def _flatten(b: Builder, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = (checked_axis(axis, max(x.rank, 1)) for axis in (start_dim, end_dim))
    return reshape(x, (*x.shape[:start], -1, *x.shape[end + 1 :]))


@rule("unflatten")
def _unflatten(b: Builder, x: Value, dim: int, sizes: Sequence[int]) -> Value:
    axis = checked_axis(dim, x.rank)
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@rule("squeeze")
def _squeeze(b: Builder, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    if dim is None or not x.rank:
        return movement.squeeze(x)
    return movement.squeeze(x, [axis for axis in _one_axis(dim) if x.shape[axis] == 1])


@rule("roll")
def _roll(b: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return reshape(_roll(b, reshape(x, [-1]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        x = take(b, x, axis, np.roll(np.arange(x.shape[axis]), shift))
    return x


@rule("repeat_interleave")
def _repeat_interleave(
    b: Builder, x: Value, count: int, dim: int | None = None, output_size: int | None = None
) -> Value:
    if dim is None or not isinstance(count, int):
        raise UnsupportedError("it is covered for one count along one axis")
    return take(b, x, dim, axis_indices(x.shape[dim] * count) // count)


@rule("index_put")
def _index_put(
    b: Builder, x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool = False
) -> Value:
    mask, *others = indices
    if others or accumulate or not mask or not logic.is_truth(mask) or math.prod(value.shape) > 1:
        raise UnsupportedError("it is covered for one number put where a mask holds")
    return logic.where(b, movement.unsqueeze(mask, range(mask.rank, x.rank)), value, x)


@rule("slice_scatter")
def _slice_scatter(
    b: Builder,
    x: Value,
    part: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    if step != 1:
        raise UnsupportedError("it is covered for a step of one")
    return movement.overwrite(b, x, part, dim, range(x.shape[dim])[start:end][0])


rule("select_scatter")(
    lambda b, x, part, dim, index: _slice_scatter(b, x, movement.unsqueeze(part, [dim]), dim, index)
)

_PAD_MODES: dict[str, movement.PadMode] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


@rule("pad")
def _pad(
    b: Builder, x: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Value:
    amounts = {-1 - i: pair for i, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}
    return movement.pad(b, x, amounts, _PAD_MODES[mode], value or 0.0)


rule("constant_pad_nd")(lambda b, x, pad, value=0.0: _pad(b, x, pad, value=value))
rule("reflection_pad1d", "reflection_pad2d")(lambda b, x, pad: _pad(b, x, pad, "reflect"))
rule("replication_pad1d", "replication_pad2d")(lambda b, x, pad: _pad(b, x, pad, "replicate"))
