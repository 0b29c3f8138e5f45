"""The ways to multiply and accumulate.

One *step* takes `depth` neighbouring inputs of a pixel and a register of weights, and adds to the
sums of as many output channels as that register serves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qir.ir import Array
from qir_backends.c.x86.simd import Isa, Memory, Operand, Simd

LONGEST_RUN = 24  # steps; a run is written out without a loop


@dataclass(frozen=True)
class Product:
    isa: Isa

    depth: ClassVar[int]
    input_type: ClassVar[type[np.generic]]
    addition: ClassVar[str] = "vpaddd"
    kept_vectors: ClassVar[int] = 1
    staggered: ClassVar[bool] = False  # whether a run may start at any step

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

    @property
    def shares_inputs(self) -> bool:
        """Whether it pays to load an input once for all the taps of a row that read it."""
        return self.isa.is_512

    @property
    def input_loads(self) -> int:
        return 1

    def pack(self, weights: Array) -> Array:
        """From [..., channels, depth] to the bytes of a register on the last axis."""
        return _as_bytes(weights.astype(np.int8))

    def load_weights(self, simd: Simd, pointer: str) -> str:
        return simd.load(pointer)

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        return simd.load(pointer, "vpbroadcastd", 4)

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        """What one step adds to one register of sums."""
        raise NotImplementedError

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.into(self.addition, total, total, self.multiply(simd, x, weights))

    def keep(self, simd: Simd, narrow: str, kept: Sequence[str]) -> None:
        """Add a register of narrow sums to the `kept_vectors` that hold them in memory."""
        raise NotImplementedError

    def kept_sums(self, kept: Sequence[str]) -> list[str]:
        """Expressions for the 32-bit sums that `keep` has gathered."""
        return list(kept)


def _as_bytes(weights: Array) -> Array:
    return np.ascontiguousarray(weights).reshape(*weights.shape[:-2], -1).view(np.uint8)


@dataclass(frozen=True)
class Bytes(Product):
    """Unsigned times signed bytes. Without AVX-512, each pair of products must fit 16 bits."""

    depth = 4
    input_type = np.uint8

    @property
    def cycles(self) -> float:
        return 0.5 if self.isa.is_512 else 0.85

    @property
    def spare_registers(self) -> int:
        return 0 if self.isa.is_512 else 2

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return _pairs_summed(simd, simd.op("vpmaddubsw", str(x), weights))

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        if self.isa.is_512:
            simd.into("vpdpbusd", total, str(x), weights)
        else:
            super().accumulate(simd, total, x, weights)


def _pairs_summed(simd: Simd, words: str) -> str:
    return simd.op("vpmaddwd", words, simd.splat(0x10001))


@dataclass(frozen=True)
class ByteRuns(Bytes):
    """As `Bytes`, for weights so small that 16 bits hold the sums of several steps."""

    steps: int

    addition = "vpaddw"

    @property
    def cycles(self) -> float:
        return 0.5

    @property
    def spare_registers(self) -> int:
        return 1

    @property
    def run(self) -> int:
        return self.steps

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return simd.op("vpmaddubsw", str(x), weights)

    def keep(self, simd: Simd, narrow: str, kept: Sequence[str]) -> None:
        simd.add_to_memory("vpaddd", f"&{kept[0]}", _pairs_summed(simd, narrow))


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

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        in_place = self.isa.is_512 and uses == 1
        return Memory(pointer, 4) if in_place else super().input(simd, pointer, uses)

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        if self.isa.is_512:
            simd.into("vpdpwssd", total, weights, x)
        else:
            super().accumulate(simd, total, x, weights)

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return simd.op("vpmaddwd", weights, x)


@dataclass(frozen=True)
class Longs(Product):
    """32 bits times 32 bits. Registers alternate between even channels and odd ones."""

    depth = 1
    input_type = np.int32
    addition = "vpaddq"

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

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return simd.op("vpmuldq", weights, x)
