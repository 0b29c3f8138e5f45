"""The ways to multiply and accumulate, as the generator sees them.

One *step* takes `depth` neighbouring inputs of a pixel and a register of weights, and adds to the
sums of as many output channels as that register serves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qir.ir import Array
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.simd import Operand, Simd

SHORTEST_RUN = 4  # steps; below this, widening the sums in memory costs more than it saves
LONGEST_RUN = 24  # steps; a run is written out without a loop


@dataclass(frozen=True)
class Product:
    isa: Isa

    depth: ClassVar[int]
    input_type: ClassVar[type[np.generic]]
    weight_type: ClassVar[type[np.generic]] = np.int8  # as packed
    sum_bits: ClassVar[int] = 32  # of the lanes that a step adds to
    cycles: ClassVar[float] = 0.5  # of a step for one register, on a core with all its units busy
    spare_registers: ClassVar[int] = 1  # needed besides the sums, the weights and the input
    input_loads: ClassVar[int] = 1  # what `input` takes
    shares_inputs: ClassVar[bool] = False  # whether to load an input once for the taps of a row
    pairs_pixels: ClassVar[bool] = False  # whether two pixels may share a half-used register

    # Sums under 32 bits are widened after each run of so many steps, into vectors in memory.
    run: ClassVar[int] = 0
    kept_vectors: ClassVar[int] = 1  # for each register
    staggered: ClassVar[bool] = False  # whether a run may start at any step

    @property
    def latency(self) -> int:
        return self.isa.latency

    @property
    def channels(self) -> int:
        """How many output channels one register of sums serves."""
        return self.isa.lanes

    @property
    def register_bytes(self) -> int:
        """Of the weights of one step for one register of sums."""
        return self.channels * self.depth * np.dtype(self.weight_type).itemsize

    def steps_for(self, length: int) -> float:
        """How many steps' time so many neighbouring inputs take."""
        return -(-length // self.depth)

    def pack(self, weights: Array) -> Array:
        """From [..., registers, channels, depth] to [..., registers, `register_bytes`]."""
        ordered = np.ascontiguousarray(weights, self.weight_type)
        return ordered.reshape(*weights.shape[:-2], -1).view(np.uint8)

    def load_weights(self, simd: Simd, pointer: str) -> str:
        return simd.load(pointer)

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        """The inputs of a step, ready for so many `uses` by `accumulate`."""
        return simd.broadcast(pointer)

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        """What one step adds to one register of sums."""
        raise NotImplementedError

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.update("add", total, self.multiply(simd, x, weights), self.sum_bits)

    def keep(self, simd: Simd, narrow: str, kept: Sequence[str]) -> None:
        """Add a register of narrow sums to the `kept_vectors` that hold them in memory."""
        raise NotImplementedError

    def kept_sums(self, kept: Sequence[str]) -> list[str]:
        """Expressions for the 32-bit sums that `keep` has gathered."""
        return list(kept)


@dataclass(frozen=True)
class WholeSteps(Product):
    """A product that writes each step for a whole tile, in an order of its own. Its steps are
    deeper than one instruction, and `pack` may arrange a step's weights in any way."""

    def step_registers(self, pixels: int, registers: int) -> int:
        """Those that a step needs besides its sums, for so many `registers` of each pixel."""
        raise NotImplementedError

    def step_cycles(self, pixels: int, registers: int) -> float:
        raise NotImplementedError

    def write_step(
        self, simd: Simd, sums: list[list[str]], inputs: list[str], weights: str
    ) -> None:
        """`sums` and the pointers `inputs` are by pixel. It moves the variable `weights` on."""
        raise NotImplementedError


@dataclass(frozen=True)
class Longs(Product):
    """32 bits times 32 bits. Registers alternate between even channels and odd ones."""

    depth = 1
    input_type = np.int32
    weight_type: ClassVar[type[np.generic]] = np.int64
    sum_bits = 64

    @property
    def channels(self) -> int:
        return self.isa.lanes // 2

    def pack(self, weights: Array) -> Array:
        *outer, registers, channels, _ = weights.shape
        halves = weights.reshape(*outer, registers // 2, channels, 2).swapaxes(-1, -2)
        return super().pack(halves.reshape(weights.shape))

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return simd.op("mul_halves", weights, x, 64)
