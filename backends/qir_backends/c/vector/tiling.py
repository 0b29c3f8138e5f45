"""Choosing the shape of a register tile, by an estimate of its cycles."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import product as combinations
from typing import NamedTuple

from qir_backends.c.code import cut
from qir_backends.c.kernel import Tile
from qir_backends.c.vector.products import Product, WholeSteps

_TILE_CYCLES = 8  # loop control and constants, for each tile
_MOST_VECTORS = 64  # of sums in a tile, each of which has its own epilogue code
_ODD_TILE = 0.01  # the price of the extra code for the tiles at an edge


class Work(NamedTuple):
    """What there is to tile."""

    extent: Tile
    product: Product
    steps: float  # for each sum, of one tap each
    # The blocks of taps that one step may take together, so as to share their inputs.
    blocks: tuple[tuple[int, int], ...] = ((1, 1),)
    strides: tuple[int, ...] = (1, 1)
    window: tuple[int, ...] = (1, 1)  # the pixels, held at once, that a pool makes one result of
    multiple: int = 1  # of the columns of a tile that is narrower than the result
    padding: tuple[float, float] = (0, 0)  # the share of taps that can be left out, down and across
    group_filters: int = 0  # of a grouped convolution, whose `steps` are those of one group


class Tiling(NamedTuple):
    cycles: float
    tile: Tile
    block: tuple[int, int]  # the rows and columns of taps in a step


@lru_cache(maxsize=1024)
def best_tiling(work: Work) -> Tiling | None:
    extent, product = work.extent, work.product
    isa = product.isa
    unit = max(product.channels, isa.lanes)
    most_sums = isa.registers * 3 // 4  # the epilogue needs the others
    options = []
    for rows, columns, units, block in combinations(
        (n for n in range(1, min(extent.y, 8) + 1) if extent.y % n == 0),
        range(1, min(extent.x, most_sums) + 1),
        range(1, min(-(-extent.c // unit), max(64 // unit, 8)) + 1),
        work.blocks,
    ):
        pixels = rows * columns * work.window[0] * work.window[1]
        taps = block[0] * block[1]
        registers = units * unit // product.channels
        if isinstance(product, WholeSteps):
            others = product.step_registers(pixels, registers)
        else:  # the weights, an input and the product's own
            others = (taps * registers if pixels > 1 else 1) + 1 + product.spare_registers
        if (
            pixels * registers + others > isa.registers
            or pixels * registers > most_sums
            or pixels * units * unit > _MOST_VECTORS * isa.lanes
            or 0 < product.run < taps
            or (columns % work.multiple and columns < extent.x)
        ):
            continue
        tile = Tile(rows, columns, units * unit)
        shapes = list(combinations(*map(cut, extent, tile)))
        total = sum(
            ny * nx * nc * _cycles(work, Tile(y, x, -(-c // unit) * unit), block)
            for (ny, y), (nx, x), (nc, c) in shapes
        )
        total *= groups_spanned(extent.c, work.group_filters or extent.c, tile.c)
        options.append(Tiling(total * (1 + _ODD_TILE * len(shapes) + 0.001 * rows), tile, block))
    return min(options, default=None)


@lru_cache(maxsize=1024)
def groups_spanned(filters: int, group_filters: int, tile_filters: int) -> int:
    """The most groups that one tile has filters of."""
    firsts = range(0, filters, tile_filters) if group_filters < filters else (0,)
    lasts = (min(first + tile_filters, filters) - 1 for first in firsts)
    return 1 + max(
        b // group_filters - a // group_filters for a, b in zip(firsts, lasts, strict=True)
    )


def _cycles(work: Work, tile: Tile, block: tuple[int, int]) -> float:
    product, taps = work.product, block[0] * block[1]
    rows, columns = tile.y * work.window[0], tile.x * work.window[1]
    registers = tile.c // product.channels
    steps = work.steps / taps * (1 - work.padding[0] * (rows == 1))
    if isinstance(product, WholeSteps):
        return steps * product.step_cycles(rows * columns, registers) + _TILE_CYCLES
    axes = zip((rows, columns), block, work.strides, strict=True)
    inputs = math.prod(min(n * k, (n - 1) * stride + k) for n, k, stride in axes)
    sums = rows * columns * registers
    # Weights may have to come from the second-level cache, at half the rate of the first.
    loads = (inputs * product.input_loads + 2 * registers * taps) / 2
    arithmetic = sums * taps * product.cycles + inputs * (product.input_loads - 1) / 4
    if taps > 1 and tile.x == work.extent.x:
        arithmetic *= 1 - work.padding[1]
    step = max(arithmetic, loads, taps * product.latency) + 0.1 * loads
    if product.run:
        step += sums * product.kept_vectors * 0.4 / (product.run // taps)
    return steps * step + _TILE_CYCLES
