"""The x86 targets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from qir import ops
from qir.errors import UnsupportedError
from qir.ir import Graph, Node
from qir.plugins.components import WeightLimit
from qir_backends.c.kernel import Kernel
from qir_backends.c.schedule import Schedule
from qir_backends.c.target import CTarget
from qir_backends.c.x86.selection import adapt_inputs, choose_kernels
from qir_backends.c.x86.simd import AVX2, AVX512, Isa


@dataclass(frozen=True)
class X86(CTarget):
    isa: ClassVar[Isa]
    alignment = 64

    @property
    def runs_here(self) -> bool:
        return all(__cpu_features__.get(name.upper()) for name in self.isa.features.split(","))

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        return "-O3", *(f"-m{name}" for name in self.isa.features.split(","))

    @property
    def prelude(self) -> str:
        return self.isa.prelude

    def prepare(self, graph: Graph) -> None:
        adapt_inputs(graph, self.isa)

    def kernels(self, schedule: Schedule) -> list[Kernel]:
        return choose_kernels(schedule, self.isa)

    def on_host(self) -> CTarget:
        if not self.runs_here:
            raise UnsupportedError(
                f"this processor cannot run code for {self.name}; use the target `host`"
            )
        return self


@dataclass(frozen=True)
class Avx2(X86):
    """x86-64 with AVX2, for GCC or Clang. Rounding for it trades a little accuracy for speed."""

    name = "avx2"
    isa = AVX2

    def weight_limit(self, layer: Node) -> WeightLimit | None:
        """`vpmaddubsw` is exact if two neighbouring products always fit 16 bits."""
        x, weights, op = *layer.inputs[:2], layer.op
        of_bytes = x.type.dtype.bits == weights.type.dtype.bits == 8
        in_pairs = weights.shape[-1] % 2 == 0 and getattr(op, "groups", 1) == 1
        by_winograd = isinstance(op, ops.Conv) and (*weights.shape[1:3], *op.strides) == (
            3,
            3,
            1,
            1,
        )
        return WeightLimit(2, 128) if of_bytes and in_pairs and not by_winograd else None


@dataclass(frozen=True)
class Avx512(X86):
    """x86-64 with AVX-512 VNNI and VBMI (Ice Lake, Zen 4 and later), for GCC or Clang."""

    name = "avx512"
    isa = AVX512
