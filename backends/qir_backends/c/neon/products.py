"""How NEON multiplies and accumulates.

It cannot broadcast while it loads at an offset, but it can multiply by one lane of a register. So
a step loads up to a whole vector of each pixel's inputs, and takes them in `parts`: one register
of weights for each part and each register of sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product as combinations
from typing import ClassVar

import numpy as np

from qir.ir import Array
from qir_backends.c.neon.simd import NeonSimd
from qir_backends.c.vector.products import Longs, Product, WholeSteps
from qir_backends.c.vector.simd import Operand, Simd

_LOADED_TOGETHER = 4  # registers of weights
_ISSUED = 2  # vector instructions a cycle, on Cortex-A76


@dataclass(frozen=True)
class InParts(WholeSteps):
    parts: int

    part_inputs: ClassVar[int]
    part_instructions: ClassVar[float]  # for one register of sums

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self.parts * self.part_inputs

    @property
    def cycles(self) -> float:  # type: ignore[override]
        return self.parts * self.part_instructions / _ISSUED

    def step_registers(self, pixels: int, registers: int) -> int:
        return pixels + _LOADED_TOGETHER

    def step_cycles(self, pixels: int, registers: int) -> float:
        """Small cores issue loads and the loop's counting in the slots that products would use."""
        others = pixels + -(-self.parts * registers // _LOADED_TOGETHER) + 3
        return (
            max(pixels * registers * self.cycles, self.parts * self.isa.latency) + others / _ISSUED
        )

    def _load_inputs(self, simd: Simd, inputs: Sequence[str]) -> list[str]:
        return [simd.load(x, self.depth * np.dtype(self.input_type).itemsize) for x in inputs]

    def _weights(
        self, simd: Simd, pointer: str, registers: int
    ) -> Iterator[list[tuple[int, int, str]]]:
        """Load the step's weights a few at a time, each with its part and its register of sums."""
        assert isinstance(simd, NeonSimd)
        places = list(combinations(range(self.parts), range(registers)))
        for i in range(0, len(places), _LOADED_TOGETHER):
            some = places[i : i + _LOADED_TOGETHER]
            loaded = simd.load_onward(pointer, len(some))
            yield [(*place, w) for place, w in zip(some, loaded, strict=True)]


@dataclass(frozen=True)
class DotBytes(InParts):
    """Signed bytes, four products to a lane."""

    input_type = np.int8
    part_inputs, part_instructions = 4, 1

    def pack(self, weights: Array) -> Array:
        parts = weights.reshape(*weights.shape[:-1], self.parts, 4)
        return super().pack(np.moveaxis(parts, -2, -4).reshape(weights.shape))

    def write_step(
        self, simd: Simd, sums: list[list[str]], inputs: list[str], weights: str
    ) -> None:
        pixels = self._load_inputs(simd, inputs)
        for loaded in self._weights(simd, weights, len(sums[0])):
            for (part, r, w), (x, row) in combinations(loaded, zip(pixels, sums, strict=True)):
                simd.instruction_into(f"sdot %0.4s, %1.16b, %2.4b[{part}]", row[r], w, x)


@dataclass(frozen=True)
class Words(InParts):
    """16 bits times 16 bits. Each half of a register of weights serves one input."""

    input_type = weight_type = np.int16
    part_inputs, part_instructions = 2, 2

    def step_registers(self, pixels: int, registers: int) -> int:
        return super().step_registers(pixels, registers) if pixels <= 16 else self.isa.registers

    def pack(self, weights: Array) -> Array:
        parts = weights.reshape(*weights.shape[:-1], self.parts, 2)
        return super().pack(np.moveaxis(parts, -2, -4).swapaxes(-1, -2).reshape(weights.shape))

    def write_step(
        self, simd: Simd, sums: list[list[str]], inputs: list[str], weights: str
    ) -> None:
        assert isinstance(simd, NeonSimd)
        # Only the first 16 registers can give a 16-bit element to every lane.
        pixels = [simd.pinned(simd.load(x, 2 * self.depth), i) for i, x in enumerate(inputs)]
        halves = ("smlal %0.4s, %1.4h", "smlal2 %0.4s, %1.8h")
        for loaded in self._weights(simd, weights, len(sums[0])):
            for half, (part, r, w), p in combinations((0, 1), loaded, range(len(sums))):
                text = f"{halves[half]}, %2.h[{2 * part + half}]"
                simd.instruction_into(text, sums[p][r], w, pixels[p])


@dataclass(frozen=True)
class PairedBytes(InParts):
    """Signed bytes without dot products: eight products at a time are summed in 16 bits, for so
    many parts `together` as the weights prove safe, and then added in pairs to the 32-bit sums.

    No input is broadcast. Instead each part reverses the pairs of inputs in another way, so that
    every channel meets every pair once.
    """

    together: int

    input_type = np.int8
    part_inputs = 4

    @property
    def part_instructions(self) -> float:  # type: ignore[override]
        return 2 + 1 / self.together

    @property
    def order(self) -> Array:
        """Which input each part has at [half of the vector, channel, element of its pair]. One
        16-bit lane sums a run of an alternating `WeightLimit`."""
        part, half, channel, element = np.indices((self.parts, 2, 4, 2))
        pair = channel ^ part
        if self.parts == 4 and self.together == 1:  # as they lie in memory
            return np.asarray(8 * half + 2 * pair + element)
        if self.parts == 1:
            return np.asarray(half + 2 * element)
        return np.asarray((half + 4 * (pair & 1) + 2 * element + 8 * (pair >> 1)) % self.depth)

    def step_registers(self, pixels: int, registers: int) -> int:
        return pixels * self.together + _LOADED_TOGETHER + max(4 // self.together, 2) + 1

    def step_cycles(self, pixels: int, registers: int) -> float:
        return super().step_cycles(pixels, registers) + pixels * self.parts / _ISSUED

    def arranged(self, weights: Array) -> Array:
        """From [..., channels, depth] to [..., runs, `together`, halves, channels, elements]."""
        picked = weights[..., np.arange(4)[:, None], self.order]
        return np.asarray(picked.reshape(*weights.shape[:-2], -1, self.together, 2, 4, 2))

    def pack(self, weights: Array) -> Array:
        return super().pack(self.arranged(weights).swapaxes(-5, -6).reshape(weights.shape))

    def write_step(
        self, simd: Simd, sums: list[list[str]], inputs: list[str], weights: str
    ) -> None:
        assert isinstance(simd, NeonSimd)
        first, registers, n = self.order[0].ravel(), len(sums[0]), self.together
        pixels = self._load_inputs(simd, inputs)
        if (first != np.arange(16)).any():
            pixels = [simd.shuffle(x, simd.pattern(first.astype(np.uint8))) for x in pixels]
        held = []  # each pixel's inputs, for each part of a run
        for part in range(self.parts):
            if part:  # from `pair ^ (part - 1)` to `pair ^ part`
                text = "rev32 %0.8h, %1.8h" if part % 2 else "rev64 %0.8h, %1.8h"
                pixels = [simd.instruction(text, x) for x in pixels]
            held.append(pixels)
            if len(held) < n:
                continue
            for r in range(0, registers, each := _LOADED_TOGETHER // n):
                loaded = simd.load_onward(weights, min(each, registers - r) * n)
                for row, xs in zip(sums, zip(*held, strict=True), strict=True):
                    self._run(simd, row[r : r + each], xs, loaded)
            held = []

    def _run(self, simd: Simd, totals: list[str], xs: Sequence[str], weights: list[str]) -> None:
        """The registers take turns, so that no instruction waits for the one before it."""
        narrow = [simd.code.name() for _ in totals]
        for (k, x), is_high in combinations(enumerate(xs), (False, True)):
            for run, w in zip(narrow, weights[k :: self.together], strict=True):
                if k or is_high:
                    lanes = "2 %0.8h, %1.16b, %2.16b" if is_high else " %0.8h, %1.8b, %2.8b"
                    simd.instruction_into(f"smlal{lanes}", run, w, x)
                else:
                    simd.code.line(f'START("smull %0.8h, %1.8b, %2.8b", {run}, {w}, {x});')
        for total, run in zip(totals, narrow, strict=True):
            simd.instruction_into("sadalp %0.4s, %1.8h", total, run, run)


@dataclass(frozen=True)
class DotLanes(Product):
    """For depthwise layers: each lane has four pixels of a channel of its own."""

    depth = 4
    input_type = np.int8

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.instruction_into("sdot %0.4s, %1.16b, %2.16b", total, weights, x)


@dataclass(frozen=True)
class WordLanes(Product):
    """For depthwise layers: one tap at a time, in the low half of a register."""

    depth = 1
    input_type = weight_type = np.int16

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.instruction_into("smlal %0.4s, %1.4h, %2.4h", total, weights, x)


@dataclass(frozen=True)
class NeonLongs(Longs):
    weight_type = np.int32

    def load_weights(self, simd: Simd, pointer: str) -> str:
        return simd.load(pointer, self.register_bytes)

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        return simd.load(pointer, 4)

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        simd.instruction_into("smlal %0.2d, %1.2s, %2.s[0]", total, weights, x)
