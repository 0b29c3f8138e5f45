"""The register tile in which every product runs: some pixels times some vectors of channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np

from qir.ir import Array
from qir_backends.c.code import round_up
from qir_backends.c.vector.products import Product, WholeSteps
from qir_backends.c.vector.simd import Operand, Simd, Vector, Wide


@dataclass(frozen=True)
class Stream:
    """The steps of a tile: where each one's inputs and weights are."""

    inputs: str  # a pointer to bytes
    offsets: Array  # from there to the inputs of each step
    # For each pixel, how much further each tap of a step reads; None for a tap that adds nothing.
    pixels: Sequence[Sequence[int | None]]
    weights: str  # a pointer to bytes: for each step, for each tap, the registers of the tile
    register_bytes: int  # of weights in memory
    limits: tuple[str, str] | None = None  # the steps to take, if the others add nothing
    grain: int = 0  # if there are limits, what they are multiples of
    prefetch: tuple[str, int] | None = None  # what to bring into the cache, and how much a step
    # Whether pixels go in pairs through the last vector of channels, which only half exist.
    folded: bool = False


class _Steps:
    def __init__(self, simd: Simd, product: Product, stream: Stream, registers: int) -> None:
        self.simd, self.product, self.stream, self.registers = simd, product, stream, registers
        self.taps = len(stream.pixels[0])
        self.step_bytes = self.taps * registers * stream.register_bytes
        skipped = f" + {stream.limits[0]} * {self.step_bytes}" if stream.limits else ""
        self.inputs, self.weights = (
            simd.opaque(stream.inputs),
            simd.opaque(stream.weights + skipped),
        )
        self.ahead = stream.prefetch and simd.opaque(stream.prefetch[0])
        self.empty: set[str] = set()  # sums that the next step starts afresh
        self.readers: dict[int, list[tuple[int, int]]] = {}  # pixels and taps, by what they read
        for pixel, offsets in enumerate(stream.pixels):
            for tap, offset in enumerate(offsets):
                if offset is not None:
                    self.readers.setdefault(offset, []).append((pixel, tap))

    def _offset(self) -> str:
        gaps = np.unique(np.diff(self.stream.offsets))
        if len(gaps) > 1:
            return f"{self.simd.code.constant(self.stream.offsets.astype(np.int32))}[s]"
        return f"s * {int(gaps.sum())}"

    def write(self, totals: list[list[str]], count: int = 1, *, in_loop: bool = True) -> None:
        """Write so many steps: from that of the variable `s` on, or else from the first."""
        simd, stream = self.simd, self.stream
        inputs, offsets = self.inputs, stream.offsets[:count]
        if in_loop:
            inputs, offsets = simd.opaque(f"{inputs} + {self._offset()}"), offsets - offsets[0]
        for s, offset in enumerate(offsets):
            if stream.prefetch:
                rate = stream.prefetch[1]
                for line in range(round_up(s * rate, 64), (s + 1) * rate, 64):
                    place = f"{self.ahead} + {f's * {rate} + ' * in_loop}{line}"
                    simd.code.line(f"__builtin_prefetch({place}, 0, 2);")
            self._step(totals, f"{inputs} + {offset}", s * self.step_bytes)
        if in_loop and not isinstance(self.product, WholeSteps):
            simd.code.line(f"{self.weights} += {count * self.step_bytes};")

    def _step(self, totals: list[list[str]], inputs: str, first: int) -> None:
        """Its weights lie `first` bytes on, unless the product itself moves their pointer."""
        simd, product, stream = self.simd, self.product, self.stream
        if isinstance(product, WholeSteps):
            pointers = [f"{inputs} + {offset}" for (offset,) in stream.pixels]
            product.write_step(simd, totals, pointers, self.weights)
            return

        @cache
        def weights(tap: int, r: int) -> str:
            pointer = (
                f"{self.weights} + {first + (tap * self.registers + r) * stream.register_bytes}"
            )
            if stream.folded and r == self.registers - 1:
                return simd.load_half_twice(pointer)
            return product.load_weights(simd, pointer)

        before = ""
        for offset, readers in sorted(self.readers.items()):
            x = product.input(simd, f"{inputs} + {offset}", len(readers) * self.registers)
            for pixel, tap in readers:
                for r, total in enumerate(totals[pixel]):
                    if not (stream.folded and r == self.registers - 1):
                        self._add(total, x, weights(tap, r))
                    elif pixel % 2:
                        both = simd.join_halves(before, str(x))
                        self._add(totals[pixel - 1][r], both, weights(tap, r))
                    elif pixel == len(totals) - 1:
                        self._add(total, x, weights(tap, r))
            before = str(x)

    def _add(self, total: str, x: Operand, weights: str) -> None:
        if total in self.empty:
            self.simd.code.line(f"{total} = {self.product.multiply(self.simd, x, weights)};")
            self.empty.remove(total)
        else:
            self.product.accumulate(self.simd, total, x, weights)


