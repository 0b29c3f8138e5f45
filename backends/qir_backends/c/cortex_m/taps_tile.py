"""The tile for depthwise windows of any shape: one pixel, and a word of its channels.

It is given a pointer to the input pixel under each tap, so padding and dilation cost it nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qir.ir import Array
from qir_backends.c.cortex_m.assembly import Element, Lines, Routine, routine, slot, transfer
from qir_backends.c.cortex_m.scaling import Scaling

_TAPS, _STREAM, _CHANNEL = "r0", "r1", "r3"
_SUMS = ("r4", "r5", "r6", "r7")
_WEIGHTS = ("r8", "r9", "r10", "r11")


@dataclass(frozen=True)
class TapsTile:
    """`order` lists the channels as they are computed: the last word may repeat some.

    Without a `scaling`, it stores sums of halfwords in 64 bits. Unsigned halfwords count as 2**15
    less, since SMLAD reads them as signed.
    """

    taps: int
    order: Array
    source: Element
    out: Element
    scaling: Scaling | None

    @property
    def width(self) -> int:
        """The channels of a word."""
        return 4 // self.source.size

    @property
    def pairs(self) -> int:
        return -(-self.taps // 2)

    def stream(self, weights: Array, bias: Array) -> Array:
        """Words for each word of channels, from `weights` [channel, tap]. One holds a channel's
        weights for two taps. A scaling has `bias` in it already."""
        padded = np.pad(weights[self.order], [(0, 0), (0, self.taps % 2)])
        pairs = np.ascontiguousarray(padded, "<i2").view("<u4").reshape(-1, self.width, self.pairs)
        words = pairs.swapaxes(1, 2).reshape(len(pairs), -1)
        if self.scaling:
            return np.hstack([words, self.scaling.records.reshape(len(words), -1)])
        return np.hstack(
            [bias[self.order].astype("<i8").view("<u4").reshape(len(words), -1), words]
        )

    def routine(self) -> Routine:
        lines = [f"str r2, {slot(0)}", f"movs {_CHANNEL}, #0", "1:"]
        lines += [] if self.scaling else [transfer("ld", _STREAM, _SUMS)]
        products = self._byte_products if self.source.size == 1 else self._halfword_products
        for tap in range(0, self.taps, 2):
            lines.append(transfer("ld", _STREAM, _WEIGHTS[: self.width]))
            lines += products(tap, min(2, self.taps - tap))
        shift = self.out.size.bit_length() - 1
        lines += [f"ldr lr, {slot(0)}", f"add lr, lr, {_CHANNEL}, lsl #{shift}", *self._results()]
        last = int(self.order[-self.width])
        lines += [f"movw lr, #{last}", f"cmp {_CHANNEL}, lr", f"add {_CHANNEL}, #{self.width}"]
        if last % self.width:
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
        return routine("taps", parameters, 1, lines)

    def _results(self) -> Lines:
        if not self.scaling:
            return [f"stm lr, {{{', '.join(_SUMS)}}}"]
        record, lines = _WEIGHTS[: self.scaling.records.shape[1]], []
        for index, total in enumerate(_SUMS[: self.width]):
            lines.append(transfer("ld", _STREAM, record))
            lines += self.scaling.accumulate(0, total, record, record[2])
            lines += self.scaling.finish("r9", record[-1])
            lines.append(f"{self.out.store} r9, [lr, #{index * self.out.size}]")
        return lines

    def _halfword_products(self, first: int, count: int) -> Lines:
        words = ("r2", "r12")[:count]  # of a lone tap, the second weight is zero
        lines = [f"ldr{'d' * (count - 1)} {', '.join(words)}, [{_TAPS}, #{4 * first}]"]
        lines += [f"ldr {x}, [{x}, {_CHANNEL}, lsl #1]" for x in words]
        lines += [f"eor {x}, {x}, #0x80008000" for x in words if not self.source.signed]
        halves = "pkhbt lr, r2, r12, lsl #16", "pkhtb lr, r12, r2, asr #16"
        for channel, interleave in enumerate(halves):
            operands, total = f"lr, {_WEIGHTS[channel]}", _SUMS[channel]
            if not self.scaling:
                product = f"smlald {', '.join(_SUMS[2 * channel :][:2])}, {operands}"
            else:
                product = (
                    f"smlad {total}, {operands}, {total}" if first else f"smuad {total}, {operands}"
                )
            lines += [interleave, product]
        return lines

    def _byte_products(self, first: int, count: int) -> Lines:
        """Interleave the words of two taps by halves, so that one SMLAD takes both of a channel."""
        extend = "sxtb16" if self.source.signed else "uxtb16"
        pointers = f"[{_TAPS}, #{4 * first}]"
        lines = []
        if count == 2:
            lines += [
                f"ldrd r2, r12, {pointers}",
                *(f"ldr {x}, [{x}, {_CHANNEL}]" for x in ("r2", "r12")),
            ]
            lines += ["pkhbt lr, r2, r12, lsl #16", "pkhtb r12, r12, r2, asr #16"]
        else:  # the second weight is zero
            lines += [f"ldr lr, {pointers}", f"ldr lr, [lr, {_CHANNEL}]", "lsr r12, lr, #16"]
        for channel, (total, weights) in enumerate(zip(_SUMS, _WEIGHTS, strict=True)):
            lines.append(f"{extend} r2, {'r12' if channel > 1 else 'lr'}, ror #{8 * (channel % 2)}")
            product = f"{total}, r2, {weights}"
            lines.append(f"smlad {product}, {total}" if first else f"smuad {product}")
        return lines
