"""What the generator asks of an instruction set before it writes anything."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

if TYPE_CHECKING:
    from qir_backends.c.code import Code
    from qir_backends.c.filters import Filters
    from qir_backends.c.rescaling import Rescaling
    from qir_backends.c.vector.emitters import Emitter
    from qir_backends.c.vector.products import Product
    from qir_backends.c.vector.simd import Simd


@dataclass(frozen=True)
class Isa:
    bytes: ClassVar[int]  # of a vector
    registers: ClassVar[int]
    byte_type: ClassVar[type[np.generic]]  # how its products want 8-bit inputs stored
    table_bytes: ClassVar[int] = 16  # the entries that `Simd.shuffle` can reach
    looked_up_bytes: ClassVar[int] = 768  # the most that `Simd.look_up` is faster for than a gather

    # Each of these says that its `Simd` has the method of a like name, or those noted.
    funnel_shifts: ClassVar[bool] = False
    wide_lanes: ClassVar[bool] = False  # the operations in 64 bits
    word_lanes: ClassVar[bool] = False  # `pack_words` to `look_up`, and high multiplies in 16 bits
    narrows_top_bytes: ClassVar[bool] = False
    joins_halves: ClassVar[bool] = False  # `join_halves`, `repeat_half` and the loads of halves
    has_idle_adders: ClassVar[bool] = False  # as many as multipliers; and `picked`

    latency: ClassVar[int] = 1  # cycles from one step of a sum to its next
    addition_cycles: ClassVar[float] = 0.25
    lookup_cycles: ClassVar[float] = 0.5  # of a shuffle and an addition
    elementwise_vectors: ClassVar[int] = 2  # of one pixel, in a tile of a layer without a head
    paired_vectors: ClassVar[int] = 4  # that go through an epilogue in 16-bit lanes side by side
    unrolled_products: ClassVar[int] = 128  # the most in a tile whose steps get no loop
    looped_products: ClassVar[int] = 0  # the most in one turn of a loop that takes several steps

    @property
    def lanes(self) -> int:
        """Of 32 bits, the width in which results are computed."""
        return self.bytes // 4

    @property
    def prelude(self) -> str:
        """The C types and macros that its `Simd` writes in terms of."""
        return _PRELUDE.format(isa=self)

    def simd(self, code: Code) -> Simd:
        raise NotImplementedError

    def rescale(self, rule: Rescaling, narrow: Rescaling | None) -> Emitter | None:
        """The shifted sum of `rule`, if the set has a better way to it than 32-bit lanes, which
        would compute `narrow`, and than 64-bit ones."""
        return None

    def byte_product(self, filters: Filters, greatest: int) -> Product | None:
        """For signed byte weights, and inputs that as unsigned bytes are at most `greatest`.
        None if nothing faster than `word_product` is exact for these weights."""
        raise NotImplementedError

    def word_product(self, filters: Filters | None, *, byte_weights: bool = False) -> Product:
        """For operands of 16 bits. `byte_weights` stay bytes until they are loaded. Without
        `filters`, the weights are another activation."""
        raise NotImplementedError

    def long_product(self) -> Product:
        """For operands of 32 bits, with sums of 64."""
        raise NotImplementedError


_PRELUDE = """\
typedef int32_t V __attribute__((vector_size({isa.bytes})));
typedef int32_t UnalignedV __attribute__((vector_size({isa.bytes}), aligned(1), may_alias));
typedef uint32_t UnsignedV __attribute__((vector_size({isa.bytes})));
typedef uint16_t WordV __attribute__((vector_size({isa.bytes})));
typedef uint32_t Key __attribute__((may_alias));
#define KEY(p) (*(const Key *)(p))
#define AT(p) (*(UnalignedV *)(p))
#define BYTES(p, n) (*(uint8_t (*)[n])(p))"""
