"""What a model has that cannot be imported, told all at once, and whether a cut would help."""

import re
from dataclasses import dataclass, field

from qir import Graph, Node, Trait
from qir.errors import UnsupportedError
from qir.ir import ancestry

_LISTED = 8  # layers for each kind of problem, and values to cut at
# In every format, a layer with weights has one of these in the name of its op.
_WEIGHTED_KIND = re.compile(
    r"conv(?!ert)|gemm|matmul|linear$|addmm|fully_connected|attention|lstm|gru|rnn|svdf", re.I
)


@dataclass
class Refusals:
    problems: dict[str, list[str]] = field(default_factory=dict)  # the layers that have each
    _results: dict[Node, str] = field(default_factory=dict)  # of the layers that were lowered
    _lost_weights: bool = False

    def lowered(self, name: str, result: Node) -> None:
        self._results[result] = name

    def left_out(self, name: str, kind: str, problem: str | None = None) -> None:
        """Note a layer that gave no node: for its own `problem`, or for an earlier layer's."""
        if problem:
            self.problems.setdefault(f"{kind}: {problem}", []).append(name)
        self._lost_weights |= bool(self.problems and _WEIGHTED_KIND.search(kind))

    def report(self, graph: Graph) -> None:
        if not self.problems:
            return
        lines = ["the model has layers that qir cannot import:"]
        for problem, layers in self.problems.items():
            listed, more = ", ".join(map(repr, layers[:_LISTED])), len(layers) - _LISTED
            lines.append(f"  {problem} (in {listed}{f' and {more} more' if more > 0 else ''})")
        if cuts := self._cuts(graph):
            where = f" '{','.join(cuts)}'" if len(cuts) <= _LISTED else ""
            lines.append(f"They follow its last weights; to leave them out, give --outputs{where}")
        raise UnsupportedError("\n".join(lines))

    def _cuts(self, graph: Graph) -> list[str]:
        """The last layers that were lowered, if all that is missing is post-processing."""
        if self._lost_weights or not any(x.has(Trait.WEIGHTED) for x in graph.nodes):
            return []
        earlier = set(ancestry(x for node in self._results for x in node.inputs))
        return [k for x, k in self._results.items() if x not in earlier and not x.is_constant]
