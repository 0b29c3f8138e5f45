"""3x3 convolutions by Winograd's minimal filtering, F(4x4, 3x3) or F(2x2, 3x3), exact in integers.

The filter transform is scaled to whole numbers, so that it and the transformed bytes fit 16 bits.
Sums wrap modulo 2**32, and end as the true result times the square of that scale. Multiplying by
the inverse of its odd part and shifting out the rest gives the result, if it fits the bits left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from itertools import product as combinations
from typing import NamedTuple

import numpy as np

from qir_backends.c.code import Code, in_pieces, narrowed, round_up, wrapped
from qir_backends.c.filters import Filters
from qir_backends.c.kernel import Tile
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.crossing import Crossed
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import Slot
from qir_backends.c.vector.products import Product
from qir_backends.c.vector.simd import Simd
from qir_backends.c.vector.sums import Stream, sum_tile
from qir_backends.c.vector.tiling import Tiling, Work, best_tiling
from qir_backends.c.vector.weighted import SECOND_LEVEL_BYTES, Weighted


class _Lanes:
    """Sums, differences and doublings in lanes of so many `bits`."""

    def __init__(self, simd: Simd, bits: int) -> None:
        self.add, self.sub = partial(simd.op, "add", bits=bits), partial(simd.op, "sub", bits=bits)
        self.twice: Callable[[str], str] = lambda x: self.add(x, x)
        self.four_times = partial(simd.shift, "shift_left", count=2, bits=bits)


def _inputs_of_2(v: _Lanes, d: Sequence[str]) -> list[str]:
    return [v.sub(d[0], d[2]), v.add(d[1], d[2]), v.sub(d[2], d[1]), v.sub(d[3], d[1])]


def _results_of_2(v: _Lanes, m: Sequence[str]) -> list[str]:
    return [v.add(v.add(m[0], m[1]), m[2]), v.add(v.sub(m[1], m[2]), m[3])]


def _inputs_of_4(v: _Lanes, d: Sequence[str]) -> list[str]:
    even, odd = v.sub(d[4], d[2]), v.sub(d[3], d[1])
    first = v.add(v.four_times(v.sub(d[0], d[2])), even)
    last = v.sub(v.sub(d[5], d[3]), v.four_times(odd))
    a, b, c = v.sub(d[4], v.four_times(d[2])), v.sub(d[3], v.four_times(d[1])), v.twice(odd)
    return [first, v.add(a, b), v.sub(a, b), v.add(even, c), v.sub(even, c), last]


def _results_of_4(v: _Lanes, m: Sequence[str]) -> list[str]:
    a, b = v.add(m[1], m[2]), v.sub(m[1], m[2])
    c, d = v.add(m[3], m[4]), v.twice(v.sub(m[3], m[4]))
    last = v.add(b, v.four_times(v.add(d, m[5])))
    return [v.add(v.add(m[0], a), c), v.add(b, d), v.add(a, v.four_times(c)), last]


class _Transform(NamedTuple):
    filters: list[list[int]]
    inputs: Callable[[_Lanes, Sequence[str]], list[str]]
    results: Callable[[_Lanes, Sequence[str]], list[str]]
    odd: int  # the results come out times odd * 2**shift
    shift: int
    input_gain: int  # the most by which a transformed byte exceeds 255 in size, as a factor
    additions: int  # what the transform of one vector of inputs, or of sums, costs about as much as


_TRANSFORMS = {
    2: _Transform(
        [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], _inputs_of_2, _results_of_2, 1, 2, 4, 80
    ),
    4: _Transform(
        [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]],
        _inputs_of_4,
        _results_of_4,
        9,
        6,
        68,
        240,
    ),
}


@dataclass(frozen=True)
class Transformed(Product):
    """Products of 16 bits, between transforms of bytes, for `size` by `size` results at a time."""

    size: int

    @property
    def input_type(self) -> type[np.generic]:  # type: ignore[override]
        return self.isa.byte_type

    def splits_groups(self, columns: int, interleave: int) -> bool:
        """Whether some tile of a result would start within a group of interleaved pixels."""
        return bool((self.size | columns) % interleave)


class Plan(NamedTuple):
    cycles: float
    product: Transformed
    band: int  # rows of tiles that are transformed together
    tiling: Tiling  # of the band's tiles, taken as one row of pixels
    weight_bytes: int
    words: Product  # that the tiling is for


def winograd_plans(filters: Filters, isa: Isa) -> list[Plan]:
    """The plans that are exact for a layer of byte inputs and byte weights."""
    op, (outputs, height, width, inputs) = filters.op, filters.weights.shape
    if (height, width, *op.strides, *op.dilations, op.groups) != (3, 3, 1, 1, 1, 1, 1):
        return []
    plans, words = [], isa.word_product(filters)
    for size, transform in _TRANSFORMS.items():
        rows, columns = (-(-length // size) for length in filters.node.shape[:2])
        fits = filters.node.bounds.signed_bits <= 32 - transform.shift
        if not fits or min(filters.node.shape[:2]) < size:
            continue
        product, points = Transformed(isa, size), (size + 2) ** 2
        weight_bytes = points * round_up(inputs, words.depth) * round_up(outputs, isa.lanes) * 2
        vectors = -(-inputs // (2 * isa.lanes)) + -(-outputs // isa.lanes)
        options = [(words, 0.0)]
        if isa.has_idle_adders and inputs >= Crossed.depth and _can_cross(filters, transform):
            options.append((crossed := Crossed(isa, words), crossed.term_cycles(inputs)))
        bands = (n for n in range(1, rows + 1) if rows % n == 0)
        for band, (own, terms) in combinations(bands, options):
            tiling = best_tiling(Work(Tile(1, band * columns, outputs), own, own.steps_for(inputs)))
            assert tiling
            transforms = vectors * transform.additions * isa.addition_cycles + points * terms
            cycles = rows // band * (points * tiling.cycles + band * columns * transforms)
            # Each band reads all the weights, and should itself stay in the cache.
            cycles += (weight_bytes > SECOND_LEVEL_BYTES) * (rows // band - 1) * weight_bytes / 16
            cycles *= 1 + 0.1 * band * columns * points * inputs * 2 / SECOND_LEVEL_BYTES
            plans.append(Plan(cycles, product, band, tiling, weight_bytes, own))
    return plans


def _can_cross(filters: Filters, transform: _Transform) -> bool:
    """Whether 16 bits hold a transformed input plus a transformed weight."""
    rule, sizes = np.abs(transform.filters), np.abs(filters.weights, dtype=np.int16)
    taps = sizes.transpose(1, 2, 0, 3).reshape(9, -1).astype(np.float32)
    largest = (np.unique(np.kron(rule, rule), axis=0).astype(np.float32) @ taps).max()
    return bool(largest + 255 * transform.input_gain < 2**15)


class Winograd(Weighted):
    """The last tile of each row and column steps back to fit, and repeats some results."""

    def __init__(self, layer: Layer, plan: Plan) -> None:
        super().__init__(
            layer, plan.product.isa, head_bits=32 - _TRANSFORMS[plan.product.size].shift
        )
        self.product, self.size, self.band = plan.product, plan.product.size, plan.band
        self.depth = self.isa.word_product(self.filters).depth
        self.transform, self.points = _TRANSFORMS[self.size], (self.size + 2) ** 2
        self.columns = -(-self.extent.x // self.size)
        self.tiles, self.together = plan.band * self.columns, plan.tiling.tile.x
        self.tile = Tile(plan.band * self.size, self.extent.x, plan.tiling.tile.c)
        if plan.product.splits_groups(self.extent.x, layer.output.interleave):
            self.epilogue, self.bias = None, self.filters.bias
        if self.tile.y >= self.extent.y:
            self.split = "c"
        # Weights too large for the cache are read once, so the sums of all tiles must wait.
        self.waiting = self.together if plan.weight_bytes <= SECOND_LEVEL_BYTES else self.tiles
        self.weight_bytes = plan.weight_bytes
        # In the scratch: for each point the inputs of every tile, then for each point some sums.
        # An odd number of cache lines between points spreads them over the cache's sets.
        self.tile_bytes = 2 * round_up(self.input.grid[2], self.isa.lanes)
        self.point_bytes = round_up(self.tiles * self.tile_bytes, 128) + 64
        self.sum_bytes = round_up(self.waiting * self.tile.c * 4, 128) + 64
        self.terms_start = self.points * (self.point_bytes + self.sum_bytes)
        # Last come the cross terms, if the products have any.
        self.crossed = plan.words if isinstance(plan.words, Crossed) else None
        self.term_bytes = 4 * round_up(self.tiles, self.isa.lanes) if self.crossed else 0
        self.scratch_bytes = self.terms_start + self.points * self.term_bytes

    def write(self, code: Code) -> None:
        self._pack_weights(code)
        first, stop = ("begin", "end") if self.split == "y" else (0, 1)
        with code.loop("band", stop, first):
            self._transform_inputs(code)
            if self.crossed:
                self._write_terms(code, self.crossed)
            for channels in self._loops(code, "c"):
                for tiles in in_pieces(code, "first", self.tiles, self.waiting):
                    self._multiply(code, tiles, channels)
                    self._transform_sums(code, tiles, channels)

    def _pack_weights(self, code: Code) -> None:
        """For each tile of channels: [points, steps, registers, bytes].

        Where weights must come from beyond the cache, a point whose weights fit bytes, once their
        common factor is taken out, keeps them so. Few-bit weights mostly do.
        """
        rule, lanes = np.array(self.transform.filters), self.isa.lanes
        outputs, _, _, inputs = self.filters.weights.shape
        taps = np.zeros((9, round_up(outputs, lanes), round_up(inputs, self.depth)), np.float32)
        taps[:, :outputs, :inputs] = self.filters.weights.reshape(outputs, 9, -1).swapaxes(0, 1)
        rule = np.kron(rule, rule)
        points = (np.float32(rule) @ taps.reshape(9, -1)).astype(np.int16)
        self._factors = np.gcd.reduce(rule, axis=1)
        in_bytes = np.maximum(points.max(1), -points.min(1)) < 128 * self._factors
        in_bytes &= self.weight_bytes > 4 * SECOND_LEVEL_BYTES and in_bytes.mean() > 0.5
        in_bytes &= self.isa.word_product(self.filters, byte_weights=True).weight_type == np.int8
        points[in_bytes] //= self._factors[in_bytes, None].astype(np.int16)
        if in_bytes.all():
            self.crossed = None
        if self.crossed:
            terms = self.crossed.weight_terms(
                points.reshape(self.points, *taps.shape[1:])[..., :inputs]
            )
            self._starts = code.constant(wrapped(-terms))
        pairs = points.reshape(self.points, -1, lanes, taps.shape[2] // self.depth, self.depth)
        steps = pairs.transpose(0, 3, 1, 2, 4)
        kinds = (
            (
                self.isa.word_product(self.filters, byte_weights=narrow),
                np.flatnonzero(in_bytes == narrow),
            )
            for narrow in (False, True)
        )
        self._kinds = [(words, chosen) for words, chosen in kinds if len(chosen)]
        each = self.tile.c // lanes
        blocks = [
            np.concatenate(
                [
                    words.pack(steps[chosen, :, r : r + each]).ravel()
                    for words, chosen in self._kinds
                ]
            )
            for r in range(0, steps.shape[2], each)
        ]
        self._weights = code.constant(np.concatenate(blocks), weights=True)
        self._block_bytes = blocks[0].size

    def _place(self, simd: Simd, tile: str, channel: str) -> Position:
        """Of the first result of a tile of the band."""
        row, column = f"band * {self.band} + {tile} / {self.columns}", f"{tile} % {self.columns}"
        ends = (self.extent.y - self.size, row), (self.extent.x - self.size, column)
        y, x = (f"({at}) * {self.size} < {end} ? ({at}) * {self.size} : {end}" for end, at in ends)
        return Position(self.at.shape, *(simd.opaque(at, "long") for at in (y, x, channel)))

    def _transform_inputs(self, code: Code) -> None:
        simd, side, channels = self.isa.simd(code), self.size + 2, self.input.grid[2]
        rule = partial(self.transform.inputs, _Lanes(simd, 16))
        # Two tiles share a vector if each fills half.
        half_full = 2 * self.tile_bytes == self.isa.bytes
        together = 2 if half_full and self.isa.joins_halves and self.tiles % 2 == 0 else 1
        with (
            code.loop("t", self.tiles, step=together),
            code.loop("i", channels, step=2 * self.isa.lanes),
        ):
            places = (self._place(simd, f"(t + {k})", "i") for k in range(together))
            corners = (self.input.pointer(self.corner(at.y, at.x, at.c)) for at in places)
            cast = "(const uint8_t *)" * (self.input.dtype != np.uint8)
            sources = [simd.opaque(cast + corner) for corner in corners]
            target = simd.opaque(f"scratch + t * {self.tile_bytes} + i * 2")

            def load(y: int, x: int) -> str:
                pointers = [
                    f"{s} + {y * self.input.row_bytes + x * self.input.pitch}" for s in sources
                ]
                return (
                    simd.load_halves_widened(*pointers)
                    if together > 1
                    else simd.widened(pointers[0], self.input.dtype, 16)
                )

            rows = [rule([load(y, x) for x in range(side)]) for y in range(side)]
            for x, column in enumerate(zip(*rows, strict=True)):
                for y, value in enumerate(rule(column)):
                    simd.store(f"{target} + {(y * side + x) * self.point_bytes}", value)

    def _write_terms(self, code: Code, crossed: Crossed) -> None:
        """Those of the weights are fetched meanwhile, since they are read in no simple order."""
        channels = round_up(self.extent.c, self.isa.lanes)
        with code.loop("p", self.points):
            with code.loop("i", channels, step=self.isa.lanes):
                code.line(f"__builtin_prefetch({self._starts} + p * {channels} + i, 0, 2);")
            crossed.write_input_terms(
                self.isa.simd(code),
                f"scratch + p * {self.point_bytes}",
                self.tile_bytes,
                self.tiles,
                self.input.grid[2],
                f"scratch + {self.terms_start} + p * {self.term_bytes}",
            )

    def _multiply(self, code: Code, tiles: int, channels: int) -> None:
        simd = self.isa.simd(code)
        registers, steps = -(-channels // self.isa.lanes), -(-self.input.grid[2] // self.depth)
        block = f"{self._weights} + (unsigned)c / {self.tile.c} * {self._block_bytes}L"
        weights = code.variable("const uint8_t *", block)
        for words, chosen in self._kinds:
            register_bytes = words.register_bytes
            point_bytes = steps * registers * register_bytes
            with code.block(f"for (int k = 0; k < {len(chosen)}; k++, {weights} += {point_bytes})"):
                point = (
                    "k" if len(chosen) == self.points else f"{code.constant(narrowed(chosen))}[k]"
                )
                code.line(f"const long p = {point};")
                for count in in_pieces(code, "t", tiles, self.together):
                    # Each group of tiles fetches its part of the next point's weights.
                    rate = -(-registers * register_bytes // -(-tiles // self.together))
                    ahead = f"{weights} + {point_bytes} + t / {self.together} * {rate * steps}"
                    stream = Stream(
                        f"scratch + p * {self.point_bytes} + (first + t) * {self.tile_bytes}",
                        np.arange(steps) * 2 * self.depth,
                        [[t * self.tile_bytes] for t in range(count)],
                        weights,
                        register_bytes,
                        prefetch=(ahead, rate) if self.waiting == self.tiles else None,
                    )
                    self._store_sums(
                        simd, words, self._sums(simd, words, stream, registers), registers
                    )

    def _sums(self, simd: Simd, words: Product, stream: Stream, registers: int) -> list[str]:
        if not self.crossed or words != self.crossed.plain:
            sums = sum_tile(simd, words, stream, registers, lambda _: simd.splat(0))
            return [str(x) for row in sums for x in row]
        lanes, pixels = self.isa.lanes, range(len(stream.pixels))
        row = f"{self._starts} + p * {round_up(self.extent.c, lanes)} + c"
        starts = [simd.load(f"{row} + {r * lanes}") for r in range(registers)]
        first = simd.opaque(
            f"scratch + {self.terms_start} + p * {self.term_bytes} + (first + t) * 4"
        )
        terms = [f"{first} + {4 * t}" for t in pixels]
        return list(chain(*self.crossed.sums(simd, stream, self.input.grid[2], starts, terms)))

    def _store_sums(self, simd: Simd, words: Product, sums: list[str], registers: int) -> None:
        start, size = self.points * self.point_bytes, self.isa.bytes
        target = simd.opaque(f"scratch + {start} + p * {self.sum_bytes} + t * {registers * size}")
        if words.weight_type == np.int8:
            factors = simd.code.constant(self._factors.astype(np.int32))
            factor = simd.broadcast(f"{factors} + p")
            sums = [simd.op("mul", total, factor) for total in sums]
        for i, total in enumerate(sums):
            simd.store(f"{target} + {i * size}", total)

    def _transform_sums(self, code: Code, count: int, channels: int) -> None:
        lanes, registers = self.isa.lanes, -(-channels // self.isa.lanes)
        whole, rest = divmod(channels, lanes)
        if self.layer.output.spare and self.epilogue:
            whole, rest = registers, 0
        with code.loop("t", count):
            for start, end, width in ((0, whole, lanes), (whole, registers, rest)):
                if start < end:
                    with code.loop("r", end, start):
                        self._finish_vector(self.isa.simd(code), f"(t * {registers} + r)", width)

    def _finish_vector(self, simd: Simd, index: str, width: int) -> None:
        side, transform = self.size + 2, self.transform
        rule = partial(transform.results, _Lanes(simd, 32))
        at = self._place(simd, "(first + t)", f"c + r * {self.isa.lanes}")
        source = simd.opaque(
            f"scratch + {self.points * self.point_bytes} + {index} * {self.isa.bytes}"
        )
        columns = []
        for x in range(side):
            sums = [simd.load(f"{source} + {(y * side + x) * self.sum_bytes}") for y in range(side)]
            if x == 1:  # this point goes into every result, once
                bias = self.bias.astype(object) * (transform.odd << transform.shift)
                sums[1] = simd.op("add", sums[1], simd.elements(bias, at))
            columns.append(rule(sums))
        heads = {}
        for y, row in enumerate(zip(*columns, strict=True)):
            for x, value in enumerate(rule(row)):
                if transform.odd > 1:
                    value = simd.op("mul", value, simd.splat(pow(transform.odd, -1, 2**32)))
                heads[Slot(y, x, 0)] = simd.shift("shift_right", value, transform.shift)
        self.finish_tile(simd, Tile(self.size, self.size, width), heads, at)
