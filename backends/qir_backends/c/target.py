"""The base of every target that C is generated for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from qir import Cost, Target, WeightLimit
from qir.errors import UnsupportedError
from qir.ir import Graph, Node
from qir_backends.c.kernel import Kernel
from qir_backends.c.planner import Plan, plan
from qir_backends.c.portable import portable_kernel
from qir_backends.c.program import Program
from qir_backends.c.schedule import Layer, Schedule
from qir_backends.c.wishes import byte_wishes


@dataclass(frozen=True)
class CTarget(Target):
    """A target supplies kernels for the layers that it can do better than plain C."""

    alignment: ClassVar[int] = 8  # of the arena, of every buffer and of every constant
    statement_bytes: ClassVar[int] = 12  # what GCC makes of a statement at -O2, rounded up
    stack_bytes: ClassVar[int] = 4096  # for the deepest call, with vectors that are spilled

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        """What `native` builds with."""
        return ("-O3",)

    @property
    def prelude(self) -> str:
        """Definitions that go before every kernel."""
        return ""

    def prepare(self, graph: Graph) -> set[Node] | None:
        """Rewrite the generator's own copy of the graph, to the same results, before fusion. It
        may return nodes that must be stored, and not fused with those after them."""
        return None

    def kernel(self, layer: Layer) -> Kernel | None:
        """A kernel for `layer`, or None to leave it to the portable ones."""
        return None

    def kernels(self, schedule: Schedule) -> list[Kernel]:
        return [self.kernel(layer) or portable_kernel(layer) for layer in schedule.layers]

    def plan(self, schedule: Schedule, kernels: list[Kernel], *, whole_layers: bool) -> Plan:
        """With `whole_layers`, threads will share each layer: no buffer may be a ring, be packed,
        or overlap another that the same layer uses."""
        return plan(schedule, kernels, self.alignment, whole_layers)

    def on_host(self) -> CTarget:
        """The target whose code `native` runs on this machine in this one's name."""
        return Portable()

    def cost(self, graph: Graph) -> Cost:
        return Program.of(graph, self).cost()

    def bench(self, graph: Graph, threads: int) -> dict[str, Any] | None:
        return None


@dataclass(frozen=True)
class Portable(CTarget):
    """Plain C99 for any processor, from a Cortex-M0+ up."""

    name = "portable"

    def weight_wishes(self, layer: Node) -> Mapping[WeightLimit, float]:
        return byte_wishes(layer)

    stack_bytes = 1024


def c_target(target: Target) -> CTarget:
    if not isinstance(target, CTarget):
        raise UnsupportedError(f"target {target.name} has no C kernels; try `--target portable`")
    return target
