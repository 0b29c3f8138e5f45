"""How AVX2 and AVX-512 multiply and accumulate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product as combinations

import numpy as np

from qir.ir import Array
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.products import Longs, Product, WholeSteps
from qir_backends.c.vector.simd import Memory, Operand, Simd
from qir_backends.c.x86.simd import pairs_summed

_RUNS_AT_ONCE = 3  # registers of a pixel that share the broadcast of an input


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
class ShortRuns(WholeSteps):
    """As `Bytes`, for weights that let 16 bits hold the sum of a few `parts` of four inputs. One
    widening then serves them all."""

    parts: int

    input_type = np.uint8

    @property
    def depth(self) -> int:  # type: ignore[override]
        return 4 * self.parts

    @property
    def cycles(self) -> float:  # type: ignore[override]
        return 0.55 * self.parts + 0.27

    def step_registers(self, pixels: int, registers: int) -> int:
        """A run for each register, an input, a product and the ones that widen."""
        return min(registers, _RUNS_AT_ONCE) + 2 + (registers > 1)

    def step_cycles(self, pixels: int, registers: int) -> float:
        weights, held = self.parts * registers, self._held(pixels, registers)
        inputs = self.parts * -(-registers // _RUNS_AT_ONCE)
        loads = (held + pixels * (inputs + weights - held) + weights) / 2
        return max(pixels * registers * self.cycles, loads) + 0.05 * loads + 0.6

    def _held(self, pixels: int, registers: int) -> int:
        """How many registers of weights there is room for. Each pixel loads the others anew."""
        room = self.isa.registers - pixels * registers - self.step_registers(pixels, registers)
        return min(room, self.parts * registers) * (pixels > 1)

    def pack(self, weights: Array) -> Array:
        parts = weights.reshape(*weights.shape[:-1], self.parts, 4)
        return super().pack(parts.swapaxes(-2, -3).reshape(weights.shape))

    def write_step(
        self, simd: Simd, sums: list[list[str]], inputs: list[str], weights: str
    ) -> None:
        registers, size = len(sums[0]), self.isa.bytes
        pointers = [f"{weights} + {i * size}" for i in range(registers * self.parts)]
        held = self._held(len(sums), registers)
        operands: list[Operand] = [*map(simd.load, pointers[:held])]
        operands += [Memory(pointer, size) for pointer in pointers[held:]]
        for (totals, pixel), first in combinations(
            zip(sums, inputs, strict=True), range(0, registers, _RUNS_AT_ONCE)
        ):
            runs: dict[int, str] = {}
            for part in range(self.parts):
                x = simd.broadcast(f"{pixel} + {4 * part}")
                for r in range(first, min(first + _RUNS_AT_ONCE, registers)):
                    product = simd.instruction("vpmaddubsw", x, operands[r * self.parts + part])
                    if part:
                        simd.update("add", runs[r], product, 16)
                    else:
                        runs[r] = product
            for r, run in runs.items():
                simd.update("add", totals[r], pairs_summed(simd, run))
        simd.code.line(f"{weights} += {len(pointers) * size};")


@dataclass(frozen=True)
class ByteRuns(Product):
    """As `ShortRuns`, for runs of many `steps`: the wide sums then wait in memory."""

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


def _encoded(mnemonic: str, isa: Isa) -> str:
    """Unless told otherwise, assemblers give VNNI the encoding of AVX-512 at any width."""
    return mnemonic if isa.bytes == 64 else f"%{{vex%}} {mnemonic}"


@dataclass(frozen=True)
class VnniBytes(Product):
    """Unsigned times signed bytes, added to 32 bits by one instruction."""

    depth = 4
    input_type = np.uint8
    spare_registers = 0
    shares_inputs = True

    @property
    def pairs_pixels(self) -> bool:  # type: ignore[override]
        return self.isa.joins_halves

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.instruction_into(_encoded("vpdpbusd", self.isa), total, str(x), weights)


@dataclass(frozen=True)
class VnniWords(Words):
    spare_registers = 0
    shares_inputs = True

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        is_folded = uses == 1 and self.isa.bytes == 64  # only AVX-512 broadcasts an operand
        return Memory(pointer, 4) if is_folded else super().input(simd, pointer, uses)

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.instruction_into(_encoded("vpdpwssd", self.isa), total, weights, x)


@dataclass(frozen=True)
class SharedLongs(Longs):
    """32 registers have room for the weights of a whole row of taps."""

    shares_inputs = True
