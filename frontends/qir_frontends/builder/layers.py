"""Convolution, dense layers and normalization. Images are [N, C, ...], as in ONNX and PyTorch;
a source with channels last wraps the call in two transposes, which cost nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qir import ops
from qir.errors import ModelError, UnsupportedError
from qir.ir import Array, Node, Shape
from qir_frontends.builder import elementwise, movement
from qir_frontends.builder.core import Builder, flattened
from qir_frontends.builder.layout import channels_last
from qir_frontends.builder.resize import resample
from qir_frontends.builder.values import Const, Value, axis_indices, checked_axis, fixed

_MAX_IMAGES = 256  # in one sample, since each gets a layer of its own


@dataclass(frozen=True)
class Window:
    """How a kernel slides. `pads` has every axis's start, then every axis's end."""

    size: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()

    def __post_init__(self) -> None:
        rank = len(self.size)
        if rank not in (1, 2):
            raise UnsupportedError(f"it is {rank}-D, and only 1-D and 2-D windows are covered")
        for name, default in (("strides", (1,)), ("dilations", (1,)), ("pads", (0, 0))):
            given = tuple(getattr(self, name)) or default * rank
            if len(given) != len(default) * rank or (name != "pads" and min(given) < 1):
                raise ModelError(f"its {name} {list(given)} do not fit a {rank}-D window")
            object.__setattr__(self, name, given)

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilations, strict=True))

    def same(self, lengths: Sequence[int], *, lower: bool = False) -> "Window":
        """Padded to give one output per stride. An odd element goes last, or first if `lower`."""
        axes = zip(lengths, self.strides, self.spans, strict=True)
        totals = [max((n - 1) // stride * stride + span - n, 0) for n, stride, span in axes]
        return self.padded_by(totals, lower=lower)

    def padded_by(self, totals: Sequence[int], *, lower: bool) -> "Window":
        starts = [(total + lower) // 2 for total in totals]
        return replace(self, pads=[*starts, *np.subtract(totals, starts).tolist()])

    def planar(self) -> "Window":
        """As a 2-D window: a 1-D signal is an image of height one."""
        if len(self.size) == 2:
            return self
        pads = (0, self.pads[0], 0, self.pads[1])
        return Window((1, *self.size), (1, *self.strides), (1, *self.dilations), pads)

    @property
    def attributes(self) -> dict[str, Any]:
        flat = self.planar()
        return {name: tuple(getattr(flat, name)) for name in ("strides", "pads", "dilations")}


def on_images(b: Builder, value: Value, window: Window, layer: Callable[[Node], Node]) -> Value:
    """Apply `layer` to `value` as [height, width, channels]."""
    x = b.tensor(value)
    if x.rank != len(window.size) + 2:
        raise ModelError(f"its {len(window.size)}-D window does not fit shape {list(x.shape)}")
    layout = channels_last(x.rank)
    moved = b.transposed(x, layout)
    count, *image = moved.sample_shape
    shape = (1, *image)[-3:]
    if count == 1:
        return x.laid_out(layer(b.shaped(moved, shape)), layout)
    if count > _MAX_IMAGES:
        raise UnsupportedError(f"one sample holds {count} images, and the limit is {_MAX_IMAGES}")
    whole, results = b.shaped(moved, (count, *shape)), []
    for i in range(count):
        part = b.emit(ops.Slice((i, 0, 0, 0), (i + 1, *shape), (1,) * 4), whole, role="image")
        result = layer(b.reshaped(part, shape))
        results.append(b.reshaped(result, (1, *result.shape[-len(image) :])))
    b.stacks.add(stack := b.emit(ops.Concat(0), *results, role="images"))
    return x.laid_out(stack, layout)


def _parameters(b: Builder, weights: Const, bias: Value | None) -> list[Node]:
    within_filter = (np.shape(a)[1 - weights.rank :] for a in (weights.step, weights.zero))
    if weights.dtype and any(math.prod(shape) > 1 for shape in within_filter):
        # Steps that vary within a filter, as in blocks, cannot be taken out of its sum.
        weights = Const(weights.array, weights.name)
    nodes = [b.constant(weights, "weight")]
    if bias is not None:
        vector = fixed(bias, "bias").moved(lambda a: np.broadcast_to(a.ravel(), weights.shape[:1]))
        nodes.append(b.constant(vector, "bias"))
    return nodes


def _filters(weights: Const) -> Const:
    """[outputs, inputs, ...] as [outputs, height, width, inputs]."""
    return weights.moved(lambda w: np.moveaxis(w if w.ndim == 4 else w[:, :, None], 1, -1))


def conv(
    b: Builder, x: Value, weights: Value, bias: Value | None, window: Window, groups: int = 1
) -> Value:
    """Weights are [outputs, inputs / groups, ...]."""
    parameters = _parameters(b, _filters(fixed(weights, "weights")), bias)
    op = ops.Conv(groups=groups, **window.attributes)
    return on_images(b, x, window, lambda image: b.emit(op, image, *parameters))


def conv_transpose(
    b: Builder, x: Value, weights: Value, bias: Value | None, window: Window, groups: int = 1
) -> Value:
    """Weights are [inputs, outputs / groups, ...]. `window.pads` are taken off the full result,
    so output padding is a negative amount at the end."""

    def flipped(w: Array) -> Array:
        grouped = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        return np.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, w.ndim)))

    parameters = _parameters(b, _filters(fixed(weights, "weights").moved(flipped)), bias)
    flat = window.planar()
    margins = np.tile(flat.spans, 2) - 1 - flat.pads
    op = ops.Conv(groups=groups, dilations=tuple(flat.dilations), pads=tuple(margins.clip(0)))

    def layer(image: Node) -> Node:
        if max(flat.strides) > 1:
            gaps = (flat.strides[0] - 1, flat.strides[1] - 1, 0)
            image = b.emit(ops.Pad((0, 0, 0), (0, 0, 0), gaps), image, role="spread")
        result = b.emit(op, image, *parameters)
        if margins.min() >= 0:
            return result
        top, left, bottom, right = (-margins).clip(0)
        height, width, channels = result.shape
        crop = ops.Slice((top, left, 0), (height - bottom, width - right, channels), (1, 1, 1))
        return b.emit(crop, result, role="crop")

    return on_images(b, x, window, layer)


def dense(b: Builder, value: Value, weights: Value, bias: Value | None = None) -> Value:
    """Over the last axis. Weights are [outputs, inputs]."""
    x, matrix = b.tensor(value), fixed(weights, "weights")
    if matrix.rank != 2 or x.shape[-1:] != matrix.shape[1:]:
        raise ModelError(f"weights of shape {list(matrix.shape)} do not fit {list(x.shape)}")
    x.leave_batch(x.rank - 1)
    layout = (*(axis for axis in x.layout if axis != x.rank - 1), x.rank - 1)
    if math.prod(x.sample_shape[:-1]) == 1:
        node, matrix = flattened(b, x, matrix)
    else:
        node = b.arranged(x, layout, 1)
    return x.laid_out(b.emit(ops.Dense(), node, *_parameters(b, matrix, bias)), layout)


def batch_norm(
    b: Builder, value: Value, statistics: Sequence[Value], epsilon: float, axis: int = 1
) -> Value:
    """`statistics` are gamma, beta, the mean and the variance."""
    x, op = b.tensor(value), ops.BatchNorm(epsilon)
    vectors = [fixed(vector, "statistics") for vector in statistics]
    roles = ("gamma", "beta", "mean", "variance")
    axis = checked_axis(axis, x.rank)
    x.leave_batch(axis)
    if not x.walk.is_straight and x.node.type.size == x.shape[axis]:  # a flattened image
        pairs = [flattened(b, x, vector) for vector in vectors]
        return x.holding(b.emit(op, pairs[0][0], *map(b.constant, (v for _, v in pairs), roles)))
    layout = (*(i for i in x.layout if i != axis), axis)
    return x.laid_out(
        b.emit(op, b.arranged(x, layout, 1), *map(b.constant, vectors, roles)), layout
    )


def normalize(
    b: Builder, value: Value, axes: Sequence[int], epsilon: float, *, centered: bool = True
) -> Value:
    """To a mean square of 1 over `axes`, and if `centered` a mean of 0: layer, instance, group and
    RMS norm."""
    x = b.tensor(value)
    node, positions = movement.along(b, x, [checked_axis(axis, x.rank) for axis in axes])
    op = ops.Normalize(tuple(sorted(positions)), centered, epsilon)
    return b.folded(x.laid_out(b.emit(op, node), x.layout))


def group_normalize(b: Builder, x: Value, groups: int, epsilon: float) -> Value:
    if groups in (1, x.shape[1]):
        return normalize(b, x, range(1 if groups == 1 else 2, x.rank), epsilon)
    grouped = movement.reshape(x, (x.shape[0], groups, -1, *x.shape[2:]))
    return movement.reshape(normalize(b, grouped, range(2, grouped.rank), epsilon), x.shape)


def local_response_norm(
    b: Builder, x: Value, before: int, after: int, alpha: float, beta: float, bias: float
) -> Value:
    """Divide by a power of the mean square of each channel and its neighbours."""
    channels = x.shape[1]
    neighbours = axis_indices(before + 1 + after) - before + np.arange(channels)[:, None]
    inside = neighbours.clip(0, channels - 1)
    weights = (inside == neighbours) * alpha / neighbours.shape[1]
    energy = resample(b, elementwise.apply(b, ops.Power(2), x), 1, inside, weights)
    factor = elementwise.apply(b, ops.Power(-beta), elementwise.scaled(b, energy, shift=bias))
    return elementwise.mul(b, x, factor)


def affine(b: Builder, x: Value, scale: Value | None, shift: Value | None, axis: int = -1) -> Value:
    """Scale and shift by arrays whose last axis is `axis` of `x`."""
    ones = (1,) * (x.rank - 1 - checked_axis(axis, x.rank))
    for operation, operand in ((elementwise.mul, scale), (elementwise.add, shift)):
        if operand is not None:
            x = operation(b, x, movement.reshape(operand, operand.shape + ones))
    return x
