"""A selection is spelled `a * gate + b * (1 - gate)`, so the branch that is not taken must stay
finite. In `where(x > 0, log(x), 0)` it does not, until `log` is fed 1 where it is not wanted."""

from collections.abc import Iterator

from qir import Graph, Layer, Match, Node, Rule, Trait, ops, rule
from qir.integer_forms import Interval, interval, is_truth

_LONGEST = 8  # ops between the one that can fail and the selection
_FINITE_EXPONENT = 88  # the exponential of anything more overflows float32


def _branch(graph: Graph, node: Node, depth: int = _LONGEST) -> Iterator[Node]:
    """The elementwise ops that nothing but `node`'s one reader depends on."""
    if depth and node.is_float and node.has(Trait.ELEMENTWISE) and graph.sole_reader(node):
        yield node
        for operand in dict.fromkeys(node.variables):
            yield from _branch(graph, operand, depth - 1)


def _unsafe_operand(node: Node, intervals: dict[Node, Interval]) -> Node | None:
    """The operand of `node`, if its interval has values for which the result is not finite."""
    op, operand = node.op, node.inputs[-1]
    if operand.is_constant or not isinstance(op, ops.Div | ops.Exp | ops.Log | ops.Power):
        return None
    lo, hi = interval(operand, intervals)
    match op:
        case ops.Power():
            fails = (op.exponent < 0 and lo <= 0 <= hi) or (op.exponent % 1 != 0 and lo < 0)
        case ops.Div():
            fails = lo <= 0 <= hi
        case ops.Exp():
            fails = hi > _FINITE_EXPONENT
        case _:
            fails = lo <= 0
    return operand if fails else None


def selection_rule() -> Rule:
    intervals: dict[Node, Interval] = {}

    @rule(Layer(ops.Mul, Layer(name="gate", where=is_truth, shared=True), "branch"))
    def guard_branch(graph: Graph, match: Match) -> Node | None:
        gate, guarded = match["gate"], None
        for node in list(_branch(graph, match["branch"])) if not gate.is_constant else ():
            if node.shape == match.root.shape and (x := _unsafe_operand(node, intervals)):
                with graph.parts_of(node):
                    ones = graph.add(ops.Sub(), graph.constant(1.0), gate)
                    safe = graph.add(ops.Add(), graph.add(ops.Mul(), x, gate), ones)
                graph.update(node, inputs=(*node.inputs[:-1], safe))
                guarded = match.root
        return guarded

    return guard_branch
