"""The register tile in which every product runs: some pixels times some vectors of channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qir.ir import Array
from qir_backends.c.x86.epilogue import Vector, Wide
from qir_backends.c.x86.products import Product
from qir_backends.c.x86.simd import Simd

_UNROLLED = 128  # the most multiply instructions that are written out without a loop


@dataclass(frozen=True)
class Stream:
    """The steps of a tile: where each one's inputs and weights are."""

    offsets: Array  # from `inputs` to those of each step
    inputs: str  # a pointer to bytes
    weights: str  # a pointer to bytes; each step's registers follow the last one's
    register_bytes: int  # of weights in memory
    prefetch: tuple[str, int] | None = None  # what to bring into the cache, and how much a step


class _Steps:
    def __init__(self, simd: Simd, product: Product, stream: Stream, pixels: Sequence[int]) -> None:
        self.simd, self.product, self.stream, self.pixels = simd, product, stream, pixels
        self.inputs, self.weights = simd.opaque(stream.inputs), simd.opaque(stream.weights)
        self.ahead = stream.prefetch and simd.opaque(stream.prefetch[0])

    def _offset(self) -> str:
        gaps = np.unique(np.diff(self.stream.offsets))
        if len(gaps) > 1:
            return f"{self.simd.code.constant(self.stream.offsets.astype(np.int32))}[s]"
        return f"s * {int(gaps.sum())}"

    def step(self, totals: list[list[str]], s: int | None = None) -> None:
        """Write step `s`, or that of the variable `s`."""
        simd, product, stream = self.simd, self.product, self.stream
        registers, size = len(totals[0]), stream.register_bytes
        if s is None:
            inputs, first = simd.opaque(f"{self.inputs} + {self._offset()}"), 0
        else:
            inputs, first = f"{self.inputs} + {stream.offsets[s]}", s * registers * size
        if stream.prefetch:
            place = f"{self.ahead} + {'s' if s is None else s} * {stream.prefetch[1]}"
            simd.code.line(f"__builtin_prefetch({place}, 0, 2);")
        pointers = [f"{self.weights} + {first + r * size}" for r in range(registers)]
        if len(self.pixels) == 1:
            x = product.input(simd, f"{inputs} + {self.pixels[0]}", registers)
            for total, pointer in zip(totals[0], pointers, strict=True):
                product.accumulate(simd, total, x, product.load_weights(simd, pointer))
        else:
            weights = [product.load_weights(simd, pointer) for pointer in pointers]
            for offset, row in zip(self.pixels, totals, strict=True):
                x = product.input(simd, f"{inputs} + {offset}", registers)
                for total, register in zip(row, weights, strict=True):
                    product.accumulate(simd, total, x, register)
        if s is None:
            simd.code.line(f"{self.weights} += {registers * size};")


def sum_tile(
    simd: Simd, product: Product, stream: Stream, pixels: Sequence[int], starts: Sequence[Vector]
) -> list[list[Vector]]:
    """The sums of each pixel, given by the offset of its inputs, for each vector of channels.

    `starts` are the sums before the first step.
    """
    steps, count = _Steps(simd, product, stream, pixels), len(stream.offsets)
    flat = [half for start in starts for half in (start if isinstance(start, Wide) else [start])]
    if product.run:
        return _sum_in_runs(steps, flat)
    totals = [[simd.copy(start) for start in flat] for _ in pixels]
    if count * len(pixels) * len(flat) <= _UNROLLED:
        for s in range(count):
            steps.step(totals, s)
    else:
        with simd.code.loop("s", count, type="long"):
            steps.step(totals)
    if isinstance(starts[0], Wide):
        return [[Wide(*row[i : i + 2]) for i in range(0, len(row), 2)] for row in totals]
    return [list(row) for row in totals]


def _sum_in_runs(steps: _Steps, starts: list[str]) -> list[list[Vector]]:
    """The wider sums wait in memory, which leaves the registers to the narrow ones."""
    simd, product, count = steps.simd, steps.product, len(steps.stream.offsets)
    code, pixels, name = simd.code, len(steps.pixels), simd.code.name()
    registers = len(starts) * simd.isa.lanes // product.channels
    code.line(f"V {name}[{pixels}][{registers}][{product.kept_vectors}];")
    kept = [
        [[f"{name}[{p}][{r}][{k}]" for k in range(product.kept_vectors)] for r in range(registers)]
        for p in range(pixels)
    ]
    for place in np.ravel(kept):
        simd.store(f"&{place}", simd.splat(0))
    with code.loop("first", count, step=product.run, type="long"):
        narrow = [[simd.copy("{0}") for _ in range(registers)] for _ in range(pixels)]
        stop = f"first + {product.run}"
        if count % product.run:
            stop = code.variable("const long", f"{stop} < {count} ? {stop} : {count}")
        with code.loop("s", stop, "first", type="long"):
            steps.step(narrow)
        for places, sums in zip(kept, narrow, strict=True):
            for place, register in zip(places, sums, strict=True):
                product.keep(simd, register, place)
    rows = ([total for place in places for total in product.kept_sums(place)] for places in kept)
    return [
        [f"(V)((UnsignedV){a} + (UnsignedV){b})" for a, b in zip(row, starts, strict=True)]
        for row in rows
    ]
