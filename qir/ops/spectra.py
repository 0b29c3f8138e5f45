"""The short-time Fourier transform of real signals, in floats and as an integer FFT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qir.ir import (
    F32,
    Array,
    Bounds,
    DType,
    Evaluator,
    Floats,
    Form,
    Graph,
    Ints,
    Kernel,
    Node,
    Op,
    TensorType,
    default,
    require,
)
from qir.ops.arithmetic import Mul
from qir.ops.integer import Rescale
from qir.ops.linear import Conv, Dense
from qir.ops.movement import Reshape, Take
from qir.ops.pooling import Sum

_RADICES = (7, 5, 3, 2)
_MAX_SIZE = 4096


def fft_radices(size: int) -> list[int] | None:
    """The stages of the complex FFT that transforms `size` real numbers as half as many pairs, if
    there is one: the size must be even, with no prime factor above 7."""
    rest, radices = size // 2, []
    for radix in _RADICES:
        while rest > 1 and rest % radix == 0:
            rest //= radix
            radices.append(radix)
    return radices if rest == 1 and size % 2 == 0 and 4 <= size <= _MAX_SIZE else None


def fourier_basis(size: int, bins: int) -> Floats:
    """[bins, 2, size]: what each sample adds to the real and the imaginary part of each bin."""
    turns = np.outer(np.arange(bins), np.arange(size)) % size / size
    return np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Framed(Op):
    """From [signals, samples] to [signals, frames, features]. A frame is as long as `window`, and
    starts every `hop` samples.

    The features are the real and the imaginary part of each bin in turn, from 0 to the Nyquist
    frequency; or, with `power`, each bin's squared magnitude; or those summed with the weights in
    each row of `bands`, such as mel's.
    """

    letter = "T"

    window: Array
    hop: int
    power: bool = False
    bands: Array = default(np.zeros(0))

    @property
    def bins(self) -> int:
        return len(self.window) // 2 + 1

    def infer(self, *operands: TensorType) -> TensorType:
        shape, size = super().infer(*operands).shape, self.window.size
        is_fast = self.window.ndim == 1 and fft_radices(size)
        require(
            is_fast,
            f"its window must have an even length up to {_MAX_SIZE}, with no prime factor above 7",
        )
        require(len(shape) == 2 and shape[1] >= size, f"it takes [signals, {size} samples or more]")
        require(self.hop > 0, "hop must be positive")
        features = self.bins * (1 if self.power else 2)
        if self.bands.size:
            fits = self.power and self.bands.shape[1:] == (self.bins,) and self.bands.min() >= 0
            require(fits, f"bands need power, and are [count, {self.bins}] with no negative weight")
            features = len(self.bands)
        return TensorType(F32, (shape[0], (shape[1] - size) // self.hop + 1, features))

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        return (0,)


def _bin_powers(graph: Graph, spectrum: Node) -> Node:
    add = graph.add if spectrum.is_float else graph.add_exact
    pairs = graph.add(Reshape((*spectrum.shape[:2], spectrum.shape[2] // 2, 2)), spectrum)
    total = add(Sum((3,)), add(Mul(), pairs, pairs))
    return graph.add(Reshape(total.shape[:3]), total)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stft(Framed):
    """The short-time Fourier transform, from [signals, samples] to [signals, frames, features]."""

    name = "stft"

    window: Floats
    bands: Floats = default(np.zeros(0))

    def compute(self, *operands: Array) -> Array:
        (x,) = operands
        frames = sliding_window_view(x, len(self.window), -1)[..., :: self.hop, :]
        spectrum = np.fft.rfft(frames * self.window)
        if not self.power:
            return np.asarray(np.ascontiguousarray(spectrum).view(np.float64), x.dtype)
        power = spectrum.real**2 + spectrum.imag**2
        return np.asarray(power @ self.bands.T if self.bands.size else power, x.dtype)

    def decompose(self, graph: Graph, node: Node) -> Node:
        (x,), size = node.inputs, len(self.window)
        filters = (fourier_basis(size, self.bins) * self.window).reshape(-1, 1, size, 1)
        image = graph.add(Reshape((*x.shape, 1)), x)
        y = graph.add(Conv(strides=(1, self.hop)), image, graph.constant(filters))
        y = _bin_powers(graph, y) if self.power else y
        return graph.add(Dense(), y, graph.constant(self.bands)) if self.bands.size else y


@dataclass(frozen=True, eq=False, kw_only=True)
class IntStft(Framed):
    """An `stft` in integers: each sample times `window`, less `shift` bits, then an FFT whose
    values keep to 30 bits. Powers lose `power_shift` bits before `bands`.

    The FFT is Cooley and Tukey's, by decimation in time, on the samples taken as pairs. Its
    twiddle factors have 30 fraction bits, and each sum of their products is rounded half up.
    """

    name = "int_stft"
    form = Form.INTEGER

    TWIDDLE_BITS = 30
    VALUE_BITS = 30

    window: Ints
    bands: Ints = default(np.zeros(0))
    shift: int = 0
    power_shift: int = 0

    @cached_property
    def twiddles(self) -> Ints:
        """[size, 2]: the real and the imaginary part of `exp(-2 pi i k / size)`."""
        size = len(self.window)
        return np.asarray(np.rint(fourier_basis(size, 2)[1].T * 2**self.TWIDDLE_BITS), np.int64)

    @property
    def radices(self) -> list[int]:
        return fft_radices(len(self.window)) or []

    @property
    def order(self) -> Ints:
        """Which pair of samples lies at each place before the first stage: digits reversed."""
        pairs = np.arange(len(self.window) // 2).reshape(self.radices)
        return pairs.transpose().ravel()

    def amplitude(self, x: Bounds) -> int:
        """The most that any value in the FFT can be.

        Each is a sum of windowed samples times factors of size one, or for pairs of them at most
        that. Each stage adds an error of under one to each value, and errors add up as samples do.
        """
        size = len(self.window)
        total = sum(map(abs, self.window.tolist())) * x.magnitude >> self.shift
        return total + (total >> 20) + 4 * size

    def check(self, node: Node) -> None:
        (x,) = node.inputs
        require(0 <= self.shift <= 62 and 0 <= self.power_shift <= 60, "a shift is out of range")
        largest = max(map(abs, self.window.tolist()))
        require(largest < 2**31 and x.bounds.signed_bits <= 32, "window and x must fit 32 bits")
        limit = 1 << self.VALUE_BITS - 1
        require(self.amplitude(x.bounds) < limit, "its values must fit 30 bits; raise shift")

    def bounds(self, node: Node) -> Bounds:
        most = self.amplitude(node.inputs[0].bounds)
        if not self.power:
            return Bounds(np.asarray(-most), np.asarray(most))
        sums = self.bands.astype(object).sum(1) if self.bands.size else np.ones(1, object)
        return Bounds(0 * sums, sums * ((most**2 >> self.power_shift) + 1))

    def kernel(self, node: Node) -> Kernel:
        """Its decomposition is its meaning."""
        graph, kind = Graph(), node.inputs[0].type
        x = graph.input("x", kind.shape, node.inputs[0].bounds.dtype)
        y = self._spelled(graph, x, node)
        evaluator = Evaluator(graph.nodes)
        return lambda values: evaluator.run({x: values}, [y])[0]

    def decompose(self, graph: Graph, node: Node) -> Node:
        y, kind = self._spelled(graph, node.inputs[0], node), node.type
        copy = Rescale((np.asarray(1),))
        return graph.add(copy, y, dtype=kind.dtype, step=kind.step, zero=kind.zero)

    def _spelled(self, graph: Graph, x: Node, node: Node) -> Node:
        size, half, (signals, frames, _) = len(self.window), len(self.window) // 2, node.shape
        places = (2 * self.order[:, None] + np.arange(2)).ravel()
        x = graph.add(Take(1, (np.arange(frames)[:, None] * self.hop + places).ravel()), x)
        x = graph.add(Reshape((signals, frames, size)), x)
        z = _values(graph, Rescale((self.window[places],), np.asarray(self.shift)), x)

        k, done = np.arange(half), 1
        for radix in self.radices:
            # Each `radix` transforms of length `done` become one. The first needs no factor, and
            # two halves share their product.
            first, own = (
                k - k % (done * radix) + k % done,
                k % (done if radix == 2 else done * radix),
            )
            turn = size // (done * radix)
            taps = [
                (first + j * done, self._rotation(j * own * turn % size)) for j in range(1, radix)
            ]
            rest = _complex_sum(graph, z, taps, self.TWIDDLE_BITS)
            signs = np.where((radix == 2) & (k != first), -1, 1).repeat(2)
            start = graph.add(Take(2, (2 * first[:, None] + np.arange(2)).ravel()), z)
            z, done = _values(graph, Rescale((np.asarray(1), signs)), start, rest), done * radix

        # With Z for the pairs, X[k] = (Z[k] + conj(Z[-k]) - i W**k (Z[k] - conj(Z[-k]))) / 2.
        k, one = np.arange(half + 1), np.eye(2, dtype=np.int64) << self.TWIDDLE_BITS
        turned = np.array([[0, 1], [-1, 0]]) @ self._rotation(k)
        taps = [(k % half, one + turned), (-k % half, (one - turned) * [1, -1])]
        y = _complex_sum(graph, z, taps, self.TWIDDLE_BITS + 1)
        if not self.power:
            return y
        most = self.amplitude(node.inputs[0].bounds) ** 2 >> self.power_shift
        op = Rescale((np.asarray(1),), np.asarray(self.power_shift), hi=most + 1)
        y = graph.add(op, _bin_powers(graph, y), dtype=DType.holding(0, most + 1))
        if not self.bands.size:
            return y
        bands = graph.constant(self.bands, "bands", Bounds(self.bands, self.bands).dtype)
        return graph.add_exact(Dense(), y, bands)

    def _rotation(self, k: Ints) -> Ints:
        """[count, 2, 2]: multiplying by each twiddle factor, as a matrix."""
        real, imaginary = self.twiddles[k].T
        return np.moveaxis(np.array([[real, -imaginary], [imaginary, real]]), 2, 0)


def _values(graph: Graph, op: Rescale, *operands: Node) -> Node:
    """Values of the FFT. `amplitude` proves that they never reach the limits of their type."""
    return graph.add(op, *operands, dtype=DType.integer(IntStft.VALUE_BITS, signed=True))


def _complex_sum(graph: Graph, z: Node, taps: Sequence[tuple[Ints, Ints]], shift: int) -> Node:
    """For each output, the sum over `taps` of a matrix times the complex element at an index."""
    operands, multipliers = [], []
    for indices, matrices in taps:
        for part in (0, 1):
            operands.append(graph.add(Take(2, (2 * indices + part).repeat(2)), z))
            multipliers.append(matrices[:, :, part].ravel())
    return _values(graph, Rescale(tuple(multipliers), np.asarray(shift)), *operands)
