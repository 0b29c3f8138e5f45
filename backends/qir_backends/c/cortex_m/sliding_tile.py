"""The 3x3 depthwise tile: one output row, a channel at a time, with its weights in registers.

Each column of three inputs is loaded once, and goes into every sum that it belongs to.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from qir.ir import Array
from qir_backends.c.cortex_m.assembly import (
    MAX_OFFSET,
    Element,
    Lines,
    Routine,
    add,
    routine,
    slot,
    split,
    transfer,
    until,
)
from qir_backends.c.cortex_m.scaling import Scaling

_ROWS = ("r0", "r1", "r2")
_UPPER = ("r3", "r6", "r4")  # by column: the weights of the upper two rows
_LOWER = (("r7", "b"), ("r7", "t"), ("r5", "b"))  # and the half that holds that of the third
_SUMS = ("r8", "r9", "r10")  # by the last column that they have taken in
_PAIR, _SINGLE, _SPARE = "r11", "r12", "lr"
# Stack slots. The first five hold the channel's scaling record and its zero point.
_SHIFT, _STREAM, _OUT, _ROW_END, _LOOP_END, _SLOTS = 3, 5, 6, 7, 8, 9


@dataclass(frozen=True)
class SlidingTile:
    width: int  # of the input
    outputs: int
    channels: int
    stride: int
    left: int  # padding
    zero: Array  # of the input, by channel
    source: Element
    out: Element
    scaling: Scaling
    unroll: int

    def stream(self, weights: Array) -> Array:
        """A row of words for each channel, from 8-bit `weights` [channel, row, column]."""
        flat = weights.reshape(-1, 9)
        # SXTB16 makes the operands of two words; the last weight has a word to itself.
        packed = np.ascontiguousarray(flat[:, [0, 1, 3, 4, 2, 6, 5, 7]], np.int8).view("<u4")
        columns = [packed, flat[:, 8:], self.scaling.records]
        columns += [self.zero[:, None]] * bool(self.zero.any())
        return np.hstack([column.astype(np.uint32) for column in columns])

    def routine(self) -> Routine:
        record = [*_SUMS, _PAIR, _SINGLE][: self._zero_slot + bool(self.zero.any())]
        lines = [f"strd r12, r3, {slot(_STREAM)}"]
        lines += [*add("r3", "r0", self.channels), f"str r3, {slot(_ROW_END)}"]
        lines += ["1:", f"ldr lr, {slot(_STREAM)}"]
        lines += [transfer("ld", "lr", ["r3", "r4", "r5", *record]), f"str lr, {slot(_STREAM)}"]
        lines += [f"stm sp, {{{', '.join(record)}}}"]
        lines += ["sxtb16 r6, r3, ror #8", "sxtb16 r3, r3", "sxtb16 r7, r4, ror #8"]
        lines += ["sxtb16 r4, r4"]
        moved = 0  # the output that the pointers stand at
        most = min(self.unroll // 2, MAX_OFFSET // self._pitch - 3)
        for _, run in groupby(range(self.outputs), lambda j: self._output(j, j)):
            first, *others = run
            head, block = split(1 + len(others), max(most, 1))
            if first + head + block - moved > most + 2:
                lines, moved = lines + self._move(first - moved), first
            for j in range(first, first + head):
                lines += self._output(j, moved)
            if block:
                count = 1 + len(others) - head
                lines += add(_SPARE, "r0", count * self.stride * self.channels)
                lines += [f"str {_SPARE}, {slot(_LOOP_END)}", "2:"]
                for j in range(first + head, first + head + block):
                    lines += self._output(j, moved)
                lines += [*self._move(block), *until("r0", _LOOP_END, _SPARE, 2)]
                moved += count
        lines += [*self._move(-moved, 1), *until("r0", _ROW_END, _SPARE, 1)]
        rows = [f"const void *{name}" for name in ("top", "middle", "bottom")]
        return routine("slide", (*rows, "void *out", "const void *stream"), _SLOTS, lines)

    @property
    def _zero_slot(self) -> int:
        return int(self.scaling.records.shape[1])

    @property
    def _pitch(self) -> int:
        return self.channels * max(self.stride, self.out.size)

    def _move(self, outputs: int, channels: int = 0) -> Lines:
        lines = [f"ldr {_SPARE}, {slot(_OUT)}"]
        lines += add(_SPARE, _SPARE, (outputs * self.channels + channels) * self.out.size)
        for row in _ROWS:
            lines += add(row, row, outputs * self.stride * self.channels + channels)
        return [*lines, f"str {_SPARE}, {slot(_OUT)}"]

    def _output(self, index: int, moved: int) -> Lines:
        """Take in the columns that output `index` still lacks, and store it."""
        last = index * self.stride - self.left + 2
        lines: Lines = []
        for column in range(last - (self.stride if index else 3) + 1, last + 1):
            lines += self._column(column, moved)
        total = _SUMS[min(2, self.width + 1 - last) if not self.zero.any() else 2]
        record = (_PAIR, _SINGLE, _SPARE)
        lines += [f"ldm sp, {{{', '.join(record)}}}"]
        lines += self.scaling.accumulate(0, total, record, _SPARE)
        lines += [f"ldr {_PAIR}, {slot(_SHIFT)}"] * (self.scaling.shift is None)
        lines += [*self.scaling.finish(_SINGLE, _PAIR), f"ldr {_SPARE}, {slot(_OUT)}"]
        offset = (index - moved) * self.channels * self.out.size
        return [*lines, f"{self.out.store} {_SINGLE}, [{_SPARE}, #{offset}]"]

    def _column(self, column: int, moved: int) -> Lines:
        if 0 <= column < self.width:
            offset = (column - moved * self.stride) * self.channels
            top, middle, bottom = (f"[{row}, #{offset}]" for row in _ROWS)
            load = self.source.load
            lines = [f"{load} {_PAIR}, {top}", f"{load} {_SPARE}, {middle}"]
            lines += [f"{load} {_SINGLE}, {bottom}", f"pkhbt {_PAIR}, {_PAIR}, {_SPARE}, lsl #16"]
        elif self.zero.any():
            lines = [f"ldr {_SINGLE}, {slot(self._zero_slot)}"]
            lines += [f"pkhbt {_PAIR}, {_SINGLE}, {_SINGLE}, lsl #16"]
        else:
            return []
        for tap in (2, 1, 0):
            index, between = divmod(column + self.left - tap, self.stride)
            if between or not 0 <= index < self.outputs:
                continue
            total, (lower, half) = _SUMS[tap], _LOWER[tap]
            if tap and (column or self.zero.any()):
                lines.append(f"smlad {total}, {_PAIR}, {_UPPER[tap]}, {_SUMS[tap - 1]}")
            else:
                lines.append(f"smuad {total}, {_PAIR}, {_UPPER[tap]}")
            lines.append(f"smlab{half} {total}, {_SINGLE}, {lower}, {total}")
        return lines
