"""Widening: from one row of a layer's input to the 16-bit panel that the SMLAD tile reads."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qir.ir import Array
from qir_backends.c.cortex_m.assembly import Element, Lines, Routine, add, routine, split, transfer

_SOURCE, _PANEL, _COUNT = "r1", "r0", "r2"
_REGISTERS = [f"r{n}" for n in range(3, 9)]


@dataclass(frozen=True)
class Widening:
    """A row of a window is `runs` runs of `length` elements that start `gap` elements apart.
    The windows of neighbouring pixels start `stride` elements apart."""

    element: Element
    runs: int
    length: int
    gap: int
    stride: int
    unroll: int
    flips: bool = False  # it takes 2**15 off unsigned halfwords, which SMLAD reads as signed

    @property
    def order(self) -> Array:
        """[step, 2]: the element of the window's row in each half of each step, or -1 if none."""
        per_word = 4 // self.element.size
        whole = self.length - self.length % per_word
        # UXTB16 takes the even bytes of a word, and then the odd ones.
        words = np.arange(whole).reshape(-1, 2, per_word // 2).transpose(0, 2, 1)
        run = np.concatenate([words.ravel(), np.arange(whole, self.length)])
        steps = run + self.length * np.arange(self.runs)[:, None]
        return np.pad(steps, [(0, 0), (0, self.length % 2)], constant_values=-1).reshape(-1, 2)

    def routine(self, pixels: int) -> Routine:
        size = self.element.size
        words, rest = divmod(self.length * size, 4)
        head, block = split(words, max(self.unroll // 4, 1))
        lines: Lines = []
        for run in range(self.runs):
            moved = 4 * (words - head)
            if block:
                lines += [f"movw {_COUNT}, #{words // block}", "1:", *self._words(block, pixels)]
                lines += [*add(_SOURCE, _SOURCE, 4 * block), f"subs {_COUNT}, #1", "bne 1b"]
            lines += self._words(head, pixels)
            for start in range(0, rest, 2 * size):
                lines += self._elements(4 * head + start, rest - start > size, pixels)
            if run + 1 < self.runs:
                lines += add(_SOURCE, _SOURCE, self.gap * size - moved)
        return routine("widen", ("void *panel", "const void *row"), 0, lines)

    def _at(self, pixel: int, offset: int) -> str:
        return f"[{_SOURCE}, #{pixel * self.stride * self.element.size + offset}]"

    def _words(self, count: int, pixels: int) -> Lines:
        even, odd = _REGISTERS[:pixels], _REGISTERS[pixels : 2 * pixels]
        extend = "sxtb16" if self.element.signed else "uxtb16"
        lines = []
        for word in range(count):
            lines += [f"ldr {x}, {self._at(pixel, 4 * word)}" for pixel, x in enumerate(even)]
            if self.element.size == 1:
                for x, y in zip(even, odd, strict=True):
                    lines += [f"{extend} {y}, {x}, ror #8", f"{extend} {x}, {x}"]
            lines += self._stored(even + odd if self.element.size == 1 else even)
        return lines

    def _elements(self, offset: int, both: bool, pixels: int) -> Lines:
        """One step from single loads, which read nothing past the end of the run."""
        load, lines = self.element.load, []
        for pixel, x in enumerate(_REGISTERS[:pixels]):
            lines.append(f"{load} {x}, {self._at(pixel, offset)}")
            if both:
                lines.append(f"{load} {_COUNT}, {self._at(pixel, offset + 1)}")
                lines.append(f"pkhbt {x}, {x}, {_COUNT}, lsl #16")
        return lines + self._stored(_REGISTERS[:pixels])

    def _stored(self, registers: list[str]) -> Lines:
        flips = [f"eor {x}, {x}, #0x80008000" for x in registers if self.flips]
        return [*flips, transfer("st", _PANEL, registers)]
