"""Fourier transforms. A complex tensor is its two parts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qir import ops
from qir.errors import ModelError
from qir.ir import Array
from qir_frontends.builder import elementwise, layers, movement
from qir_frontends.builder.core import Builder
from qir_frontends.builder.values import Const, Value, checked_axis, checked_size


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    def each(self, function: Callable[[Value], Value]) -> "Complex":
        return Complex(function(self.real), function(self.imaginary))


def from_pairs(b: Builder, x: Value) -> Complex:
    """A tensor whose last axis holds the real part and then the imaginary one."""
    if x.shape[-1:] != (2,):
        raise ModelError(f"a complex tensor needs a last axis of 2, not shape {list(x.shape)}")
    parts = (movement.strided_slice(b, x, {x.rank - 1: slice(i, i + 1)}) for i in (0, 1))
    return Complex(*(movement.squeeze(part, [-1]) for part in parts))


def as_pairs(b: Builder, z: Complex) -> Value:
    return movement.concat(b, [movement.unsqueeze(part, [-1]) for part in z], -1)


def magnitude(b: Builder, z: Complex) -> Value:
    squares = z.each(lambda part: elementwise.apply(b, ops.Power(2), part))
    return elementwise.apply(b, ops.Power(0.5), elementwise.add(b, *squares))


def stft(
    b: Builder, signal: Value | Complex, window: Array, hop: int, *, onesided: bool
) -> Complex:
    """From [..., samples] to [..., frames, bins]."""
    size = len(window)
    if isinstance(signal, Complex):  # the transform is linear
        p, q = (stft(b, part, window, hop, onesided=onesided) for part in signal)
        return Complex(
            elementwise.sub(b, p.real, q.imaginary), elementwise.add(b, p.imaginary, q.real)
        )
    x = b.tensor(signal)
    if not 0 < size <= x.shape[-1] or hop < 1:
        raise ModelError(f"frames of {size} every {hop} do not fit {x.shape[-1]} samples")
    x.leave_batch(x.rank - 1)
    half, rows = size // 2 + 1, int(np.prod(x.sample_shape[:-1]))
    if ops.fft_radices(size):
        node = b.emit(ops.Stft(window=window, hop=hop), b.shaped(x, (rows, x.shape[-1])))
    else:
        checked_size((2 * half, size))
        filters = (ops.fourier_basis(size, half) * window).reshape(-1, 1, size, 1)
        image = b.shaped(x, (rows, x.shape[-1], 1))
        node = b.emit(ops.Conv(strides=(1, hop)), image, b.constant(Const(filters), "basis"))
    shape = (*x.sample_shape[:-1], node.shape[1], half, 2)
    z = from_pairs(b, x.laid_out(b.reshaped(node, shape), tuple(range(len(shape)))))
    if onesided:
        return z
    # The other bins of a real signal are the conjugates of these.
    k = np.arange(size)
    z = z.each(lambda part: movement.take(b, part, part.rank - 1, np.minimum(k, size - k)))
    signs = Const(np.where(k < half, 1, -1).astype(np.float32))
    return Complex(z.real, elementwise.mul(b, z.imaginary, signs))


def dft(
    b: Builder,
    signal: Value | Complex,
    axis: int,
    size: int | None,
    *,
    onesided: bool,
    inverse: bool = False,
    scale: float = 1.0,
) -> Complex:
    """The transform of `size` elements along `axis`, cut or padded to that, times `scale`."""
    parts = signal if isinstance(signal, Complex) else (signal,)
    axis = checked_axis(axis, parts[0].rank)
    length = parts[0].shape[axis]
    size = size or length
    rows = [
        movement.move_axis(b, movement.pad(b, x, {axis: (0, size - length)}), axis, -1)
        for x in parts
    ]
    window = np.full(size, scale)
    z = stft(b, Complex(*rows) if len(rows) > 1 else rows[0], window, size, onesided=onesided)
    if inverse:  # it is the forward transform, read backwards
        z = z.each(lambda part: movement.take(b, part, part.rank - 1, -np.arange(size) % size))
    return z.each(lambda part: movement.move_axis(b, movement.squeeze(part, [-2]), -1, axis))


def inverse_real_dft(b: Builder, z: Complex, axis: int, size: int | None, scale: float) -> Value:
    """The real signal whose first bins are `z`, times `scale` times its length."""
    bins = z.real.shape[axis]
    size = size or 2 * (bins - 1)
    checked_size((2 * bins, size))
    k = np.arange(bins)
    counts = np.where((k == 0) | (2 * k == size), 1, 2) * (2 * k <= size)  # with the conjugates
    basis = (ops.fourier_basis(size, bins) * counts[:, None, None] * scale).astype(np.float32)
    sums = [
        layers.dense(b, movement.move_axis(b, part, axis, -1), Const(basis[:, i].T))
        for i, part in enumerate(z)
    ]
    return movement.move_axis(b, elementwise.add(b, *sums), -1, axis)
