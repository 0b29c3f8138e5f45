"""The SMLAD tile: up to three pixels by two filters, looped over all the filters of a layer.

It reads a *panel*, which holds each step's two 16-bit inputs for each pixel in turn, and a stream
that holds each pair's weights and then its scaling records.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice

from qir_backends.c.cortex_m.assembly import (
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
from qir_backends.c.cortex_m.weight_formats import Format

MAX_PIXELS = 3
MAX_WIDE_PIXELS = 2  # with sums of 64 bits

_PANEL, _STREAM = "r0", "r1"
_REGISTERS = [*(f"r{n}" for n in range(2, 13)), "lr"]
_OUT, _OTHER, _OUT_END, _PANEL_START, _PANEL_END = range(5)  # stack slots


@dataclass(frozen=True)
class DotTile:
    """Without `scalings`, one for each filter of a pair, it stores plain sums. If `out` has 64
    bits, each is a pair of registers and the products are SMLALD's."""

    steps: int
    filters: int  # if odd, the last pair starts with the filter before it
    pitch: int  # elements from one pixel's results to the next one's
    format: Format
    unroll: int
    out: Element
    scalings: tuple[Scaling, ...] = ()
    other: Element | None = None  # the second operand of the rescale

    @property
    def head(self) -> int:
        """The steps that come before the loop. Each part starts on a fresh word of weights."""
        return self._split[0]

    @property
    def _split(self) -> tuple[int, int]:
        return split(self.steps, self.unroll, self.format.period[1])

    def routine(self, pixels: int) -> Routine:
        head, block = self._split
        free = iter(_REGISTERS)
        sums = [[", ".join(islice(free, n)) for _ in range(pixels)] for n in self._sum_words]
        # SMUAD starts a sum of one word, if it is not in the loop. The others need zeros.
        zeroed = (total for total in sums[0] + sums[1] if "," in total or not head)
        zeros = [f"movs {register}, #0" for total in zeroed for register in total.split(", ")]
        lines = [f"strd r2, r3, {slot(_OUT)}", *add("r2", "r2", self.filters * self.out.size)]
        lines += [f"strd r2, {_PANEL}, {slot(_OUT_END)}"]
        if block:
            lines += [*add("r2", _PANEL, 4 * pixels * self.steps), f"str r2, {slot(_PANEL_END)}"]
        lines += ["1:", *zeros, *self.format.setup(self._spares), *self._products(head, sums, True)]
        if block:
            lines += ["2:", *self._products(block, sums, False)]
            lines += until(_PANEL, _PANEL_END, next(free), 2)
        for first, second in zip(*sums, strict=True):
            lines += self.format.separate(first, second)
        if self.out.size < 8:
            sums = [[total.partition(",")[0] for total in totals] for totals in sums]
        lines += self._results(sums)
        lines += [f"ldrd r2, {_PANEL}, {slot(_OUT_END)}", "cmp lr, r2", "bne 1b"]
        parameters = ("const void *panel", "const void *stream", "void *out", "const void *other")
        return routine("dot", parameters, 5, lines)

    @property
    def _sum_words(self) -> tuple[int, int]:
        """The registers of each filter's sum."""
        return (2, 2) if self.out.size == 8 else self.format.sum_words

    @property
    def _spares(self) -> list[str]:
        return _REGISTERS[len(_REGISTERS) - self.format.spares :]

    def _products(self, steps: int, sums: list[list[str]], starts: bool) -> Lines:
        pixels, (words, period) = len(sums[0]), self.format.period
        free = _REGISTERS[pixels * sum(self._sum_words) : len(_REGISTERS) - self.format.spares]
        # Share the free registers between inputs and weights so that the loads are fewest.
        ahead = min(
            range(1, (len(free) - words) // pixels + 1),
            key=lambda n: 1 / n + 1 / ((len(free) - n * pixels) // words * period),
        )
        inputs, weights = free[: ahead * pixels], free[ahead * pixels :]
        held = len(weights) // words * period
        lines = []
        for step in range(steps):
            if step % held == 0:
                count = -(-min(held, steps - step) // period) * words
                lines.append(transfer("ld", _STREAM, weights[:count]))
            if step % ahead == 0:
                lines.append(transfer("ld", _PANEL, inputs[: min(ahead, steps - step) * pixels]))
            current = weights[step % held // period * words :][:words]
            for index, code, operand in self.format.unpack(current, step % period, self._spares):
                lines += code
                for total, x in zip(sums[index], inputs[step % ahead * pixels :], strict=False):
                    if self._sum_words[index] == 2:
                        lines.append(f"smlald {total}, {x}, {operand}")
                    elif starts and not step:
                        lines.append(f"smuad {total}, {x}, {operand}")
                    else:
                        lines.append(f"smlad {total}, {x}, {operand}, {total}")
        return lines

    def _results(self, sums: list[list[str]]) -> Lines:
        """Store a pair of channels of each pixel, and leave the next place in `lr`."""
        pointers = f"lr, {_PANEL}, {slot(_OUT)}" if self.other else f"lr, {slot(_OUT)}"
        double = "d" if self.other else ""
        lines = [f"ldr{double} {pointers}"]
        for index, totals in enumerate(sums):
            for pixel, total in enumerate(totals):
                place, result = pixel * self.pitch + index, total
                if self.scalings:
                    lines += self._scaled(self.scalings[index], total, pixel, place)
                    result = "r9"
                elif scale := self.format.scales[index]:
                    lines.append(f"asr {total}, {total}, #{scale}")
                for word, register in enumerate(result.split(", ")):
                    offset = place * self.out.size + 4 * word
                    lines.append(f"{self.out.store} {register}, [lr, #{offset}]")
        lines += add("lr", "lr", 2 * self.out.size)
        lines += add(_PANEL, _PANEL, 2 * self.other.size) if self.other else []
        if self.filters % 2:
            lines += [f"ldr r2, {slot(_OUT_END)}", "subs r2, r2, lr", f"cmp r2, #{self.out.size}"]
            lines += ["it eq", "subeq lr, lr, r2"]
            lines += ["it eq", f"subeq {_PANEL}, #{self.other.size}"] if self.other else []
        return [*lines, f"str{double} {pointers}"]

    def _scaled(self, scaling: Scaling, total: str, pixel: int, place: int) -> Lines:
        record = ["r8", "r9", "r10", "r11", "r12"][: scaling.records.shape[1]]
        if pixel:
            lines = [f"ldrd r8, r9, [{_STREAM}, #-{4 * len(record)}]"]
        else:
            lines = [transfer("ld", _STREAM, record)]
        lines += scaling.accumulate(0, total, record, record[2])
        if self.other:
            lines.append(f"{self.other.load} {total}, [{_PANEL}, #{place * self.other.size}]")
            lines += scaling.accumulate(1, total, record, record[3])
        return lines + scaling.finish("r9", record[-1])