def sum_tile(
    simd: Simd, product: Product, stream: Stream, vectors: int, start: Callable[[int], Vector]
) -> list[list[Vector]]:
    """The sums of each pixel for some vectors of channels, each from its `start`."""
    if product.run:
        kept = sum_in_runs(simd, product, stream, vectors * simd.isa.lanes // product.channels)
        rows = [[total for place in row for total in product.kept_sums(place)] for row in kept]
        starts = [start(v) for v in range(vectors)]
        form = "(V)((UnsignedV){} + (UnsignedV){})"
        return [[form.format(*pair) for pair in zip(row, starts, strict=True)] for row in rows]
    starts = [start(v) for v in range(vectors)]
    flat = [half for first in starts for half in (first if isinstance(first, Wide) else [first])]
    if stream.folded:
        flat[-1] = simd.repeat_half(flat[-1], 0)
    totals = [[simd.copy(start) for start in flat] for _ in stream.pixels]
    add_steps(simd, product, stream, totals)
    if stream.folded:
        for even, odd in zip(totals[::2], totals[1::2], strict=False):
            simd.code.line(f"{odd[-1]} = {simd.repeat_half(even[-1], 1)};")
    if isinstance(starts[0], Wide):
        return [[Wide(*row[i : i + 2]) for i in range(0, len(row), 2)] for row in totals]
    return [list(row) for row in totals]


def add_steps(simd: Simd, product: Product, stream: Stream, totals: list[list[str]]) -> None:
    """Add every step to the variables `totals`: for each pixel, its registers of sums."""
    registers, count = len(totals[0]), len(stream.offsets)
    steps = _Steps(simd, product, stream, registers)
    products = steps.taps * len(totals) * registers
    products *= max(product.register_bytes // simd.isa.bytes, 1)
    if count * products <= simd.isa.unrolled_products and not stream.limits:
        steps.write(totals, count, in_loop=False)
        return
    first, stop = stream.limits or (0, count)
    together = _together(stream, simd.isa.looped_products // products)
    with simd.code.block():
        # It is never empty, and saying so keeps the sums in one set of registers.
        simd.code.line(f"long s = {first};")
        with simd.code.block("do"):
            steps.write(totals, together)
        simd.code.line(f"while ((s += {together}) < {stop});")


def _together(stream: Stream, most: int) -> int:
    """How many steps a loop can take at a time: their inputs must always lie alike."""
    grain = stream.grain if stream.limits else len(stream.offsets)
    for count in (n for n in range(most, 1, -1) if grain % n == 0):
        gaps = np.diff(stream.offsets.reshape(-1, count))
        if (gaps == gaps[0]).all():
            return count
    return 1


def sum_in_runs(
    simd: Simd, product: Product, stream: Stream, registers: int
) -> list[list[list[str]]]:
    """What `product` keeps, for each pixel and each register of narrow sums. That waits in memory,
    which leaves the registers to the narrow sums."""
    steps, count = _Steps(simd, product, stream, registers), len(stream.offsets)
    code, pixels, name = simd.code, len(steps.stream.pixels), simd.code.name()
    run = min(product.run // steps.taps, count)
    code.line(f"V {name}[{pixels}][{registers}][{product.kept_vectors}];")
    kept = [
        [[f"{name}[{p}][{r}][{k}]" for k in range(product.kept_vectors)] for r in range(registers)]
        for p in range(pixels)
    ]
    for place in np.ravel(kept):
        simd.store(f"&{place}", simd.splat(0))

    narrow = [[simd.copy("{0}") for _ in range(registers)] for _ in range(pixels)]
    pairs = list(zip(chain(*narrow), chain(*kept), strict=True))

    def take(length: int, *, is_last: bool) -> None:
        """With `staggered` sums, some are widened after each step, so that stores never queue."""
        for i in range(length):
            steps.write(narrow)
            code.line("s++;")
            due = pairs[i::run] if product.staggered else pairs * (i == run - 1)
            for register, place in pairs if is_last and i == length - 1 else due:
                product.keep(simd, register, place)
                steps.empty.add(register)

    with code.block():
        code.line("long s = 0;")
        steps.empty.update(x for x, _ in (pairs[run - 1 :: run] if product.staggered else pairs))
        rest = (count - 1) % run + 1
        if count > rest:
            with code.block("do"):
                take(run, is_last=False)
            code.line(f"while (s < {count - rest});")
        take(rest, is_last=True)
    return kept
