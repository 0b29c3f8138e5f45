"""How the weights of two filters lie in words, and how a tile makes SMLAD operands of them.

A *step* is two elements of a filter, which SMLAD takes as the halves of one register.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qir.ir import Array
from qir_backends.c.cortex_m.assembly import Lines

Unpacked = list[tuple[int, Lines, str]]  # for each filter: which, the code, and the operand


@dataclass(frozen=True)
class Format:
    """16-bit weights, which need no unpacking."""

    spares: ClassVar[int] = 0  # registers that unpacking needs
    sum_words: ClassVar[tuple[int, int]] = (1, 1)  # registers for each filter's sum

    @property
    def period(self) -> tuple[int, int]:
        """So many words hold so many steps of both filters."""
        return 2, 1

    @property
    def scales(self) -> tuple[int, int]:
        """The sums of the two filters come out shifted left by this much."""
        return 0, 0

    def pack(self, weights: Array) -> Array:
        """Little-endian halfwords [pair, word, 2] from weights [pair, filter, step, 2]."""
        return weights.transpose(0, 2, 1, 3)

    def setup(self, spares: list[str]) -> Lines:
        return []

    def unpack(self, words: list[str], step: int, spares: list[str]) -> Unpacked:
        """The operands of a step of the period whose words are in registers."""
        return [(0, [], words[0]), (1, [], words[1])]

    def separate(self, first: str, second: str) -> Lines:
        """Make the two accumulators of a pixel the sums of their own filters."""
        return []


@dataclass(frozen=True)
class Bytes(Format):
    """8-bit weights, one filter in the even bytes and the other in the odd ones."""

    spares = 1

    @property
    def period(self) -> tuple[int, int]:
        return 1, 1

    def pack(self, weights: Array) -> Array:
        return np.asarray(weights[:, 1] << 8 | weights[:, 0] & 0xFF)

    def unpack(self, words: list[str], step: int, spares: list[str]) -> Unpacked:
        return [(i, [f"sxtb16 {spares[0]}, {words[0]}, ror #{8 * i}"], spares[0]) for i in (0, 1)]


@dataclass(frozen=True)
class Stacked(Bytes):
    """8-bit weights as halfwords `256 * second + first`, which saves widening the second filter:
    the word as it is gives 256 times its sum plus the sum of the first."""

    spares = 0

    @property
    def scales(self) -> tuple[int, int]:
        return 0, 8

    def pack(self, weights: Array) -> Array:
        return np.asarray(256 * weights[:, 1] + weights[:, 0])

    def unpack(self, words: list[str], step: int, spares: list[str]) -> Unpacked:
        (word,) = words
        return [(1, [], word), (0, [f"sxtb16 {word}, {word}"], word)]

    def separate(self, first: str, second: str) -> Lines:
        return [f"sub {second}, {second}, {first}"]


@dataclass(frozen=True)
class LongStacked(Stacked):
    """The same for sums that have no 8 bits to spare: the second filter's is kept in 64 bits."""

    sum_words = (1, 2)

    @property
    def scales(self) -> tuple[int, int]:
        return 0, 0

    def separate(self, first: str, second: str) -> Lines:
        low, high = second.split(", ")
        lines = [f"subs {low}, {low}, {first}", f"sbc {high}, {high}, {first}, asr #31"]
        return [*lines, f"lsr {low}, {low}, #8", f"orr {low}, {low}, {high}, lsl #24"]


@dataclass(frozen=True)
class Fields(Format):
    """Weights of 1, 2 or 4 bits. One AND moves a field to the top of each half, where its sign
    counts; if sums so scaled could overflow, SXTB16 then `lowers` it by a byte."""

    spares = 2

    bits: int
    bipolar: bool
    lowers: bool

    @property
    def period(self) -> tuple[int, int]:
        return 1, 8 // self.bits

    @property
    def scales(self) -> tuple[int, int]:
        scale = 16 - self.bits - self.bipolar - 8 * self.lowers
        return scale, scale

    def pack(self, weights: Array) -> Array:
        codes = weights < 0 if self.bipolar else weights & ((1 << self.bits) - 1)
        steps = self.period[1]
        codes = np.pad(codes, [(0, 0), (0, 0), (0, -codes.shape[2] % steps), (0, 0)])
        fields = codes.transpose(0, 2, 1, 3).reshape(len(codes), -1, 2 * steps, 2)
        shifts = 16 - self.bits * np.arange(1, 2 * steps + 1)
        return np.asarray((fields << shifts[:, None]).sum(2))

    def setup(self, spares: list[str]) -> Lines:
        top = (0xFF00 << (8 - self.bits)) & 0xFF00
        return [f"mov {spares[1]}, #{top * 0x10001:#x}"]

    def unpack(self, words: list[str], step: int, spares: list[str]) -> Unpacked:
        operand, mask = spares
        rest = [f"orr {operand}, {operand}, #0x40004000"] * self.bipolar
        rest += [f"sxtb16 {operand}, {operand}, ror #8"] * self.lowers
        shifts = (self.bits * (2 * step + i) for i in (0, 1))
        return [
            (i, [f"and {operand}, {mask}, {words[0]}, lsl #{shift}", *rest], operand)
            for i, shift in enumerate(shifts)
        ]


def choose_format(weights: Array, magnitude: int, even: bool, pixels: int) -> Format | None:
    """The smallest and then the fastest format for `weights`, whose sums stay within
    +-`magnitude`. Bipolar fields hold no zero, so they need filters with no half step (`even`)."""
    lo, hi = int(weights.min()), int(weights.max())
    bits = max(~lo, hi).bit_length() + 1
    formats: list[Format] = []
    if even and (np.abs(weights) == 1).all():
        formats += [Fields(1, True, lowers) for lowers in (False, True)]
    formats += [Fields(n, False, lowers) for n in (2, 4) if bits <= n for lowers in (False, True)]
    if bits <= 8 and lo > -128:  # several pixels share the widening, and need the registers
        formats += [Stacked(), LongStacked()] if pixels == 1 else [Stacked()]
    formats += [Bytes()] * (bits <= 8)
    formats += [Format()] * (bits <= 16)
    return next((f for f in formats if magnitude << max(f.scales) < 2**31), None)


def plain_format(weights: Array) -> Format:
    """The smaller of the formats whose sums need no shift and no separating."""
    return Bytes() if weights.min() >= -128 and weights.max() < 128 else Format()
