"""What AVX2 and AVX-512 have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.filters import Filters
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.products import LONGEST_RUN, SHORTEST_RUN, Longs, Product
from qir_backends.c.vector.simd import Simd
from qir_backends.c.x86.products import ByteRuns, Bytes, SharedLongs, VnniBytes, VnniWords, Words
from qir_backends.c.x86.simd import MACROS, Avx2Simd, Avx512Simd

_LAYER = """\
#undef QIR_LAYER
#define QIR_LAYER static QIR_SEPARATE __attribute__((target("{features}"))) QIR_FUNCTION void
"""


@dataclass(frozen=True)
class X86Isa(Isa):
    features: ClassVar[str]  # as compilers name them
    constraint: ClassVar[str]  # the letter by which inline assembly asks for a vector register

    byte_type = np.uint8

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
        run = _longest_run(filters.segments, greatest) if filters.op.groups == 1 else 0
        return ByteRuns(self, run) if run >= SHORTEST_RUN else Bytes(self) if run else None

    def word_product(self, filters: Filters, *, byte_weights: bool = False) -> Product:
        return Words(self, byte_weights)

    def long_product(self) -> Product:
        return Longs(self)


@dataclass(frozen=True)
class Avx512Isa(X86Isa):
    bytes, registers, constraint = 64, 32, "v"
    features = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512vbmi2"
    table_bytes = 64
    funnel_shifts = narrows_top_bytes = joins_halves = True
    latency = 4
    elementwise_vectors = 4

    def simd(self, code: Code) -> Simd:
        return Avx512Simd(code, self)

    def byte_product(self, filters: Filters, greatest: int) -> Product | None:
        return VnniBytes(self)

    def word_product(self, filters: Filters, *, byte_weights: bool = False) -> Product:
        return VnniWords(self, byte_weights)

    def long_product(self) -> Product:
        return SharedLongs(self)


def _longest_run(segments: Array, greatest: int) -> int:
    """For how many steps 16 bits surely hold the sums of `vpmaddubsw`. 0 if not even for one."""
    outputs, height, runs, length = segments.shape
    padded = np.zeros((outputs, height, runs, round_up(length, 4)), np.int16)
    padded[..., :length] = segments
    steps = padded.reshape(outputs, -1, 2, 2)
    limit = (2**15 - 1) // max(greatest, 1)
    sides = [side[..., 0] + side[..., 1] for side in (steps.clip(0), (-steps).clip(0))]
    if (largest := max(int(side.max()) for side in sides)) > limit:
        return 0
    count = steps.shape[1]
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
