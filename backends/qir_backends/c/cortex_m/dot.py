"""Convolutions and dense layers on SMLAD: widen a few pixels' windows once, then run the tile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.cortex_m.assembly import MAX_OFFSET, Element
from qir_backends.c.cortex_m.dot_tile import MAX_PIXELS, MAX_WIDE_PIXELS, DotTile
from qir_backends.c.cortex_m.layers import (
    LinearKernel,
    call,
    element_of,
    in_blocks,
)
from qir_backends.c.cortex_m.panel import Widening
from qir_backends.c.cortex_m.runs import padded_reader, reader
from qir_backends.c.cortex_m.weight_formats import choose_format, plain_format
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.position import Position, grid, linear
from qir_backends.c.schedule import Layer


class Dot(LinearKernel):
    """The scratch space holds each group's panel, a row of padded or unpacked inputs, and then
    the tile's sums or, if it finishes the layer itself, its packed results and residuals."""

    sum_bits = 63

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        filters, _, width, channels = self.weights.shape
        self.groups, pitch = self.op.group_count, self.source.grid[2]
        each = filters // self.groups
        demand(self.groups == 1 or each > 1)
        if flips := self.source.node.type.dtype.hi >= 2**15:
            self.sums = self.sums_of(-(2**15))
        stride, gap = self.window.strides[1] * pitch, self.window.dilations[1] * pitch
        runs = 1 if gap == channels else width
        element = element_of(self.source)
        self.widening = Widening(
            element, runs, width * channels // runs, gap, stride, unroll, flips
        )
        self.filters = max(filters, 2)
        magnitude = int(self.sums.magnitude.max())
        is_even, columns = bool(self.widening.order.min() >= 0), grid(self.head.shape)[1]
        narrow = choose_format(self.weights, magnitude, is_even, columns)
        is_wide = (
            not narrow or abs(self.sums.offset).max() >= 2**31 or self.head.bounds.signed_bits > 32
        )
        format = narrow if narrow and not is_wide else plain_format(self.weights)
        self.format, self.sum = format, Element(8 if is_wide else 4, True)
        self.steps: int = self.weights.shape[1] * len(self.widening.order)
        # The pixels of a tile are reached by immediate offsets.
        pitch = max(stride * element.size, self.sum.size * self.filters)
        most = MAX_WIDE_PIXELS if is_wide else MAX_PIXELS
        self.pixels: int = min(most, 1 + (MAX_OFFSET - 2 * unroll - 16) // pitch)
        outputs = min(max(self.pixels // layer.pool_window[1], 1), self.extent.x)
        self.pixels = min(self.pixels, outputs * layer.pool_window[1])
        self.tile = Tile(1, outputs, filters)
        self.paired = np.add.outer(np.arange(0, filters, each), in_blocks(each, 2)).ravel()
        even, odd = (self.scaling(self.paired[i::2], format.scales[i]) for i in (0, 1))
        unroll *= 2 if self.pixels == 1 else 1  # its steps are then less than half as long
        shape = (self.steps, max(each, 2), self.filters, format, unroll)
        self.dot = DotTile(*shape, self.sum)
        if even and odd and filters > 1 and not is_wide:
            residual = element_of(self.other) if self.other else None
            self.dot = DotTile(*shape, element_of(layer.output), (even, odd), residual)
            self.finishes = True

    @property
    def scratch_bytes(self) -> int:  # type: ignore[override]
        rows, columns = self.layer.pool_window
        each = self.sum.size * rows * columns
        if self.finishes:
            each = self.layer.output.packed + bool(self.other and self.other.packed)
        return self._sums_offset + each * self.tile.x * self.filters

    @property
    def panel_bytes(self) -> int:
        return 4 * self.pixels * self.steps * self.groups

    @property
    def _sums_offset(self) -> int:
        copies = self.source.packed or any(self.window.pads[1::2])
        patch = copies * self._span(self.pixels) * self._pixel_bytes
        return round_up(self.panel_bytes + patch, self.sum.size)

    @property
    def _pixel_bytes(self) -> int:
        return self.source.grid[2] * self.source.dtype.itemsize

    def _span(self, pixels: int) -> int:
        """How many input columns the windows of neighbouring pixels cover."""
        width, window = self.weights.shape[2], self.window
        return int((pixels - 1) * window.strides[1] + (width - 1) * window.dilations[1] + 1)

    def write(self, code: Code) -> None:
        stream, weight_bytes = self.stream()
        self.constants, self.group_words = code.constant(stream), stream.size // self.groups
        code.weight_bytes += weight_bytes
        super().write(code)

    def stream(self) -> tuple[Array, int]:
        """The words that the tile reads, and how many bytes of them are weights."""
        filters, height = self.weights.shape[:2]
        rows = self.weights.reshape(filters, height, -1).astype(np.int32)
        rows = np.pad(rows, [(0, 0), (0, 0), (0, 1)])[self.paired]  # -1 picks this zero
        pairs = rows[:, :, self.widening.order].reshape(-1, 2, self.steps, 2)
        parts = [part for part in np.split(pairs, [self.dot.head], 2) if part.size]
        halves = [self.format.pack(part).reshape(len(pairs), -1) for part in parts]
        words = np.ascontiguousarray(np.hstack(halves), "<u2").view("<u4")
        return np.hstack([words, *(scaling.records for scaling in self.dot.scalings)]), words.nbytes

    def compute(self, code: Code, tile: Tile) -> None:
        if self.finishes:
            at, count = Position(self.layer.result.shape, c="0"), tile.x * tile.c
            spare, other = f"scratch + {self._sums_offset}", "0"
            if self.other:
                beyond = f"{spare} + {count * self.layer.output.packed}"
                other = self.operand_run(code, self.other, at, count, beyond)
            with self.result_run(code, at, count, spare) as out:
                self.compute_finished(code, tile.x, out, other)
            return
        rows, columns = self.layer.pool_window
        code.line(
            f"int{8 * self.sum.size}_t *const sums = (void *)(scratch + {self._sums_offset});"
        )
        width = tile.x * columns
        with code.loop("py", rows):
            for first in range(0, width, self.pixels):
                pixels, y = min(self.pixels, width - first), linear(("y", rows), ("py", 1))
                self._widen(code, y, linear(("x", columns), offset=first), pixels)
                to = linear(("py", width * self.filters), offset=first * self.filters)
                self._multiply(code, pixels, f"sums + {to}", "0")
        self.finish_tile(code, tile, f"sums[{{pixel}} * {self.filters} + j]", self.sums.offset)

    def compute_finished(self, code: Code, pixels: int, out: str, other: str) -> None:
        """Store a tile's results at `out`, given its residuals at `other`."""
        self._widen(code, "y", "x", pixels)
        self._multiply(code, pixels, out, other)

    def _multiply(self, code: Code, pixels: int, out: str, other: str) -> None:
        with self._each_group(code) as g:
            first = linear((g, self.dot.filters))
            panel = f"scratch + {linear((g, 4 * pixels * self.steps))}"
            stream = f"{self.constants} + {linear((g, self.group_words))}"
            other += f" + {first}" * bool(self.dot.other)
            call(code, self.dot.routine(pixels), panel, stream, f"{out} + {first}", other)

    @contextmanager
    def _each_group(self, code: Code) -> Iterator[str]:
        with code.loop("g", self.groups) if self.groups > 1 else nullcontext():
            yield "g" if self.groups > 1 else "0"

    def _widen(self, code: Code, y: str, x: str, pixels: int) -> None:
        with self.window_rows(code, y, x, pixels), self._each_group(code) as g:
            panel = 4 * pixels * self.steps
            to = linear((g, panel), ("ky", panel // self.weights.shape[1]))
            first = linear((g, self._pixel_bytes // self.groups))
            row = f"(const uint8_t *)row + {first}"
            call(code, self.widening.routine(pixels), f"scratch + {to}", row)

    @contextmanager
    def window_rows(self, code: Code, y: str, x: str, pixels: int) -> Iterator[None]:
        """Loop `ky` over the rows of the windows of the head's row `y`, from column `x` on, with
        `row` at the first of their inputs."""
        source, window, span = self.source, self.window, self._span(pixels)
        (height, width, _), size = source.grid, self._pixel_bytes
        patch, run = f"scratch + {self.panel_bytes}", f"ix * {size}, {span * size}"
        padding = self.padding(code, self._span(self.pixels)) if any(window.pads) else ""
        cases = {}
        if any(window.pads[::2]):
            cases[f"(unsigned)iy >= {height}"] = f"row = {padding}"
        if any(window.pads[1::2]):
            arguments = f"{patch}, {source.row('iy')}, {padding}, {run}, {width * size}"
            cases[f"ix < 0 || ix + {span} > {width}"] = (
                f"{padded_reader(code, source)}({arguments})"
            )
        with code.loop("ky", self.weights.shape[1]):
            code.line(f"const int iy = {self.input_row(y, 'ky')};")
            code.line(f"const int ix = {linear((x, window.strides[1]), offset=-window.pads[1])};")
            code.line(f"const void *row = {patch};")
            for condition, statement in cases.items():
                code.line(f"if ({condition}) {statement}; else")
            if source.packed:
                code.line(f"{reader(code, source)}({patch}, {source.row('iy')}, {run});")
            else:
                code.line(f"row = {source.pointer(Position(source.node.shape, 'iy', 'ix', '0'))};")
            yield
