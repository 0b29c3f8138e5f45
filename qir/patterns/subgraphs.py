"""Patterns that are small graphs: they can fork, and say that two operands are one value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any

from qir.ir import Graph, Node, Op, Trait


@dataclass(frozen=True)
class Match:
    """Where a pattern was found. `match[name]` is the node that the pattern calls `name`."""

    layers: Sequence[Node[Any]]  # what the letters or the `Layer`s matched, operands first
    named: Mapping[str, Node[Any]] = field(default_factory=dict)

    @property
    def root(self) -> Node[Any]:
        """The last layer, whose value a rewrite must keep."""
        return self.layers[-1]

    def __getitem__(self, name: str) -> Node[Any]:
        return self.named[name]


class Layer:
    """Matches a node whose op is of class `kind`, or that has the trait `kind`.

    `operands` match its first operands, in either order if it is commutative. Text matches any
    node and names it; a name that appears twice is one node. `where` is a further test. Unless it
    is `shared` or constant, a layer inside a pattern must have no reader outside the match.

    So `x / (c + |x|)` is `Layer(Div, "x", Layer(Add, "c", Layer(Abs, "x")))`.
    """

    def __init__(
        self,
        kind: type[Op] | UnionType | Trait = Op,
        *operands: Layer | str,
        name: str | None = None,
        where: Callable[[Node[Any]], object] | None = None,
        shared: bool = False,
    ) -> None:
        self.kind, self.operands, self.name = kind, operands, name
        self.where, self.shared = where, shared

    def may_admit(self, op: type[Op]) -> bool:
        """Whether a node with an op of this class can fit. Traits can differ from node to node."""
        return isinstance(self.kind, Trait) or issubclass(op, self.kind)

    def admits(self, node: Node) -> bool:
        """Whether `node` fits, its operands aside."""
        kind = self.kind
        fits = node.has(kind) if isinstance(kind, Trait) else isinstance(node.op, kind)
        return fits and (self.where is None or bool(self.where(node)))

    def matches_at(self, graph: Graph, root: Node) -> Iterator[Match]:
        """Every way in which the pattern ends at `root`."""
        for pairs in _pairings(self, root):
            named: dict[str, Node] = {}
            names = [(x if isinstance(x, str) else x.name, node) for x, node in pairs]
            if any(name and named.setdefault(name, node) is not node for name, node in names):
                continue
            layers = dict.fromkeys(node for x, node in pairs if isinstance(x, Layer))
            private = (node for x, node in pairs[:-1] if isinstance(x, Layer) and not x.shared)
            if not any(_is_seen_outside(graph, node, layers) for node in private):
                yield Match(tuple(layers), named)


_Pairs = list[tuple[Layer | str, Node]]


def _pairings(pattern: Layer | str, node: Node) -> Iterator[_Pairs]:
    """Each way to pair the parts of `pattern` with `node` and what it reads, operands first."""
    if isinstance(pattern, str):
        yield [(pattern, node)]
        return
    if len(pattern.operands) > len(node.inputs) or not pattern.admits(node):
        return
    swaps = pattern.operands and node.has(Trait.COMMUTATIVE) and len(set(node.inputs)) == 2
    for inputs in (node.inputs, node.inputs[::-1]) if swaps else (node.inputs,):
        ways: list[_Pairs] = [[]]
        for part, operand in zip(pattern.operands, inputs, strict=False):
            if not (ways := [way + more for way in ways for more in _pairings(part, operand)]):
                break
        for way in ways:
            yield [*way, (pattern, node)]


def _is_seen_outside(graph: Graph, node: Node, layers: Mapping[Node, None]) -> bool:
    if node.is_constant:
        return False
    return graph.is_output(node) or any(reader not in layers for reader in graph.readers(node))
