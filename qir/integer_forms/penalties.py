"""A penalty is a tensor that is 0 where a logit counts, and hugely negative where it is hidden.

Sources build one from a mask in many ways. So it is told by its values: which 0/1 tensor it
depends on, and what it hides for random settings of that.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from qir import ops
from qir.integer_forms.exact import in_integers
from qir.integer_forms.intervals import interval
from qir.ir import (
    Array,
    DType,
    Evaluator,
    Graph,
    Node,
    Shape,
    Trait,
    ancestry,
    broadcasts_to,
    collapsed,
    constant_reals,
)

HIDDEN = -1e4  # BERT's penalty, the mildest in use
UNMISTAKABLE = -1e8  # no trained bias or scale is this large

_LONGEST = 64  # ops between a mask and its penalty
_NEAR = 12  # ops between logits and the huge number
_PROBES = 8  # random masks, beside those that are all 0 and all 1


def near_huge(node: Node, size: float = -HIDDEN) -> bool:
    """A quick test: whether a constant of `size` lies within a few elementwise ops of `node`."""
    frontier = {node}
    for _ in range(_NEAR):
        if any(x.is_constant and np.abs(constant_reals(x)).max() >= size for x in frontier):
            return True
        frontier = {x for each in frontier if _is_mask_op(each) for x in each.inputs}
    return False


def _is_mask_op(node: Node) -> bool:
    return node.has(Trait.ELEMENTWISE | Trait.MOVES) or isinstance(node.op, ops.Reduce)


def _is_comparison(node: Node) -> bool:
    return isinstance(node.op, ops.Staircase)


def inverts(node: Node) -> bool:
    """Whether `node` is 1 minus its operand."""
    return node.has(Trait.AFFINE) and all(map(np.array_equal, node.op.affine(node), (-1, 1)))


def _narrowings(penalty: Node) -> list[tuple[Node, list[Node]]]:
    """Each node that `penalty` is a function of, the farthest first, with the nodes between."""
    rank = {node: i for i, node in enumerate(ancestry([penalty]))}
    between: list[Node] = []
    found, frontier = [], {penalty}
    while len(between) < _LONGEST:
        node = max(frontier, key=rank.__getitem__)
        if len(frontier) == 1 and between:
            found.append((node, between[::-1]))
        if not node.inputs or not _is_mask_op(node):
            break
        between.append(node)
        frontier = frontier - {node} | set(node.variables)
    return found[::-1]


def is_truth(node: Node) -> bool:
    """Whether `node` is made of comparisons by logic, which keeps it at 0 or 1."""
    pending = [node]
    for _ in range(_LONGEST):
        if not pending:
            return not node.is_constant and interval(node, {}) == (0, 1)
        if not (x := pending.pop()).is_float:
            if x.type.dtype.bits > 1 and interval(x, {}) != (0, 1):
                return False
        elif x.has(Trait.MOVES) or isinstance(x.op, ops.Mul | ops.Sub):
            pending += x.variables
        else:
            return False
    return False


def _values(nodes: list[Node], source: Node, probes: Array) -> Array:
    """What the last of `nodes` gives where `source` takes the values `probes`."""
    evaluator = Evaluator(nodes, np.float64)
    for node, array in evaluator.constants.items():  # so that 0 times a penalty is 0
        evaluator.constants[node] = (
            np.maximum(array, np.finfo(np.float32).min) if node.is_float else array
        )
    values = evaluator.run({source: probes}, nodes[-1:])[0]
    return nodes[-1].type.real(values, np.float64)


def _is_penalty(values: Array) -> bool:
    return bool(((values == 0) | (values <= HIDDEN)).all())


def _forms(source: Node, shape: Shape) -> Iterator[list[Shape]]:
    """Ways to lay a mask over scores of `shape`: each lists shapes, whose masks must all hold."""
    size = source.type.size
    if broadcasts_to(source.shape, shape):
        yield [source.shape]
    if shape[-1:] == (size,):
        yield [(size,)]
    if shape[-2:] == (size, size):
        yield [(size,), (size, 1)]
    if size == np.prod(shape):
        yield [shape]


def _is_zero_or_one(source: Node, between: list[Node]) -> bool:
    """Whether `source` is a truth value, or an input that the model takes for one by subtracting
    it from 1 or by scaling it straight into a penalty."""
    if not isinstance(source.op, ops.Input):
        return is_truth(source)
    first = next(x for x in between if not x.has(Trait.MOVES) or x is between[-1])
    if interval(source, {}) == (0, 1) or inverts(first):
        return True
    scaled = not source.is_float or near_huge(between[-1], -UNMISTAKABLE)
    return scaled and not any(map(_is_comparison, between))


class Masks:
    """Finds the masks behind penalties. Layers that share a mask share its nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._of: dict[Node, Node | None] = {}
        self._built: dict[object, Node] = {}
        self._exact: dict[Node, Node | None] = {}

    def of(self, penalty: Node) -> Node | None:
        """1 where `penalty` is 0, and 0 where it hides, if those are all that it does."""
        if penalty not in self._of:
            found = (self._from(*narrowing) for narrowing in _narrowings(penalty))
            self._of[penalty] = next(filter(None, found), None)
        return self._of[penalty]

    def all_of(self, masks: list[Node]) -> Node:
        mask = reduce(lambda a, b: self._graph.add(ops.Mul(), a, b, name=f"{a.name}.and"), masks)
        return self.exactly(mask)

    def exactly(self, mask: Node) -> Node:
        """`mask` as a plain constant or in integer ops, where it can be."""
        if mask.is_constant:
            return self._graph.constant(constant_reals(mask), mask.name) if mask.inputs else mask
        return in_integers(self._graph, mask, self._exact) or mask

    def _from(self, source: Node, between: list[Node]) -> Node | None:
        """The mask, if probes show that the nodes `between` make a penalty of `source`."""
        sure = _is_zero_or_one(source, between)
        if not sure and (source.is_float or not isinstance(source.op, ops.Input)):
            return None
        # Any other integer input, as in `tokens != 0`, must act alike on all values from 1 up.
        rng = np.random.default_rng(0)
        draws = rng.integers(0, 2, (_PROBES, *source.shape))
        draws *= 1 if sure else 1 << rng.integers(0, 16, draws.shape)
        probes = np.concatenate([np.zeros_like(draws[:1]), np.ones_like(draws[:1]), draws])
        values = _values(between, source, probes)
        if not _is_penalty(values) or not values.any():
            return None
        seen = values == 0
        for setting in (1, 0):  # the value of `source` that means "seen"
            fixed, shown = seen[setting], np.minimum(probes, 1) == setting
            for shapes in _forms(source, between[-1].shape):
                lead = [(-1, *[1] * (seen.ndim - 1 - len(s)), *s) for s in shapes]
                if (reduce(np.logical_and, map(shown.reshape, lead), fixed) == seen).all():
                    fixed = collapsed(fixed)
                    key = source, setting, *shapes, fixed.shape, fixed.tobytes()
                    if key not in self._built:
                        self._built[key] = self._build(source, setting, shapes, fixed)
                    return self._built[key]
        return None

    def _build(self, x: Node, setting: int, shapes: list[Shape], fixed: Array) -> Node:
        """Where `x`, in each of `shapes`, has the `setting`, and `fixed` holds too."""
        graph, name = self._graph, f"{x.name}.mask"
        if not x.is_float and interval(x, {}) != (0, 1):
            x = graph.add(ops.Threshold(np.ones(1)), x, name=name, dtype=DType("u", 1))
        if not setting:
            x = graph.add(ops.Sub(), graph.constant(1.0), x, name=name)
        parts = [ops.reshaped(graph, x, shape, name) for shape in shapes]
        return self.all_of(parts if fixed.all() else [*parts, graph.constant(fixed, name)])
