"""The backend that runs generated C."""

from dataclasses import dataclass

from qir.ir import Graph
from qir.plugins.components import Backend, Target
from qir.runner import Runner


@dataclass(frozen=True)
class NativeBackend(Backend):
    """Runs an integer program as C, built by this machine's compiler (`CC`) and then cached."""

    name = "native"

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        from qir_backends.c.target import c_target
        from qir_backends.native.runner import NativeRunner

        return NativeRunner(graph.copy(), c_target(target).on_host(), threads)
