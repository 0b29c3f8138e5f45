"""Running neighbouring layers together, a few rows at a time.

A sweep is a loop of ticks. In each, the last layer computes a row, and the layers before it just
what that needs. A tensor inside the sweep is then a ring of a few rows, and a result can follow
behind an input, over the rows that are no longer read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qir.ir import Array
from qir_backends.c.buffers import Buffer
from qir_backends.c.kernel import Kernel


class Pace(NamedTuple):
    """By the end of tick `t`, a layer has computed `first + rate * t` of its `rows`."""

    first: int
    rate: int
    rows: int


class Reach(NamedTuple):
    """What a layer reads of a buffer, by the number `n` of rows that it has computed."""

    buffer: Buffer
    read: Array  # how many rows those `n` have needed
    spent: Array  # how many rows nothing after them will need


def reaches(kernel: Kernel, upwards: bool) -> list[Reach]:
    """Going `upwards`, the rows of every tensor count from the bottom."""
    found = []
    for buffer in kernel.layer.inputs:
        rows = buffer.grid[0]
        spans = (kernel.layer.rows_read(buffer, y) for y in range(kernel.extent.y))
        start, stop = np.clip([(span.start, span.stop) for span in spans], 0, rows).T
        if upwards:
            start, stop = rows - stop[::-1], rows - start[::-1]
        spent = np.minimum.accumulate(np.append(start, rows)[::-1])[::-1]
        found.append(Reach(buffer, np.maximum.accumulate(np.append(0, stop)), spent))
    return found


@dataclass(frozen=True)
class Sweep:
    upwards: bool  # from the last row to the first
    paces: list[Pace]
    done: list[Array]  # each layer's finished rows: none, and then after each tick
    outputs: list[Buffer]
    reaches: Sequence[list[Reach]]

    @staticmethod
    def of(kernels: Sequence[Kernel], reaches: Sequence[list[Reach]], upwards: bool) -> Sweep:
        heights = [kernel.extent.y for kernel in kernels]
        ticks = np.arange(-max(heights), heights[-1])  # the last layer starts at 0
        needs: dict[Buffer, Array] = {}
        paces, done = [], []
        for kernel, reads, rows in zip(kernels[::-1], reaches[::-1], heights[::-1], strict=True):
            need = needs.get(kernel.layer.output, 0 * ticks)
            if need.any():
                rate = max(int(np.diff(need[need > 0]).max(initial=0)), 1)
            else:
                rate = -(-rows // heights[-1])
            first = int((need - rate * ticks)[need > 0].max(initial=rows - rate * ticks[-1]))
            paces.append(Pace(first, rate, rows))
            done.append(np.clip(first + rate * ticks, 0, rows))
            for reach in reads:
                needs[reach.buffer] = np.maximum(needs.get(reach.buffer, 0), reach.read[done[-1]])
        idle = min(int(np.argmax(rows > 0)) for rows in done)
        paces = [pace._replace(first=pace.first + pace.rate * int(ticks[idle])) for pace in paces]
        done = [np.append(0, rows[idle:]) for rows in done]
        outputs = [kernel.layer.output for kernel in kernels]
        return Sweep(upwards, paces[::-1], done[::-1], outputs, reaches)

    @property
    def ticks(self) -> int:
        return len(self.done[0]) - 1

    def ring(self, buffer: Buffer) -> int:
        """The most rows of a layer's result that are in use at once."""
        return -(-self.lead(buffer, buffer) // buffer.row_bytes)

    def lead(self, result: Buffer, source: Buffer) -> int:
        """How many bytes further `result` is ever written than `source` is spent."""
        writer = self.outputs.index(result)
        written = self.done[writer]
        # A result's newest rows count as unspent until their tick ends, whoever reads them.
        spent = [written[:-1] * result.row_bytes] if result is source else []
        for layer, (done, reads) in enumerate(zip(self.done, self.reaches, strict=True)):
            for reach in reads:
                if (reach.buffer.owner or reach.buffer) is source:
                    rows = reach.spent[done[1:] if layer < writer else done[:-1]]
                    spent.append(rows * reach.buffer.row_bytes)
        ahead = written[1:] * result.row_bytes - np.minimum.reduce(spent)
        return int(ahead[np.diff(written) > 0].max(initial=0))
