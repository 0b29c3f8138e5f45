"""The ways to multiply and accumulate, and the register tile that they all run in.

One *step* takes `depth` neighbouring inputs of a pixel and a register of weights, and adds to the
sums of as many output channels as that register serves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qir.ir import Array
from qir_backends.c.x86.epilogue import Vector, Wide
from qir_backends.c.x86.simd import Isa, Simd


@dataclass(frozen=True)
class Product:
    isa: Isa

    depth: ClassVar[int]
    input_type: ClassVar[type[np.generic]]

    @property
    def channels(self) -> int:
        """How many output channels one register of weights serves."""
        return self.isa.lanes

    @property
    def cycles(self) -> float:
        """What one step takes for one register, on a core that keeps all its units busy."""
        return 0.5

    @property
    def spare_registers(self) -> int:
        """Besides the sums, the weights and the input."""
        return 0 if self.isa.is_512 else 1

    @property
    def run(self) -> int:
        """If not 0, sums are narrow, and must be widened after so many steps."""
        return 0

    def pack(self, weights: Array) -> Array:
        """From [..., channels, depth] to the bytes of a register on the last axis."""
        return _as_bytes(weights.astype(np.int8))

    def load_weights(self, simd: Simd, pointer: str) -> str:
        return simd.load(pointer)

    def load_input(self, simd: Simd, pointer: str) -> str:
        return simd.load(pointer, "vpbroadcastd", 4)

    def accumulate(self, simd: Simd, total: str, x: str, weights: str) -> None:
        raise NotImplementedError

    def widen(self, simd: Simd, narrow: str) -> list[str]:
        """The 32-bit sums in a register of narrow ones."""
        raise NotImplementedError


def _as_bytes(weights: Array) -> Array:
    return np.ascontiguousarray(weights).reshape(*weights.shape[:-2], -1).view(np.uint8)


def _add(simd: Simd, total: str, value: str, lane: str = "d") -> None:
    simd.into(f"vpadd{lane}", total, total, value)


@dataclass(frozen=True)
class Bytes(Product):
    """Unsigned bytes times signed bytes. Without AVX-512, each pair of products must fit 16 bits."""

    depth = 4
    input_type = np.uint8

    @property
    def cycles(self) -> float:
        return 0.5 if self.isa.is_512 else 0.85

    @property
    def spare_registers(self) -> int:
        return 0 if self.isa.is_512 else 2

    def accumulate(self, simd: Simd, total: str, x: str, weights: str) -> None:
        if self.isa.is_512:
            simd.into("vpdpbusd", total, x, weights)
        else:
            _add(simd, total, *self.widen(simd, simd.op("vpmaddubsw", x, weights)))

    def widen(self, simd: Simd, narrow: str) -> list[str]:
        return [simd.op("vpmaddwd", narrow, simd.splat(0x10001))]


@dataclass(frozen=True)
class ByteRuns(Bytes):
    """As `Bytes`, for weights so small that 16 bits hold the sums of several steps."""

    steps: int

    @property
    def cycles(self) -> float:
        return 0.5 + 1 / self.steps

    @property
    def spare_registers(self) -> int:
        return 1

    @property
    def run(self) -> int:
        return self.steps

    def accumulate(self, simd: Simd, total: str, x: str, weights: str) -> None:
        _add(simd, total, simd.op("vpmaddubsw", x, weights), "w")


@dataclass(frozen=True)
class Words(Product):
    """16 bits times 16 bits. With `byte_weights`, weights are widened as they are loaded."""

    byte_weights: bool = False

    depth = 2
    input_type = np.int16

    def pack(self, weights: Array) -> Array:
        return _as_bytes(weights.astype(np.int8 if self.byte_weights else np.int16))

    def load_weights(self, simd: Simd, pointer: str) -> str:
        return simd.widened(pointer, np.dtype(np.int8 if self.byte_weights else np.int16), 2)

    def accumulate(self, simd: Simd, total: str, x: str, weights: str) -> None:
        if self.isa.is_512:
            simd.into("vpdpwssd", total, x, weights)
        else:
            _add(simd, total, simd.op("vpmaddwd", x, weights))


@dataclass(frozen=True)
class Longs(Product):
    """32 bits times 32 bits. Registers alternate between even channels and odd ones."""

    depth = 1
    input_type = np.int32

    @property
    def channels(self) -> int:
        return self.isa.lanes // 2

    @property
    def spare_registers(self) -> int:
        return 1

    def pack(self, weights: Array) -> Array:
        *outer, registers, channels, _ = weights.shape
        halves = weights.reshape(*outer, registers // 2, channels, 2).swapaxes(-1, -2)
        return _as_bytes(halves.reshape(weights.shape).astype(np.int64))

    def accumulate(self, simd: Simd, total: str, x: str, weights: str) -> None:
        _add(simd, total, simd.op("vpmuldq", x, weights), "q")


@dataclass(frozen=True)
class Stream:
    """The steps of a tile: where each one's inputs and weights are."""

    count: int
    inputs: str  # a pointer to bytes
    offset: str  # from there to the inputs of step `s`
    weights: str  # a pointer to bytes; each step's registers follow the last one's
    register_bytes: int  # of weights in memory
    prefetch: str = ""  # a statement for each step


