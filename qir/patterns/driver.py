"""The one rewrite driver. It owns the order of rewrites, their repetition and their limit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

from qir.errors import GraphError
from qir.ir import Graph, Node, Op
from qir.patterns.spelling import matches
from qir.patterns.subgraphs import Layer, Match

# Rules that undo each other, or that match their own result, would never stop. Useful ones settle
# in a few rounds, after a few rewrites of each node.
MAX_ROUNDS = 100
MAX_REWRITES_PER_NODE = 100

Function = Callable[[Graph, Match], Node | None]


@dataclass(frozen=True)
class Rule:
    """Patterns, and the function that rewrites a match of any of them.

    The function returns the node that takes the place of `match.root`: a new one, which also takes
    its name; one that exists; or the root itself, after editing the graph. It declines a match by
    returning None, and must then have changed nothing.
    """

    patterns: tuple[str | Layer, ...]
    function: Function


def rule(*patterns: str | Layer) -> Callable[[Function], Rule]:
    """Make a `Rule` of a function. Text is a regular expression over layer letters."""
    return lambda function: Rule(patterns, function)


def rewrite(graph: Graph, *rules: Rule, repeat: bool = True) -> int:
    """Apply `rules` to `graph`, and return how many rewrites that made.

    In a round, each rule in turn sweeps the whole graph from its inputs to its outputs. If
    `repeat`, rounds follow each other until no rule applies.
    """
    driver = _Driver(graph)
    idle = 0  # sweeps since the last change
    for sweep, each in enumerate(cycle(rules) if repeat else rules):
        before = driver.rewrites
        driver.sweep(each)
        idle = idle + 1 if driver.rewrites == before else 0
        if idle == len(rules):
            break
        if not idle and sweep >= MAX_ROUNDS * len(rules):
            raise _endless(each, f"{MAX_ROUNDS} rounds")
    return driver.rewrites


class _Driver:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._limit = MAX_REWRITES_PER_NODE * len(graph.named)
        self.rewrites = 0

    def sweep(self, rule: Rule) -> None:
        graph = self._graph
        for pattern in rule.patterns:
            if isinstance(pattern, str):
                matches(graph, pattern, lambda layers: self._apply(rule, Match(layers)))
        subgraphs = [pattern for pattern in rule.patterns if isinstance(pattern, Layer)]
        by_root: dict[type[Op], list[Layer]] = {}  # the patterns that can end at each class of op
        for node in graph.nodes if subgraphs else ():
            if (op := type(node.op)) not in by_root:
                by_root[op] = [pattern for pattern in subgraphs if pattern.may_admit(op)]
            for pattern in by_root[op]:
                if node in graph and pattern.admits(node):
                    any(self._apply(rule, match) for match in pattern.matches_at(graph, node))

    def _apply(self, rule: Rule, match: Match) -> bool:
        graph, root = self._graph, match.root
        with graph.recording() as added:
            result = rule.function(graph, match)
        if result is None:
            return False
        if result in added:
            graph.substitute(root, result)
        elif result is not root:
            graph.replace(root, result)
        self.rewrites += 1
        if self.rewrites > self._limit:
            raise _endless(rule, f"{self._limit} rewrites")
        return True


def _endless(rule: Rule, limit: str) -> GraphError:
    name = getattr(rule.function, "__name__", "a function")
    return GraphError(
        f"the rule {name} still applies after {limit}: it must return None where it has nothing "
        "to change, and no other rule may undo it"
    )
