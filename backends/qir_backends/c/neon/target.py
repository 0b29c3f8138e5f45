"""The Arm64 targets."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from qir import WeightLimit
from qir.ir import Graph, Node
from qir_backends.c.neon.bench import bench
from qir_backends.c.neon.isa import DotProductIsa, NeonIsa
from qir_backends.c.vector.target import VectorTarget
from qir_backends.c.wishes import byte_wishes


@dataclass(frozen=True)
class Neon(VectorTarget):
    """Any Arm64 processor, such as a Raspberry Pi 3 or 4, for GCC or Clang."""

    name = "neon"
    isa = NeonIsa()
    extensions = ("ASIMD",)
    cpu: ClassVar[str] = "cortex-a72"  # that `bench` emulates

    @property
    def runs_here(self) -> bool:
        """32-bit Arm can have the same extensions."""
        return platform.machine() in ("aarch64", "arm64") and super().runs_here

    def weight_wishes(self, layer: Node) -> Mapping[WeightLimit, float]:
        return byte_wishes(layer)

    def bench(self, graph: Graph, threads: int) -> dict[str, Any] | None:
        return None if self.runs_here else bench(graph, self, self.cpu)


@dataclass(frozen=True)
class NeonDotProd(Neon):
    """Arm64 with dot products (Cortex-A55, A76 and later, Apple silicon), for GCC or Clang."""

    name = "neon-dotprod"
    isa = DotProductIsa()
    extensions = ("ASIMDDP",)
    cpu = "cortex-a76"

    def weight_wishes(self, layer: Node) -> Mapping[WeightLimit, float]:
        return {}
