"""The x86 targets."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

from qir import WeightLimit
from qir.ir import Node
from qir_backends.c.vector.target import VectorTarget
from qir_backends.c.wishes import PAIRS, byte_wishes, multiplies_bytes
from qir_backends.c.x86.isa import Avx2Isa, Avx2VnniIsa, Avx512Isa, X86Isa, ZenIsa

_LEAF_7_1, _ACTIVE_EAX, _AVX_VNNI_BIT = 6, 4, 4


@dataclass(frozen=True)
class X86(VectorTarget):
    isa: ClassVar[X86Isa]

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        return "-O3", *(f"-m{name}" for name in self.isa.features.split(","))


@dataclass(frozen=True)
class Avx2(X86):
    """x86-64 with AVX2, for GCC or Clang. Rounding for it trades a little accuracy for speed."""

    name = "avx2"
    isa = Avx2Isa()
    extensions = ("AVX2", "X86_V3")

    def weight_limit(self, layer: Node) -> WeightLimit | None:
        """`vpmaddubsw` is exact if two neighbouring products always fit 16 bits."""
        in_pairs = layer.inputs[1].shape[-1] % 2 == 0
        return PAIRS if in_pairs and multiplies_bytes(layer) else None

    def weight_wishes(self, layer: Node) -> Mapping[WeightLimit, float]:
        return byte_wishes(layer)


@dataclass(frozen=True)
class Avx2Vnni(X86):
    """x86-64 with AVX-VNNI (Alder Lake, Core Ultra, Zen 5 and later), for GCC or Clang."""

    name = "avx2-vnni"
    isa = Avx2VnniIsa()
    extensions = Avx2.extensions

    @property
    def runs_here(self) -> bool:
        return super().runs_here and os.name == "posix" and _has_avx_vnni()


@dataclass(frozen=True)
class Avx512(X86):
    """x86-64 with AVX-512 VNNI and VBMI (Ice Lake, Zen 4 and later), for GCC or Clang."""

    name = "avx512"
    isa = Avx512Isa()
    extensions = ("AVX512_ICL",)


@dataclass(frozen=True)
class Avx512Zen(Avx512):
    """As `avx512`, tuned for AMD's Zen 4 and later, which add while they multiply."""

    name = "avx512-zen"
    isa = ZenIsa()

    @property
    def suits_host(self) -> bool:
        return self.runs_here and _is_amd()


@cache
def _has_avx_vnni() -> bool:
    """NumPy does not say. glibc does, by the function behind `<sys/platform/x86.h>`."""
    leaf = getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)
    if not leaf:
        return False
    leaf.restype = ctypes.POINTER(ctypes.c_uint)
    return bool(leaf(_LEAF_7_1)[_ACTIVE_EAX] >> _AVX_VNNI_BIT & 1)


@cache
def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "AuthenticAMD" in lines.read(256)
    return False
