"""Choosing the shape of a register tile."""

from __future__ import annotations

from itertools import product as combinations

from qir_backends.c.kernel import Tile
from qir_backends.c.x86.products import Product

_LATENCY = 4  # cycles before a sum can be added to again
_TILE_CYCLES = 8  # loop control and constants, for each tile
_MOST_VECTORS = 64  # of sums in a tile, each of which has its own epilogue code
_ODD_TILE = 0.01  # the price of the extra code for the tiles at an edge


def best_tile(
    extent: Tile, product: Product, steps: int, window: tuple[int, ...] = (1, 1)
) -> tuple[float, Tile] | None:
    """The cycles that `extent` should take, and the tile that needs fewest. Each pixel of it stands
    for a `window` of pixels whose sums are held at once."""
    isa = product.isa
    unit = max(product.channels, isa.lanes)
    each = unit // product.channels  # registers for a unit of channels
    free = isa.registers - 1 - product.spare_registers
    most_sums = isa.registers * 3 // 4  # the epilogue needs the others
    latency = _LATENCY if isa.is_512 else 1
    held = window[0] * window[1]

    def cycles(rows: int, columns: int, channels: int) -> float:
        pixels, registers = rows * columns * held, -(-channels // unit) * each
        # Weights may have to come from the second-level cache, at half the rate of the first.
        loads = (pixels + 2 * registers) / 2
        work = pixels * registers * product.cycles
        return steps * (max(work, loads, latency) + 0.1 * loads) + _TILE_CYCLES

    options = []
    for rows, columns, units in combinations(
        (n for n in range(1, min(extent.y, 8) + 1) if extent.y % n == 0),
        range(1, min(extent.x, most_sums) + 1),
        range(1, min(-(-extent.c // unit), 8) + 1),
    ):
        pixels, registers = rows * columns * held, units * each
        crowded = pixels * registers > min(most_sums, free - (registers if pixels > 1 else 1))
        if crowded or pixels * units * unit > _MOST_VECTORS * isa.lanes:
            continue
        tile = Tile(rows, columns, units * unit)
        shapes = list(combinations(*map(_cut, extent, tile)))
        total = sum(ny * nx * nc * cycles(y, x, c) for (ny, y), (nx, x), (nc, c) in shapes)
        options.append((total * (1 + _ODD_TILE * len(shapes) + 0.001 * rows), tile))
    return min(options, default=None)


def _cut(length: int, size: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size."""
    return [pair for pair in ((length // size, size), (1, length % size)) if all(pair)]
