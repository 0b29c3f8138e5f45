"""The Cortex-M targets."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from qir.errors import PipelineError
from qir.ir import Graph
from qir.pipeline import Size
from qir_backends.c.cortex_m import limits
from qir_backends.c.cortex_m.bench import bench
from qir_backends.c.cortex_m.emulator import M0, M4, M7, M33, M55, Core
from qir_backends.c.cortex_m.helium.finish import HELIUM
from qir_backends.c.cortex_m.selection import TUNINGS, Favor, Tuning, kernels_for
from qir_backends.c.kernel import Kernel
from qir_backends.c.program import Program
from qir_backends.c.schedule import Schedule
from qir_backends.c.target import CTarget


@dataclass(frozen=True)
class CortexM(CTarget):
    core: ClassVar[Core]
    stack_bytes = 512
    shuffles = False

    ram: Size | None = field(
        default=None, metadata={"help": "the most bytes of RAM, for the arena and the stack"}
    )
    flash: Size | None = field(
        default=None, metadata={"help": "the most bytes of flash, for constants and code"}
    )

    def __post_init__(self) -> None:
        for name, limit in (("ram", self.ram), ("flash", self.flash)):
            if limit is not None and limit < 1:
                raise PipelineError(f"{name} must be a positive number of bytes, not {limit}")

    def room(self) -> tuple[int | None, int | None]:
        return self.flash, None if self.ram is None else max(self.ram - self.stack_bytes, 0)

    def check(self, graph: Graph) -> None:
        if self.ram or self.flash:
            limits.check(Program.of(graph, self), self.ram, self.flash)

    def bench(self, graph: Graph, threads: int) -> dict[str, Any]:
        self.check(graph)
        return bench(graph, self, self.core)


@dataclass(frozen=True)
class CortexM0(CortexM):
    """The portable C, with the memory limits and the measurements of a Cortex-M0+."""

    name = "cortex-m0"
    core = M0


@dataclass(frozen=True)
class CortexM4(CortexM):
    """Kernels on the DSP instructions, for GCC or Clang."""

    name = "cortex-m4"
    core = M4
    statement_bytes = 8

    favor: Favor = field(
        default="balance",
        metadata={"help": "what to do with flash: `speed` unrolls further, and uses Winograd"},
    )

    @property
    def tuning(self) -> Tuning:
        return TUNINGS[self.favor]

    def kernels(self, schedule: Schedule) -> list[Kernel]:
        return [k for layer in schedule.layers for k in kernels_for(layer, self.tuning)]


@dataclass(frozen=True)
class CortexM7(CortexM4):
    """The kernels of `cortex-m4`, measured as they are compiled for a Cortex-M7."""

    name = "cortex-m7"
    core = M7


@dataclass(frozen=True)
class CortexM33(CortexM4):
    """The kernels of `cortex-m4`, for a Cortex-M33 that has the DSP extension."""

    name = "cortex-m33"
    core = M33


@dataclass(frozen=True)
class CortexM55(CortexM4):
    """Cortex-M55 and M85: kernels on Helium, for GCC or Clang."""

    name = "cortex-m55"
    core = M55
    statement_bytes = 4
    stack_bytes = 1024

    @property
    def prelude(self) -> str:
        return HELIUM.prelude

    @property
    def tuning(self) -> Tuning:
        return super().tuning.with_helium()
