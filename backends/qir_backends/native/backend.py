"""The backend that runs generated C."""

from dataclasses import dataclass
from typing import Any

from qir import Backend, Runner, Target
from qir.ir import Graph
from qir_backends.c.target import c_target


@dataclass(frozen=True)
class NativeBackend(Backend):
    """Runs an integer program as C, built by this machine's compiler (`CC`) and then cached."""

    name = "native"

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        from qir_backends.native.runner import NativeRunner

        return NativeRunner(graph.copy(), c_target(target), threads)

    def bench(self, graph: Graph, target: Target, threads: int) -> dict[str, Any]:
        from qir_backends.native.profile import profile

        return profile(graph, c_target(target).on_host(), threads)
