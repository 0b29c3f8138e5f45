"""What NEON has, with and without dot products."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from qir_backends.c.code import Code, round_up
from qir_backends.c.filters import Filters
from qir_backends.c.neon import products
from qir_backends.c.neon.products import InParts, PairedBytes
from qir_backends.c.neon.simd import MACROS, NeonSimd
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.vector.emitters import Emitter
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.products import Product
from qir_backends.c.vector.rescales import by_high_multiply
from qir_backends.c.vector.simd import Simd

P = TypeVar("P", bound=InParts)

_WITH_DOT_PRODUCTS = """\
#undef QIR_LAYER
#if defined(__ARM_FEATURE_DOTPROD)
#define QIR_LAYER static QIR_SEPARATE QIR_FUNCTION void
#elif defined(__clang__)
#define QIR_LAYER static QIR_SEPARATE __attribute__((target("dotprod"))) QIR_FUNCTION void
#else
#define QIR_LAYER \\
    static QIR_SEPARATE __attribute__((target("arch=armv8.2-a+dotprod"))) QIR_FUNCTION void
#endif
"""


@dataclass(frozen=True)
class NeonIsa(Isa):
    bytes, registers = 16, 32
    byte_type = np.int8
    funnel_shifts = wide_lanes = word_lanes = True
    latency = 2
    addition_cycles, lookup_cycles = 0.5, 1.0
    elementwise_vectors = 4
    unrolled_products, looped_products = 768, 400

    @property
    def prelude(self) -> str:
        return f"{super().prelude}\n{MACROS}"

    def simd(self, code: Code) -> Simd:
        return NeonSimd(code, self)

    def rescale(self, rule: Rescaling, narrow: Rescaling | None) -> Emitter | None:
        return by_high_multiply(rule)

    def byte_product(self, filters: Filters, greatest: int) -> Product | None:
        if filters.is_depthwise:
            return None
        options = (PairedBytes(self, n, k) for n in (4, 2, 1) for k in (4, 2, 1) if k <= n)
        return next((x for x in _by_cost(options, filters) if _is_exact(x, filters)), None)

    def word_product(self, filters: Filters | None, *, byte_weights: bool = False) -> Product:
        if filters is None:
            return products.Words(self, 4)
        if filters.is_depthwise:
            return products.WordLanes(self)
        return _by_cost((products.Words(self, n) for n in (4, 3, 2, 1)), filters)[0]

    def long_product(self) -> Product:
        return products.NeonLongs(self)


@dataclass(frozen=True)
class DotProductIsa(NeonIsa):
    @property
    def prelude(self) -> str:
        return f"{_WITH_DOT_PRODUCTS}\n{super().prelude}"

    def byte_product(self, filters: Filters, greatest: int) -> Product | None:
        if filters.is_depthwise:
            return products.DotLanes(self)
        return _by_cost((products.DotBytes(self, n) for n in (4, 3, 2, 1)), filters)[0]


def _by_cost(options: Iterable[P], filters: Filters) -> list[P]:
    """Deep steps need fewer loads, but are padded with more zeros."""
    length = filters.segments.shape[-1]
    return sorted(options, key=lambda x: -(-length // x.depth) * x.step_cycles(4, 4))


def _is_exact(product: PairedBytes, filters: Filters) -> bool:
    """Whether no 16-bit sum can overflow."""
    segments = filters.segments.reshape(len(filters.weights), -1, filters.segments.shape[-1])
    outputs, runs, length = segments.shape
    if filters.op.groups > 1:  # a tile that spans groups pairs their weights in other ways
        return 2 * product.together * max(int(segments.max()), -int(segments.min())) < 256
    padded = np.zeros((round_up(outputs, 4), runs, round_up(length, product.depth)), np.int16)
    padded[:outputs, :, :length] = segments
    steps = padded.reshape(len(padded) // 4, 4, -1, product.depth).swapaxes(1, 2)
    lanes = product.arranged(steps)
    up, down = (side.sum((-4, -3), np.int32) for side in (lanes.clip(0), (-lanes).clip(0)))
    return bool((127 * up + 128 * down).max() < 2**15 and (128 * up + 127 * down).max() <= 2**15)
