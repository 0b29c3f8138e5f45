"""What AVX2, AVX-VNNI and AVX-512 have."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.filters import Filters
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.products import LONGEST_RUN, SHORTEST_RUN, Longs, Product
from qir_backends.c.vector.simd import Simd
from qir_backends.c.x86.products import (
    ByteRuns,
    Bytes,
    SharedLongs,
    ShortRuns,
    VnniBytes,
    VnniWords,
    Words,
)
from qir_backends.c.x86.simd import MACROS, Avx2Simd, Avx512Simd

_FEWEST_KEPT_INPUTS = 96  # of a filter, to repay setting up sums in memory
_LAYER = """\
#undef QIR_LAYER
#define QIR_LAYER static QIR_SEPARATE __attribute__((target("{features}"))) QIR_FUNCTION void
"""


@dataclass(frozen=True)
class X86Isa(Isa):
    features: ClassVar[str]  # as compilers name them
    constraint: ClassVar[str]  # the letter by which inline assembly asks for a vector register

    byte_type = np.uint8
    wide_lanes = word_lanes = True
    paired_vectors = 24  # a whole tile: long chains overlap only if they are written side by side

    @property
    def prelude(self) -> str:
        layer = _LAYER.format(features=self.features)
        return "\n".join([layer, super().prelude, f'#define R "{self.constraint}"', MACROS])


@dataclass(frozen=True)
class Avx2Isa(X86Isa):
    bytes, registers, constraint = 32, 16, "x"
    features = "avx2"

    def simd(self, code: Code) -> Simd:
        return Avx2Simd(code, self)

    def byte_product(self, filters: Filters, greatest: int) -> Product | None:
        segments = filters.segments
        if filters.op.groups > 1 or not (run := _longest_run(segments, greatest)):
            return None
        taps, length = segments[0, ..., 0].size, segments.shape[-1]
        if run >= SHORTEST_RUN and taps * length >= _FEWEST_KEPT_INPUTS:
            return ByteRuns(self, run)
        options: list[Product] = [Bytes(self), *(ShortRuns(self, n) for n in (2, 3, 4))]
        options.sort(key=lambda product: -(-length // product.depth) * product.cycles)
        return next(x for x in options if _fits_16_bits(segments, x.depth, greatest))

    def word_product(self, filters: Filters | None, *, byte_weights: bool = False) -> Product:
        return Words(self, byte_weights)

    def long_product(self) -> Product:
        return Longs(self)


@dataclass(frozen=True)
class VnniIsa(X86Isa):
    latency = 4

    def byte_product(self, filters: Filters, greatest: int) -> Product | None:
        return VnniBytes(self)

    def word_product(self, filters: Filters | None, *, byte_weights: bool = False) -> Product:
        return VnniWords(self, byte_weights)


@dataclass(frozen=True)
class Avx2VnniIsa(VnniIsa, Avx2Isa):
    features = "avx2,avxvnni"
    latency = 5


@dataclass(frozen=True)
class Avx512Isa(VnniIsa):
    bytes, registers, constraint = 64, 32, "v"
    features = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512vbmi2"
    table_bytes, looked_up_bytes = 64, 1024
    funnel_shifts = narrows_top_bytes = joins_halves = True
    elementwise_vectors = 4

    def simd(self, code: Code) -> Simd:
        return Avx512Simd(code, self)

    def long_product(self) -> Product:
        return SharedLongs(self)


@dataclass(frozen=True)
class ZenIsa(Avx512Isa):
    has_idle_adders = True


def _lane_sums(segments: Array, depth: int) -> list[Array]:
    """The sums of positive weights, and of negative ones, as [outputs, runs, 2]: `vpmaddubsw` has
    a 16-bit lane for each half of four inputs, and a run takes `depth` of those."""
    outputs, height, runs, length = segments.shape
    padded = np.zeros((outputs, height, runs, round_up(length, depth)), np.int16)
    padded[..., :length] = segments
    steps = padded.reshape(outputs, -1, depth // 4, 2, 2)
    pairs = (side[..., 0] + side[..., 1] for side in (steps.clip(0), (-steps).clip(0)))
    return [reduce(np.add, side.transpose(2, 0, 1, 3)) for side in pairs]


def _fits_16_bits(segments: Array, depth: int, greatest: int) -> bool:
    return max(int(side.max()) for side in _lane_sums(segments, depth)) * greatest < 2**15


def _longest_run(segments: Array, greatest: int) -> int:
    """For how many steps 16 bits surely hold the sums of `vpmaddubsw`. 0 if not even for one."""
    limit = (2**15 - 1) // max(greatest, 1)
    sides = _lane_sums(segments, 4)
    if (largest := max(int(side.max()) for side in sides)) > limit:
        return 0
    count = sides[0].shape[1]
    most = min(count, LONGEST_RUN)
    best = min(limit // max(largest, 1), most)
    if best > 1:  # that is the worst case, and real weights allow more
        totals = [side.cumsum(1, dtype=np.int32) for side in sides]
        for run in sorted({min(best * k // 2, most) for k in range(3, 9)}):
            ends = [*range(run - 1, count - 1, run), count - 1]
            if any(np.diff(total[:, ends], axis=1, prepend=0).max() > limit for total in totals):
                break
            best = run
    return best
