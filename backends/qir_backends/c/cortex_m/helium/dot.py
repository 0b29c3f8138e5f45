"""Convolutions and dense layers on VMLADAV, which adds 16 products of bytes to one register."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.cortex_m.assembly import Lines, Routine, add, routine, slot, split
from qir_backends.c.cortex_m.helium.finish import HELIUM, LANES
from qir_backends.c.cortex_m.helium.simd import HeliumSimd
from qir_backends.c.cortex_m.helium.strips import Strips
from qir_backends.c.cortex_m.layers import call
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer

_MOST_FILTERS = 64  # of a tile, whose sums all lie in the scratch space
_MOST_PIXELS = 8
# Only even registers can take sums, so the odd ones hold pointers and counts.
_SUMS = ("r0", "r2", "r4", "r6"), ("r8", "r10", "r12", "lr")
_INPUTS, _STREAM, _OUT, _BLOCKS, _STEPS = ("r1", "r3"), "r5", "r7", "r9", "r11"
_WEIGHTS = "q7"  # and the other vector registers hold inputs
_OFFSET_STEPS = 8  # that immediate offsets reach


@dataclass(frozen=True)
class VectorTile:
    """One or two pixels by four filters, looped over `blocks` of filters and then over pixels.

    A step is one vector of inputs. The stream holds [block, step, filter] vectors of weights, and
    the sums are stored as [pair of pixels, block, pixel, filter].
    """

    steps: int
    pitch: int  # bytes from one pixel's window to the next one's
    element_bytes: int
    weight_bytes: int
    unroll: int

    def routine(self, pixels: int, blocks: int) -> Routine:
        # The first steps of the windows stay in registers, for every block.
        kept = self.steps if self.steps * pixels <= 7 else 7 // pixels - 1
        head, block = split(self.steps - kept, self.unroll)
        moves = bool(block) or head > _OFFSET_STEPS
        pointers = _INPUTS[:pixels]
        lines = [f"strd r1, r3, {slot(0)}", f"mov {_STREAM}, r1", f"mov {_OUT}, r2", "mov r1, r0"]
        lines += ["1:", *(add("r3", "r1", self.pitch) if pixels > 1 else [])]
        for step in range(kept):
            lines += [f"vldrb.u8 q{step * pixels + i}, [{x}], #16" for i, x in enumerate(pointers)]
        lines += [f"movs {_BLOCKS}, #{blocks}", "2:"]
        for step in range(kept):
            lines += self._products(pixels, step * pixels, starts=not step)

        def streamed(count: int) -> Iterator[str]:
            for step in range(count):
                for i, x in enumerate(pointers):
                    address = f"[{x}], #16" if moves else f"[{x}, #{16 * step}]"
                    yield f"vldrb.u8 q{kept * pixels + i}, {address}"
                yield from self._products(pixels, kept * pixels)

        lines += streamed(head)
        if block:
            lines += [f"movw {_STEPS}, #{(self.steps - kept) // block}", "3:", *streamed(block)]
            lines += [f"subs {_STEPS}, #1", "bne 3b"]
        lines.append(f"stm {_OUT}!, {{{', '.join(sum(_SUMS[:pixels], ()))}}}")
        for x in pointers * moves:
            lines += add(x, x, 16 * (kept - self.steps))
        lines += [f"subs {_BLOCKS}, #1", "bne 2b"]
        lines += add("r1", "r1", pixels * self.pitch - 16 * kept)
        lines += [f"ldrd {_STREAM}, {_BLOCKS}, {slot(0)}", f"cmp {_OUT}, {_BLOCKS}", "bne 1b"]
        parameters = ("const void *strip", "const void *stream", "void *sums", "const void *end")
        vectors = tuple(f"d{n}" for n in range(16))
        return replace(routine("vdot", parameters, 2, lines), spoils=vectors)

    def _products(self, pixels: int, first: int, *, starts: bool = False) -> Lines:
        bits, lines = 8 * self.element_bytes, []
        widens = self.weight_bytes < self.element_bytes
        for f in range(LANES):
            load, size = ("vldrb.s16", 8) if widens else ("vldrb.u8", 16)
            lines.append(f"{load} {_WEIGHTS}, [{_STREAM}], #{size}")
            lines += [
                f"vmladav{'' if starts else 'a'}.s{bits} {_SUMS[i][f]}, q{first + i}, {_WEIGHTS}"
                for i in range(pixels)
            ]
        return lines


class VectorDot(Strips):
    """The scratch space holds a strip for each row of a pool and each group, and then the sums."""

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        filters, _, _, self.plane = self.weights.shape
        each, (rows, columns) = filters // self.planes, layer.pool_window
        demand(self.planes == 1 or 1 < each <= _MOST_FILTERS)
        weight_bytes = 1 + (self.head.inputs[1].bounds.signed_bits > 8)
        self.element_bytes = max(self.source.dtype.itemsize, weight_bytes)
        top = 1 << 8 * self.element_bytes - 1
        self.flip = top * (self.source.node.type.dtype.hi >= top)
        self.plan_sums()
        self.steps = -(-self.width * self.column_bytes // HELIUM.bytes)
        sizes = self.element_bytes, weight_bytes, max(unroll // 3, 2)
        self.dot = VectorTile(self.steps, self.step * self.column_bytes, *sizes)
        widths = list(range(1, max(_MOST_PIXELS // (rows * columns), 1) + 1))
        width = self.tile_width(widths if layer.pool else widths[1::2])
        self.tile = Tile(1, width, min(each, _MOST_FILTERS))
        self.pitch = self.strip_bytes(width * columns)
        self.sums_offset = rows * self.planes * self.pitch
        self.row_sums = 4 * width * columns * round_up(self.tile.c, LANES)  # bytes
        self.scratch_bytes = self.sums_offset + rows * self.row_sums

    def write(self, code: Code) -> None:
        self.stream = code.constant(self._stream(), weights=True)
        super().write(code)

    def _stream(self) -> Array:
        depth = self.steps * HELIUM.bytes // self.element_bytes
        rows = self.weights.swapaxes(1, 2).reshape(self.planes, -1, self.weights[0].size)
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % LANES), (0, depth - rows.shape[2])])
        blocks = rows.reshape(-1, LANES, self.steps, depth // self.steps).swapaxes(1, 2)
        return blocks.astype(f"i{self.dot.weight_bytes}")

    def enter(self, code: Code, axis: str, tile: Tile) -> None:
        rows, columns = self.layer.pool_window
        if axis == "x":
            with code.loop("py", rows):
                to = f"scratch + py * {self.planes * self.pitch}"
                y, x = linear(("y", rows), ("py", 1)), linear(("x", columns))
                self.copy_strips(code, to, y, x, tile.x * columns, self.pitch)

    def compute(self, code: Code, tile: Tile) -> None:
        rows, columns = self.layer.pool_window
        pixels, blocks = tile.x * columns, -(-tile.c // LANES)
        index, depth = f"(c / {self.tile.c})", self.steps * HELIUM.bytes // self.element_bytes
        stream = f"{self.stream} + {index} * {round_up(self.tile.c, LANES) * depth}"
        with code.loop("py", rows):
            strip = linear(
                ("py", self.planes * self.pitch), (index, self.pitch * (self.planes > 1))
            )
            sums = f"scratch + {self.sums_offset} + py * {self.row_sums}"
            for first, stop, together in ((0, pixels & -2, 2), (pixels & -2, pixels, 1)):
                if first < stop:
                    inputs = f"scratch + {strip} + {first * self.dot.pitch}"
                    ends = (f"{sums} + {16 * blocks * pixel}" for pixel in (first, stop))
                    call(code, self.dot.routine(together, blocks), inputs, stream, *ends)
        at = Position(self.at.shape, c="(c + j)")
        for lanes in self.each_vector(code, tile.c):
            simd = HELIUM.simd(code)
            self.store_vectors(simd, at, self._heads(simd, tile, at), lanes)

    def _heads(self, simd: HeliumSimd, tile: Tile, at: Position) -> Iterator[str]:
        rows, columns = self.layer.pool_window
        pixels, blocks = tile.x * columns, -(-tile.c // LANES)

        def total(row: int, pixel: int) -> str:
            together = 2 if pixel < pixels & -2 else 1
            offset = row * self.row_sums + 16 * (blocks * (pixel & -2) + pixel % 2)
            sums = f"scratch + {self.sums_offset} + j * {4 * together}"
            loaded = simd.widened(sums, np.dtype(np.int32), offset=offset)
            return self.biased(simd, at)(loaded)

        for i in range(tile.x):
            window = (total(row, i * columns + x) for row, x in np.ndindex(rows, columns))
            yield reduce(lambda a, b: simd.op("max", a, b), window)
