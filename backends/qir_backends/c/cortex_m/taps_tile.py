"""The tile for depthwise windows of any shape: one pixel, four channels to a word.

It is given a pointer to the input pixel under each tap, so padding and dilation cost it nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qir.ir import Array
from qir_backends.c.cortex_m.assembly import Element, Lines, Routine, routine, transfer
from qir_backends.c.cortex_m.scaling import Scaling

WIDTH = 4  # channels at once

_TAPS, _STREAM, _OUT, _CHANNEL = "r0", "r1", "r2", "r3"
_SUMS = ("r4", "r5", "r6", "r7")


@dataclass(frozen=True)
class TapsTile:
    """`order` lists the channels as they are computed: the last word may repeat some."""

    taps: int
    order: Array
    source: Element
    out: Element
    scaling: Scaling

    def stream(self, weights: Array) -> Array:
        """Words for each four channels, from 8-bit `weights` [channel, tap]."""
        words = weights[self.order].reshape(-1, WIDTH, self.taps).transpose(0, 2, 1)
        packed = np.ascontiguousarray(words, np.int8).view("<u4").reshape(len(words), -1)
        return np.hstack([packed, self.scaling.records.reshape(len(words), -1)])

    def routine(self) -> Routine:
        lines = [f"movs {_CHANNEL}, #0", "1:"]
        for tap in range(0, self.taps, 2):
            lines += self._products(tap, min(2, self.taps - tap))
        record = ["r8", "r9", "r10", "r11"][: self.scaling.records.shape[1]]
        lines.append(f"add lr, {_OUT}, {_CHANNEL}, lsl #{self.out.size // 2}")
        for index, total in enumerate(_SUMS):
            lines.append(transfer("ld", _STREAM, record))
            lines += self.scaling.accumulate(0, total, record, record[2])
            lines += self.scaling.finish("r9", record[-1])
            lines.append(f"{self.out.store} r9, [lr, #{index * self.out.size}]")
        last = int(self.order[-WIDTH])
        lines += [f"movw lr, #{last}", f"cmp {_CHANNEL}, lr", f"add {_CHANNEL}, #{WIDTH}"]
        if last % WIDTH:
            lines += [
                "beq 2f",
                f"cmp {_CHANNEL}, lr",
                "it gt",
                f"movgt {_CHANNEL}, lr",
                "b 1b",
                "2:",
            ]
        else:
            lines.append("bne 1b")
        parameters = ("const void *taps", "const void *stream", "void *out")
        return routine("taps", parameters, 0, lines)

    def _products(self, first: int, count: int) -> Lines:
        inputs, weights = ["r8", "r9"][:count], ["r10", "r11"][:count]
        extend = "sxtb16" if self.source.signed else "uxtb16"
        lines = [transfer("ld", _STREAM, weights)]
        lines += [f"ldr {x}, [{_TAPS}, #{4 * (first + i)}]" for i, x in enumerate(inputs)]
        for i, (x, w) in enumerate(zip(inputs, weights, strict=True)):
            lines.append(f"ldr {x}, [{x}, {_CHANNEL}]")
            for odd in (0, 1):
                lines += [f"{extend} r12, {x}, ror #{8 * odd}", f"sxtb16 lr, {w}, ror #{8 * odd}"]
                for halves, total in (("bb", _SUMS[odd]), ("tt", _SUMS[odd + 2])):
                    if first + i:
                        lines.append(f"smla{halves} {total}, r12, lr, {total}")
                    else:
                        lines.append(f"smul{halves} {total}, r12, lr")
        return lines
