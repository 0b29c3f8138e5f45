"""The inputs of a tile, copied to the scratch space column by column.

A *strip* holds, for each column that the tile's windows cover, the pixel of each window row. The
window of a pixel is then one run of memory, with its padding in place, whatever rings the input
lies in. Each *plane* of channels, such as a group of a convolution, has a strip of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qir_backends.c.code import Code, round_up, wrapped
from qir_backends.c.cortex_m.helium.finish import HELIUM, Finishing
from qir_backends.c.cortex_m.layers import LinearKernel
from qir_backends.c.kernel import demand
from qir_backends.c.position import linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.emitters import plus

_STRIP_BYTES = 2048  # for a tile's inputs, unless its narrowest needs more
_MOST_ROWS = 32  # of a window; the stack holds a pointer to each
_UNROLLED = 12  # the most vectors of a column that are copied without a loop


class Strips(Finishing, LinearKernel):
    finishes = True

    plane: int  # channels
    element_bytes: int  # in a strip, where bytes may be widened
    flip = 0  # a top bit that is inverted on the way, to make unsigned elements signed

    def __init__(self, layer: Layer, unroll: int) -> None:
        LinearKernel.__init__(self, layer, unroll)
        _, self.height, self.width, _ = self.weights.shape
        demand(self.height <= _MOST_ROWS and self.head.inputs[1].type.dtype.bits > 4)
        stride, dilation = self.window.strides[1], self.window.dilations[1]
        self.shares_columns = dilation == 1 and stride <= self.width
        self.step = stride if self.shares_columns else self.width  # columns from pixel to pixel

    def plan_sums(self) -> None:
        """Decide what is added to the sums of the strips' elements before the epilogue."""
        sums = self.sums_of(-self.flip)
        free = sums.offset * (sums.magnitude.max() < 2**31 - 1 and bool(self.layer.chain))
        self.plan_epilogue(head_bits=32, free_offset=free)
        self.biased = plus(wrapped(self.epilogue.head_offset - sums.offset))

    @property
    def planes(self) -> int:
        return -(-self.source.grid[2] // self.plane)

    @property
    def column_bytes(self) -> int:
        return int(self.height * self.plane * self.element_bytes)

    def strip_bytes(self, pixels: int) -> int:
        """Whole vectors are copied and read, so one may follow the last column."""
        return round_up(self._columns(pixels) * self.column_bytes, 4) + HELIUM.bytes

    def tile_width(self, widths: list[int]) -> int:
        """The widest of `widths` whose strips are small, or all of a row if that is as good."""
        rows, columns = self.layer.pool_window
        size = rows * self.planes
        fit = [n for n in widths if size * self.strip_bytes(n * columns) <= _STRIP_BYTES]
        most = max(fit, default=widths[0])
        dividing = [n for n in fit if self.extent.x % n == 0 and 2 * n > most]
        return self.extent.x if self.extent.x <= most else max(dividing, default=most)

    def _columns(self, pixels: int) -> int:
        return int((pixels - 1) * self.step + self.width)

    def copy_strips(self, code: Code, to: str, y: str, x: str, pixels: int, pitch: int) -> None:
        """Copy the windows of the head's `pixels` from `y` and `x` on, with the planes `pitch`
        bytes apart. Places are filled in rising order, as each copy may run into the next."""
        source, window = self.source, self.window
        height, width, channels = source.grid
        size = source.dtype.itemsize
        zeros = np.pad(self.zero, (0, HELIUM.bytes)).astype(source.dtype)
        padding = f"(const uint8_t *){code.constant(zeros)}" if any(window.pads) else ""
        code.line(f"const uint8_t *rows[{self.height}];")
        with code.loop("ky", self.height):
            code.line(f"const int iy = {self.input_row(y, 'ky')};")
            row = f"(const uint8_t *){source.row('iy')}"
            outside = f"(unsigned)iy >= {height} ? 0 : " * any(window.pads[::2])
            code.line(f"rows[ky] = {outside}{row};")
        code.line(f"uint8_t *to = {to};")
        with self._each_column(code, x, pixels):
            unrolled = self.height * channels * self.element_bytes <= _UNROLLED * HELIUM.bytes
            for ky in _indices(code, "ky", self.height, unrolled):
                inside = [f"rows[{ky}]"] * any(window.pads[::2])
                inside += [f"(unsigned)ix < {width}"] * any(window.pads[1::2])
                pixel = f"rows[{ky}] + ix * {channels * size}"
                pixel = f"{' && '.join(inside)} ? {pixel} : {padding}" if inside else pixel
                self._copy_pixel(code, code.variable("const uint8_t *", pixel), pitch)
                code.line(f"to += {self.plane * self.element_bytes};")

    @contextmanager
    def _each_column(self, code: Code, x: str, pixels: int) -> Iterator[None]:
        stride, gap = self.window.strides[1], self.window.dilations[1]
        first = linear((x, stride), offset=-self.window.pads[1])
        if self.shares_columns:
            with code.loop("ix", f"{first} + {self._columns(pixels)}", first):
                yield
            return
        with code.loop("i", pixels), code.loop("kx", self.width):
            code.line(f"const int ix = {linear((first, 1), ('i', stride), ('kx', gap))};")
            yield

    def _copy_pixel(self, code: Code, pixel: str, pitch: int) -> None:
        simd, dtype, bits = HELIUM.simd(code), self.source.dtype, 8 * self.element_bytes
        lanes = HELIUM.bytes // self.element_bytes
        vectors = -(-self.plane // lanes)
        flips = simd.splat(self.flip * (2**32 - 1) // (2**bits - 1))
        for g in _indices(code, "g", self.planes, self.planes * vectors <= _UNROLLED):
            for k in _indices(code, "k", vectors, vectors <= _UNROLLED):
                first = _split((g, self.plane * dtype.itemsize), (k, lanes * dtype.itemsize))
                value = simd.widened(f"{pixel} + {first[0]}", dtype, bits, first[1])
                value = simd.op("xor", value, flips) if self.flip else value
                place = _split((g, pitch), (k, HELIUM.bytes))
                simd.store_lanes(f"to + {place[0]}", value, 1, 8, place[1])


def _indices(code: Code, name: str, count: int, unrolled: bool) -> Iterator[str]:
    """Each number under `count` in turn or, within a loop over them, its variable."""
    if unrolled or count == 1:
        yield from map(str, range(count))
        return
    with code.loop(name, count):
        yield name


def _split(*terms: tuple[str, int]) -> tuple[str, int]:
    """A sum of indices times factors, as the part that varies and the part that is known."""
    known = sum(int(index) * factor for index, factor in terms if index.isdigit())
    return linear(*(term for term in terms if not term[0].isdigit())), known
