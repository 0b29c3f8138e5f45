"""The `prune` pass."""

from dataclasses import dataclass

from qir import Context, Pass
from qir.ir import Graph
from qir_passes.pruning.channels import without_idle_channels
from qir_passes.pruning.neutral import remove_neutral


def prune(graph: Graph) -> Graph:
    graph.remove_dead()
    remove_neutral(graph)
    return without_idle_channels(graph)


@dataclass(frozen=True)
class Prune(Pass):
    """Remove layers that nothing reads or that change nothing, and channels that provably cannot
    affect an output."""

    name = "prune"

    def run(self, graph: Graph, context: Context) -> Graph:
        return prune(graph)
