"""Layers with weights of 1 or 2 bits and few levels of input: products become table lookups.

For each few neighbouring inputs there is a table: their dot product with every combination of
weights. The weights are then the indices of a byte shuffle, which takes 4 or 6 bits at a time.
Tables are precomputed, whole or in parts, and a few inputs make the *key* of a part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up, wrapped
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Copy, Layer
from qir_backends.c.vector.direct import Direct
from qir_backends.c.vector.products import LONGEST_RUN, Product
from qir_backends.c.vector.simd import Memory, Operand, Simd
from qir_backends.c.vector.staircases import Counting
from qir_backends.c.vector.sums import sum_in_runs
from qir_backends.c.vector.tiling import Tiling


@dataclass(frozen=True)
class Lookups(Product):
    """Bytes keep the sums for as long as they can, and then 16 bits do."""

    levels: tuple[int, ...]  # the weights that occur, rising
    greatest: int  # of the stored inputs
    in_order: bool = False  # whether bytes follow the channels, or suit `kept_sums`

    input_type = np.uint8
    sum_bits = 8
    shares_inputs = True
    latency = 1  # only an addition depends on the step before
    kept_vectors = 2
    staggered = True

    @property
    def bits(self) -> int:
        return 1 if len(self.levels) <= 2 else 2

    @property
    def cycles(self) -> float:  # type: ignore[override]
        return self.isa.lookup_cycles

    @property
    def register_bytes(self) -> int:
        return self.isa.bytes

    @property
    def depth(self) -> int:  # type: ignore[override]
        return (self.isa.table_bytes.bit_length() - 1) // self.bits

    @property
    def channels(self) -> int:
        return self.isa.bytes

    @property
    def largest_entry(self) -> int:
        return self.depth * self.greatest * max(1, *map(abs, self.levels))

    @property
    def run(self) -> int:  # type: ignore[override]
        return min(255 // self.largest_entry, LONGEST_RUN)

    def lift(self, weights: Array) -> Array:
        """What is added to each weight's products, so that no entry is negative."""
        return np.asarray(np.maximum(-weights.astype(np.int64), 0) * self.greatest)

    @property
    def key_inputs(self) -> int:
        """How many inputs make a key. The tables of a part then take at most 4 kB."""
        most = (4096 // self.isa.table_bytes).bit_length() - 1
        fitting = (n for n in (4, 3, 2) if n * self.greatest.bit_length() <= most)
        return next((n for n in fitting if self.depth % n == 0), 1)

    @property
    def input_loads(self) -> int:  # type: ignore[override]
        return self.depth // self.key_inputs

    @cached_property
    def tables(self) -> Array:
        """[parts, keys, entries]."""
        field, count = self.greatest.bit_length(), self.key_inputs
        levels = np.resize(self.levels, 1 << self.bits)
        keys, entries = np.arange(1 << field * count)[:, None], np.arange(self.isa.table_bytes)
        tables = np.zeros((self.input_loads, len(keys), self.isa.table_bytes), np.int64)
        for k in range(self.depth):
            weights = levels[entries >> k * self.bits & len(levels) - 1]
            inputs = keys >> k % count * field & 2**field - 1
            tables[k // count] += inputs * weights + self.lift(weights)
        return tables.astype(np.uint8)

    def pack(self, weights: Array) -> Array:
        codes = np.zeros(weights.shape, np.uint8)
        for level in self.levels[:-1]:
            codes += weights > level
        index = np.asarray(sum(codes[..., k] << k * self.bits for k in range(self.depth)))
        if self.in_order:
            return index
        return index.reshape(*index.shape[:-1], 4, -1).swapaxes(-1, -2).reshape(index.shape)

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        tables, total = simd.code.constant(self.tables), ""
        for part in range(self.input_loads):
            place = f"{tables} + {part * self.tables[0].size} + KEY({pointer} + {4 * part})"
            if not total:
                total = simd.load_table(place)
            elif self.isa.table_bytes == self.isa.bytes:
                total = simd.op("add", total, Memory(place, self.isa.bytes), 8)
            else:
                total = simd.op("add", total, simd.load_table(place), 8)
        return total

    def multiply(self, simd: Simd, x: Operand, weights: str) -> str:
        return simd.shuffle(str(x), weights)

    def keep(self, simd: Simd, narrow: str, kept: Sequence[str]) -> None:
        """The even bytes are added with the odd ones above them, which `kept_words` takes out."""
        simd.add_to_memory(f"&{kept[0]}", narrow, 16)
        simd.add_to_memory(f"&{kept[1]}", simd.shift("shift_right_unsigned", narrow, 8, 16), 16)

    def kept_words(self, kept: Sequence[str]) -> list[str]:
        """The 16-bit sums of the even bytes, and of the odd ones."""
        return [f"(V)((WordV){kept[0]} - ((WordV){kept[1]} << 8))", kept[1]]

    def kept_sums(self, kept: Sequence[str]) -> list[str]:
        halves, words = ("& 0xffff", ">> 16"), self.kept_words(kept)
        return [f"((UnsignedV){sums} {half})" for half in halves for sums in words]


class Lookup(Direct):
    """Writes the keys of the rows that a call needs to its scratch, then sums as `Direct` does."""

    def __init__(self, layer: Layer, product: Lookups, tiling: Tiling) -> None:
        super().__init__(layer, product, tiling)
        self.lookups, self.split = product, "y"
        weights = self.filters.weights
        # Past the last channel, inputs count as 0 and weights as the first level from 0 up.
        filler = next((level for level in product.levels if level >= 0), product.levels[-1])
        fillers = weights[0, ..., 0].size * (self.length - weights.shape[3])
        lifts = product.lift(weights).sum((1, 2, 3)) + fillers * product.lift(np.array(filler))
        self.bias = self.bias - lifts
        self.keys = self.length // product.key_inputs  # of a pixel
        top, left, bottom, right = self.op.pads
        self.rows, self.columns = (
            top + self.input.grid[0] + bottom,
            left + self.input.grid[1] + right,
        )
        self.scratch_bytes = self.rows * self.distances()[0] + self.isa.bytes

    def distances(self) -> tuple[int, int, int]:
        return self.columns * self.keys * 4, self.keys * 4, self.lookups.input_loads * 4

    def inputs_at(self, at: Position) -> str:
        down, across, _ = self.distances()
        origin = self.op.pads[0] * down + self.op.pads[1] * across
        return f"scratch + {linear((at.y, down), (at.x, across), offset=origin)}"

    def write(self, code: Code) -> None:
        rows, left = self.tile.y * self.layer.pool_window[0], self.op.pads[1]
        first = self.corner(linear(("begin", rows)), "0")
        last = self.corner(linear(("end", rows), offset=-1), "0")
        stop = last.moved((self.filters.weights.shape[1] - 1) * self.op.dilations[0] + 1)
        with (
            code.loop("y", stop.y, first.y, type="long"),
            code.loop("x", self.columns - left, -left, type="long"),
            code.loop("i", self.keys, step=self.isa.lanes, type="long"),
        ):
            self._write_keys(self.isa.simd(code))
        super().write(code)

    def _write_keys(self, simd: Simd) -> None:
        """A dot product gathers the inputs of each key. What it writes past the pixel's last key
        the next pixel overwrites."""
        lookups, count = self.lookups, self.lookups.key_inputs
        at = Position(self.filters.source.shape, "y", "x", linear(("i", count)))
        inputs = simd.load_groups(self.input.pointer(at), count)
        factors = np.zeros((self.keys + self.isa.lanes, 4), np.int8)
        channels = np.arange(self.input.grid[2])
        factors[channels // count, channels % count] = (
            1 << channels % count * lookups.greatest.bit_length()
        )
        keys = simd.copy("{0}")
        simd.add_weighted_bytes(keys, inputs, simd.load(f"{simd.code.constant(factors)} + i * 4"))
        shift = self.isa.table_bytes.bit_length() - 1
        simd.store(f"{self.inputs_at(at)} + i * 4", simd.shift("shift_left", keys, shift))


class ThresholdedLookup(Lookup):
    """Pools and compares the sums in their 16 bits, which takes a third of the instructions."""

    def __init__(self, layer: Layer, product: Lookups, tiling: Tiling) -> None:
        assert layer.head
        weights = layer.head.inputs[1]
        steps = math.prod(weights.shape[1:-1]) * -(-weights.shape[-1] // product.depth)
        demand(steps * product.largest_entry < 2**15 - 1)
        demand(layer.chain and all(isinstance(x.op, Copy) for x in layer.chain[1:]))
        demand(layer.output.dtype.itemsize == layer.output.interleave == 1)
        demand(layer.result.type.zero.ndim <= 1)
        self.counting = Counting.of(layer.chain[0])
        super().__init__(layer, replace(product, in_order=True), tiling)

    def compute_at(self, simd: Simd, tile: Tile, at: Position) -> None:
        size, output, (rows, columns) = self.isa.bytes, self.layer.output, self.layer.pool_window
        registers, (ends, flip, scale, first) = -(-tile.c // size), self.counting
        kept = sum_in_runs(simd, self.lookups, self.stream(simd, tile, at), registers)
        target = simd.opaque(f"(uint8_t *){output.pointer(at)}", "uint8_t *")
        for r in range(registers):
            sums: dict[int, list[str]] = {}  # by the place of their result
            for (y, x), row in zip(self.pixels(tile), kept, strict=True):
                place = y // rows * output.row_bytes + x // columns * output.pitch + r * size
                words = self.lookups.kept_words(row[r])
                if place in sums:
                    words = [
                        simd.op("max", a, b, 16) for a, b in zip(sums[place], words, strict=True)
                    ]
                sums[place] = words
            channel = at.moved(channels=r * size).c
            limits = [np.clip(end - self.bias, 0, 2**15 - 1) for end in ends]
            halves = [[self._load(simd, x, channel, half) for x in limits] for half in (0, 1)]
            flips, firsts = (
                self._load(simd, x, channel) for x in (flip, first + output.node.type.zero)
            )
            for place, words in sums.items():
                even, odd = (simd.copy("{0}") for _ in words)
                for count, lanes, half in zip((even, odd), words, halves, strict=True):
                    for limit in half:
                        simd.count_down_if_greater(count, limit, lanes, 16)
                low, high = (
                    simd.op("and", even, simd.splat(0xFF00FF)),
                    simd.shift("shift_left", odd, 8, 16),
                )
                levels = simd.op("xor", simd.op("or", low, high), flips)
                levels = simd.op("add", levels, levels, 8) if scale == 2 else levels
                width = round_up(
                    min(tile.c - r * size, size), self.isa.lanes if output.spare else 1
                )
                simd.store_part(
                    f"({target} + {place})", simd.op("add", levels, firsts, 8), 0, width
                )

    def _load(self, simd: Simd, array: Array, channel: str, half: int | None = None) -> str:
        """A byte for each channel from `channel` on, or a word for every other one."""
        channels = np.broadcast_to(array, self.extent.c)
        padded = np.resize(channels, round_up(len(channels), self.isa.bytes))
        table = wrapped(padded, 8) if half is None else wrapped(padded[half::2], 16)
        return simd.load(f"(const uint8_t *){simd.code.constant(table)} + {channel}")
