"""The base of the targets whose kernels the vector generator writes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from qir.errors import UnsupportedError
from qir.ir import Graph, Node
from qir_backends.c.kernel import Kernel
from qir_backends.c.schedule import Schedule
from qir_backends.c.target import CTarget
from qir_backends.c.vector.bands import in_bands
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.movement import is_copied_first
from qir_backends.c.vector.phases import split_into_phases
from qir_backends.c.vector.pieces import cut_wide_layers
from qir_backends.c.vector.regrouping import skip_regroupings
from qir_backends.c.vector.selection import adapt_inputs, choose_kernels


@dataclass(frozen=True)
class VectorTarget(CTarget):
    isa: ClassVar[Isa]
    extensions: ClassVar[tuple[str, ...]]  # what the versions of NumPy call such a processor

    alignment = 64

    @property
    def runs_here(self) -> bool:
        return not _extensions_here().isdisjoint(self.extensions)

    @property
    def suits_host(self) -> bool:
        """Whether `host` may pick it."""
        return self.runs_here

    @property
    def prelude(self) -> str:
        return self.isa.prelude

    def prepare(self, graph: Graph) -> set[Node]:
        skip_regroupings(graph)
        split_into_phases(graph)
        cut_wide_layers(graph, self.isa)
        copied = adapt_inputs(graph, self.isa)
        return copied | {node for node in graph.nodes if is_copied_first(node, self.isa)}

    def kernels(self, schedule: Schedule) -> list[Kernel]:
        return in_bands(choose_kernels(schedule, self.isa))

    def on_host(self) -> CTarget:
        if not self.runs_here:
            raise UnsupportedError(
                f"this processor cannot run code for {self.name}; use the target `host`"
            )
        return self


@cache
def _extensions_here() -> set[str]:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return {*extensions.get("baseline", ()), *extensions.get("found", ())}