def sum_tile(
    simd: Simd, product: Product, stream: Stream, pixels: Sequence[int], starts: Sequence[Vector]
) -> list[list[Vector]]:
    """The sums of each pixel, given by the offset of its inputs, for each vector of channels.

    `starts` are the sums before the first step.
    """
    code, lanes = simd.code, simd.isa.lanes
    flat = [half for start in starts for half in (start if isinstance(start, Wide) else [start])]
    registers = len(starts) * lanes // product.channels

    def step(totals: list[list[str]]) -> None:
        code.line(f"const uint8_t *const in = {stream.inputs} + {stream.offset};")
        code.line(f"const uint8_t *const w = {stream.weights} + s * {registers * stream.register_bytes};")
        if stream.prefetch:
            code.line(stream.prefetch)
        pointers = [f"w + {r * stream.register_bytes}" for r in range(registers)]
        if len(pixels) == 1:
            x = product.load_input(simd, f"in + {pixels[0]}")
            for total, pointer in zip(totals[0], pointers, strict=True):
                product.accumulate(simd, total, x, product.load_weights(simd, pointer))
            return
        weights = [product.load_weights(simd, pointer) for pointer in pointers]
        for offset, row in zip(pixels, totals, strict=True):
            x = product.load_input(simd, f"in + {offset}")
            for total, register in zip(row, weights, strict=True):
                product.accumulate(simd, total, x, register)

    if not product.run:
        totals = [[simd.copy(start) for start in flat] for _ in pixels]
        if stream.count * len(pixels) * registers <= _UNROLLED:
            code.line(f'_Pragma("GCC unroll {stream.count}")')
        with code.loop("s", stream.count, type="long"):
            step(totals)
        if isinstance(starts[0], Wide):
            return [[Wide(*row[i : i + 2]) for i in range(0, len(row), 2)] for row in totals]
        return [list(row) for row in totals]

    # The wide sums wait in memory, which leaves the registers to the narrow ones.
    wide = code.name()
    code.line(f"V {wide}[{len(pixels)}][{len(flat)}];")
    places = [[f"&{wide}[{p}][{v}]" for v in range(len(flat))] for p in range(len(pixels))]
    for row in places:
        for place, start in zip(row, flat, strict=True):
            simd.store(place, start)
    with code.loop("first", stream.count, step=product.run, type="long"):
        narrow = [[simd.copy("{0}") for _ in range(registers)] for _ in pixels]
        stop = f"first + {product.run}"
        if stream.count % product.run:
            stop = code.variable("const long", f"{stop} < {stream.count} ? {stop} : {stream.count}")
        with code.loop("s", stop, "first", type="long"):
            step(narrow)
        for row, sums in zip(places, narrow, strict=True):
            widened = (vector for register in sums for vector in product.widen(simd, register))
            for place, vector in zip(row, widened, strict=True):
                simd.store(place, simd.op("vpaddd", vector, simd.load(place)))
    return [[simd.load(place) for place in row] for row in places]


_UNROLLED = 128  # multiply instructions
