"""Products of 16 bits with a third fewer multiplications, for cores whose adders would be idle.

By Winograd's identity for inner products, `x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1`.
The *cross terms* `w0 w1` are constant, and `x0 x1` serves every channel. So two additions replace a
multiplication, if their sums fit 16 bits. A third of the inputs are still multiplied plainly, which
keeps as many adders busy as multipliers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qir.ir import Array
from qir_backends.c.code import in_pieces, round_up
from qir_backends.c.vector.products import Product, WholeSteps
from qir_backends.c.vector.simd import Memory, Simd
from qir_backends.c.vector.sums import Stream, add_steps

# A step takes six of the plain product's, in two rounds: two that are crossed, and one that is not.
_ROUNDS = (0, 1, 4), (2, 3, 5)
_PARTS = 6
_MOST_REGISTERS = 2  # of a pixel; with more, compilers start to move sums about


@dataclass(frozen=True)
class Crossed(WholeSteps):
    """Its weights are packed as those of `plain`, which takes the inputs after the last step."""

    plain: Product

    depth = 2 * _PARTS
    input_type = weight_type = np.int16

    def steps_for(self, length: int) -> float:
        return length // self.depth + self.plain.steps_for(length % self.depth) / 4

    def step_registers(self, pixels: int, registers: int) -> int:
        """The weights of a round, two inputs and two sums."""
        return 3 * registers + 4 if registers <= _MOST_REGISTERS else self.isa.registers

    def step_cycles(self, pixels: int, registers: int) -> float:
        loads = _PARTS * (pixels + 2 * registers) / 2
        return max(4.1 * pixels * registers * self.plain.cycles, loads) + 0.1 * loads

    def write_step(
        self, simd: Simd, sums: list[list[str]], inputs: list[str], weights: str
    ) -> None:
        registers, size = len(sums[0]), self.isa.bytes
        for parts in _ROUNDS:
            held = [
                [simd.load(f"{weights} + {(part * registers + r) * size}") for part in parts]
                for r in range(registers)
            ]
            for totals, pixel in zip(sums, inputs, strict=True):
                x0, x1 = (simd.broadcast(f"{pixel} + {4 * part}") for part in parts[:2])
                for total, (w0, w1, _) in zip(totals, held, strict=True):
                    a, b = simd.op("add", x0, w1, 16), simd.op("add", x1, w0, 16)
                    self.plain.accumulate(simd, total, a, b)
                x = simd.broadcast(f"{pixel} + {4 * parts[2]}")
                for total, (_, _, w) in zip(totals, held, strict=True):
                    self.plain.accumulate(simd, total, x, w)
        simd.code.line(f"{weights} += {_PARTS * registers * size};")

    def _firsts(self, length: int) -> Array:
        """Of so many inputs, those that are crossed with the one two places on."""
        steps = np.arange(length // self.depth) * self.depth
        return np.add.outer(steps, [2 * parts[0] + i for parts in _ROUNDS for i in (0, 1)]).ravel()

    def weight_terms(self, weights: Array) -> Array:
        """The sum of the cross terms along the last axis."""
        firsts = self._firsts(weights.shape[-1])
        terms = np.einsum(
            "...i,...i", weights[..., firsts], weights[..., firsts + 2], dtype=np.int64
        )
        return np.asarray(terms)

    def term_cycles(self, length: int) -> float:
        """Of `write_input_terms`, for one pixel."""
        return 3 + 2 * -(-2 * length // self.isa.bytes)

    def write_input_terms(
        self, simd: Simd, inputs: str, pitch: int, pixels: int, length: int, target: str
    ) -> None:
        """For `pixels` that are `pitch` bytes apart, store the sum of the cross terms of each one's
        `length` inputs in 32 bits, in whole vectors. Both pointers are to bytes."""
        code, size, firsts = simd.code, self.isa.bytes, self._firsts(length)
        masks = np.zeros(round_up(int(firsts[-1]) + 3, size // 2), np.int16)
        masks[firsts] = masks[firsts + 2] = -1
        for count in in_pieces(code, "n", pixels, self.isa.lanes):
            first = simd.opaque(f"{inputs} + n * {pitch}")
            # Shifts leave the terms of one pixel in the even lanes, and of the next in odd ones.
            totals = [simd.copy("{0}") for _ in range(0, count, 2)]
            with code.loop("i", masks.nbytes, step=size, type="long"):
                mask = simd.load(f"(const uint8_t *){code.constant(masks)} + i")
                place = simd.opaque(f"{first} + i")
                for pixel in range(count):
                    x = simd.op("and", mask, Memory(f"{place} + {pixel * pitch}", size))
                    other = simd.shift(
                        "shift_left" if pixel % 2 else "shift_right_unsigned", x, 32, 64
                    )
                    self.plain.accumulate(simd, totals[pixel // 2], x, other)
            simd.store(f"{target} + n * 4", self._across(simd, totals))

    def _across(self, simd: Simd, vectors: list[str]) -> str:
        """In each 64 bits, the sum of all those of one of `vectors`."""
        places = np.arange(2 * self.isa.bytes).reshape(-1, 2, 8)
        for _ in range((self.isa.bytes // 8).bit_length() - 1):
            pairs = [(vectors[i], vectors[i : i + 2][-1]) for i in range(0, len(vectors), 2)]
            vectors = [
                simd.op("add", simd.picked(a, b, places[:, 0]), simd.picked(a, b, places[:, 1]))
                for a, b in pairs
            ]
        return vectors[0]

    def sums(
        self, simd: Simd, stream: Stream, length: int, starts: Sequence[str], terms: Sequence[str]
    ) -> list[list[str]]:
        """As `sum_tile` for `plain`, whose steps `stream` has, without gaps. The `starts` are less
        the weights' cross terms, and `terms` point to those of each pixel's inputs."""
        totals = [[simd.op("sub", start, Memory(x, 4)) for start in starts] for x in terms]
        whole = length // self.depth * _PARTS
        ahead = stream.prefetch  # all of which these steps take on
        ahead = ahead and (ahead[0], -(-ahead[1] * len(stream.offsets) * _PARTS // whole))
        add_steps(
            simd,
            self,
            replace(stream, offsets=stream.offsets[:whole:_PARTS], prefetch=ahead),
            totals,
        )
        weights = f"{stream.weights} + {whole * len(starts) * self.isa.bytes}"
        rest = replace(stream, offsets=stream.offsets[whole:], weights=weights, prefetch=None)
        add_steps(simd, self.plain, rest, totals)
        return totals
