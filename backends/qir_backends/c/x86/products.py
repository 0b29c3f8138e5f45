"""How AVX2 and AVX-512 multiply and accumulate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qir_backends.c.vector.products import Longs, Product
from qir_backends.c.vector.simd import Memory, Operand, Simd
from qir_backends.c.x86.simd import pairs_summed


@dataclass(frozen=True)
class Words(Product):
    """16 bits times 16 bits. With `byte_weights`, weights are widened as they are loaded."""

    byte_weights: bool = False

    depth = 2
    input_type = np.int16

    @property
    def weight_type(self) -> type[np.generic]:  # type: ignore[override]
        return np.int8 if self.byte_weights else np.int16

    def load_weights(self, simd: Simd, pointer: str) -> str:
        return simd.widened(pointer, np.dtype(self.weight_type), 16)

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return simd.instruction("vpmaddwd", weights, x)


@dataclass(frozen=True)
class Bytes(Product):
    """Unsigned times signed bytes. `vpmaddubsw` saturates each pair of products to 16 bits, so the
    weights must prove that it never has to."""

    depth = 4
    input_type = np.uint8
    cycles = 0.85
    spare_registers = 2

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return pairs_summed(simd, simd.instruction("vpmaddubsw", str(x), weights))


@dataclass(frozen=True)
class ByteRuns(Product):
    """As `Bytes`, for weights so small that 16 bits hold the sums of several `steps`."""

    steps: int

    depth = 4
    input_type = np.uint8
    sum_bits = 16

    @property
    def run(self) -> int:  # type: ignore[override]
        return self.steps

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return simd.instruction("vpmaddubsw", str(x), weights)

    def keep(self, simd: Simd, narrow: str, kept: Sequence[str]) -> None:
        simd.add_to_memory(f"&{kept[0]}", pairs_summed(simd, narrow))


@dataclass(frozen=True)
class VnniBytes(Product):
    """Unsigned times signed bytes, added to 32 bits by one instruction."""

    depth = 4
    input_type = np.uint8
    spare_registers = 0
    shares_inputs = pairs_pixels = True

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.instruction_into("vpdpbusd", total, str(x), weights)


@dataclass(frozen=True)
class VnniWords(Words):
    spare_registers = 0
    shares_inputs = True

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        return Memory(pointer, 4) if uses == 1 else super().input(simd, pointer, uses)

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.instruction_into("vpdpwssd", total, weights, x)


@dataclass(frozen=True)
class SharedLongs(Longs):
    """32 registers have room for the weights of a whole row of taps."""

    shares_inputs = True
