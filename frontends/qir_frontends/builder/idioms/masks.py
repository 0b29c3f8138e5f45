"""Logits that are hidden from a softmax by a huge negative number.

Left as arithmetic, that number would set the logits' step. Sources build the penalty in many ways,
so it is told by its values: which 0/1 tensor it depends on, and what it hides for each setting.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from qir import DType, Graph, Layer, Match, Node, Trait, ops, rewrite, rule
from qir.errors import UnsupportedError
from qir.ir import Array, Evaluator, ancestry, broadcasts_to, collapsed, constant_reals
from qir_frontends.builder.integers import in_integers
from qir_frontends.builder.spans import span

INFINITE = "it selects an infinite value, which is covered for hiding logits from a softmax only"

_HIDDEN = -1e3  # no logit makes up for a penalty below this; BERT's, -1e4, is the mildest in use
_LONGEST = 64  # ops between a mask and its penalty
_NEAR = 12  # ops between logits and the huge number
_PROBES = 8  # random masks, beside the one that hides nothing


def _is_mask_op(node: Node) -> bool:
    return node.has(Trait.ELEMENTWISE | Trait.MOVES) or isinstance(node.op, ops.Reduce)


def _is_comparison(node: Node) -> bool:
    return isinstance(node.op, ops.Staircase)


def _inverts(node: Node) -> bool:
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


def _is_truth(node: Node) -> bool:
    """Whether `node` is made of comparisons by logic, which keeps it at 0 or 1."""
    while node.is_float and (node.has(Trait.MOVES) or isinstance(node.op, ops.Mul | ops.Sub)):
        if not all(x.is_constant or _is_truth(x) for x in node.variables[1:]):
            return False
        node = node.variables[0]
    return not node.is_float and span(node, {}) == (0, 1)


def _values(nodes: list[Node], source: Node, probes: Array) -> Array:
    evaluator = Evaluator(nodes, np.float64)
    for node, array in evaluator.constants.items():  # so that 0 times a penalty is 0
        evaluator.constants[node] = (
            np.maximum(array, np.finfo(np.float32).min) if node.is_float else array
        )
    values = evaluator.run({source: probes}, nodes[-1:])[0]
    return nodes[-1].type.real(values, np.float64)


def _is_penalty(values: Array) -> bool:
    return bool(((values == 0) | (values <= _HIDDEN)).all())


def _forms(source: Node, shape: tuple[int, ...]) -> Iterator[list[tuple[int, ...]]]:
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


def _may_be_mask(source: Node, between: list[Node]) -> bool:
    """Whether `source` is 0 or 1: it is a truth value, or an input that the model takes for one
    by subtracting it from 1 or by scaling it straight into a penalty."""
    if not isinstance(source.op, ops.Input):
        return _is_truth(source) and span(source, {}) == (0, 1)
    first = next(x for x in between if not x.has(Trait.MOVES) or x is between[-1])
    return span(source, {}) == (0, 1) or _inverts(first) or not any(map(_is_comparison, between))


def _variable_mask(graph: Graph, penalty: Node) -> Node | None:
    """1 where `penalty` is 0, and 0 where it hides, if those are all that it does."""
    rng = np.random.default_rng(0)
    for source, between in _narrowings(penalty):
        counts = isinstance(source.op, ops.Input) and not source.is_float
        if not (sure := _may_be_mask(source, between)) and not counts:
            continue
        # An integer input that is compared, such as `tokens != 0`, must act alike from 1 up.
        draws = rng.integers(0, 2, (_PROBES, *source.shape))
        draws *= 1 if sure else 1 << rng.integers(0, 16, draws.shape)
        probes = np.concatenate([np.zeros_like(draws[:1]), np.ones_like(draws[:1]), draws])
        values = _values(between, source, probes)
        if not _is_penalty(values) or not values.any():
            continue
        seen = values == 0
        for setting in (1, 0):  # the one that hides nothing
            fixed, shown = seen[setting], np.minimum(probes, 1) == setting
            for shapes in _forms(source, penalty.shape):
                lead = [(-1, *[1] * (seen.ndim - 1 - len(s)), *s) for s in shapes]
                if (reduce(np.logical_and, map(shown.reshape, lead), fixed) == seen).all():
                    return _built(graph, source, setting, shapes, fixed)
    return None


def _built(
    graph: Graph, x: Node, setting: int, shapes: list[tuple[int, ...]], fixed: Array
) -> Node:
    name = f"{x.name}.mask"
    if not x.is_float and span(x, {}) != (0, 1):
        x = graph.add(ops.Threshold(np.ones(1)), x, name=name, dtype=DType("u", 1))
    if not setting:
        x = graph.add(ops.Sub(), graph.constant(1.0), x, name=name)
    parts = [x if x.shape == s else graph.add(ops.Reshape(s), x, name=name) for s in shapes]
    if not fixed.all():
        parts.append(graph.constant(collapsed(fixed), name))
    return _all_of(graph, parts)


def _all_of(graph: Graph, masks: list[Node]) -> Node:
    mask = reduce(lambda a, b: graph.add(ops.Mul(), a, b, name=f"{a.name}.and"), masks)
    if mask.is_constant and mask.inputs:
        return graph.constant(constant_reals(mask), mask.name)
    return mask if mask.is_constant else in_integers(graph, mask, {}) or mask


def _has_penalty(node: Node, size: float = -_HIDDEN) -> bool:
    """A quick test: whether a huge constant lies within a few elementwise ops of `node`."""
    frontier = {node}
    for _ in range(_NEAR):
        if any(x.is_constant and np.abs(constant_reals(x)).max() >= size for x in frontier):
            return True
        frontier = {x for each in frontier if _is_mask_op(each) for x in each.inputs}
    return False


class _Unmasker:
    """Takes penalties out of logits. Layers share a penalty, so each is worked out once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._masks: dict[Node, Node | None] = {}

    def split(self, node: Node, depth: int = 8) -> tuple[Node | None, list[Node]]:
        """What is left of `node` without its penalties, or None if that is 0, and their masks."""
        graph = self._graph
        if not depth or not _has_penalty(node):
            return node, []
        if node.is_constant:
            values = constant_reals(node)
            seen, rest = values > _HIDDEN, collapsed(np.where(values > _HIDDEN, values, 0))
            if seen.all() or (values[~seen].max() > -np.inf and not seen.any()):
                return node, []
            mask = graph.constant(collapsed(seen), f"{node.name}.mask")
            return graph.constant(rest, f"{node.name}.bias") if rest.any() else None, [mask]
        if node not in self._masks:
            self._masks[node] = _variable_mask(graph, node)
        if found := self._masks[node]:
            return None, [found]
        if isinstance(node.op, ops.Add):
            return self._split_sum(node, depth)
        x, op = node.variables[0], node.op
        if isinstance(op, ops.Sub) and node.inputs[0] is x and len(node.variables) == 2:
            negated = graph.add(ops.Mul(), node.inputs[1], graph.constant(-1.0))
            mask_of = _variable_mask(graph, negated)
            rest_of, masks = self.split(x, depth - 1)
            return (rest_of, [*masks, mask_of]) if mask_of else (node, [])
        scales = node.has(Trait.AFFINE) and (op.affine(node)[0] > 0.01).all()
        floors = isinstance(op, ops.Clip) and op.lo <= _HIDDEN and op.hi == np.inf
        if scales or floors or node.has(Trait.LAYOUT):
            inner, masks = self.split(x, depth - 1)
            if inner and masks and inner.type.size == x.type.size:
                inner = inner if inner.shape == x.shape else graph.add(ops.Reshape(x.shape), inner)
                masks = [self._moved(mask, node) for mask in masks]
                operands = (inner if each is x else each for each in node.inputs)
                return inner if floors else graph.add(op, *operands, name=node.name), masks
        return node, []

    def _split_sum(self, node: Node, depth: int) -> tuple[Node | None, list[Node]]:
        parts = [self.split(x, depth - 1) for x in node.inputs]
        masks = [mask for _, found in parts for mask in found]
        rests = [rest for rest, _ in parts if rest]
        for penalty, (other, _) in zip(node.inputs, parts[::-1], strict=True):
            if masks and other and len(rests) == 1 and (inner := _ungated(other, penalty)):
                rest, more = self.split(inner, depth - 1)
                return rest, masks + more
        if masks and len(rests) == 2:
            return self._graph.add(ops.Add(), *rests, name=node.name), masks
        return (next(iter(rests), None), masks) if masks else (node, [])

    def _moved(self, mask: Node, node: Node) -> Node:
        """`mask`, which broadcasts to the operand of `node`, as one that broadcasts to `node`."""
        if not node.has(Trait.LAYOUT):
            return mask
        graph, shape = self._graph, node.inputs[0].shape
        if isinstance(node.op, ops.Transpose):
            ranked = (1,) * (len(shape) - len(mask.shape)) + mask.shape
            return graph.add(node.op, graph.add(ops.Reshape(ranked), mask))
        if node.shape[len(node.shape) - len(mask.shape) :] == shape[len(shape) - len(mask.shape) :]:
            return mask
        return graph.add(node.op, graph.add(ops.Mul(), mask, graph.constant(np.ones(shape))))


def _ungated(node: Node, penalty: Node) -> Node | None:
    """`x`, if `node + penalty` is a selection: `x * gate + huge * (1 - gate)`."""
    for gate, x in (node.inputs, node.inputs[::-1]) if isinstance(node.op, ops.Mul) else ():
        if gate.is_constant and penalty.is_constant:
            selects = ((constant_reals(gate) == 1) | (constant_reals(penalty) <= _HIDDEN)).all()
        else:
            scaled = isinstance(penalty.op, ops.Mul) and len(penalty.variables) == 1
            selects = scaled and _are_opposite(gate, penalty.variables[0])
        if selects and not x.is_constant:
            return x
    return None


def _are_opposite(a: Node, b: Node) -> bool:
    """Whether one is 1 minus the other, perhaps moved alike since."""
    while a.has(Trait.LAYOUT) and b.has(Trait.LAYOUT) and a.op.attributes() == b.op.attributes():
        a, b = a.inputs[0], b.inputs[0]
    return any(_inverts(x) and x.variables == (y,) for x, y in ((a, b), (b, a)))


def _zero_hidden_rows(graph: Graph, softmax: Node[ops.MaskedSoftmax]) -> None:
    """Attention gives 0 for a query from which minus infinity hides every key. A mask of padding
    alone does that only to an empty sequence, which is not worth a product in every layer."""
    mask = softmax.inputs[1]
    axis = softmax.op.axis + len(mask.shape) - len(softmax.shape)
    if axis < 0 or (not mask.is_constant and mask.type.size == mask.shape[axis]):
        return
    seen = graph.add(ops.Max((axis,)), mask, name=f"{softmax.name}.seen")
    if seen.is_constant and constant_reals(seen).all():
        return
    reader, last = graph.sole_reader(softmax), softmax.op.axis == len(softmax.shape) - 1
    weighs = reader and isinstance(reader.op, ops.MatMul) and reader.inputs[0] is softmax
    result = reader if reader and weighs and last else softmax  # so that attention stays whole
    gate = (
        graph.constant(constant_reals(seen)) if seen.is_constant else in_integers(graph, seen, {})
    )
    graph.replace(result, graph.add(ops.Mul(), result, gate or seen, name=f"{result.name}.seen"))


def mask_softmaxes(graph: Graph) -> None:
    unmasker = _Unmasker(graph)

    @rule(Layer(ops.Softmax, "logits"))
    def mask_softmax(graph: Graph, match: Match) -> Node | None:
        logits, masks = unmasker.split(match["logits"])
        softmax = match.root
        if not logits or not masks:
            return None
        if logits.type.size < softmax.type.size:  # the penalty alone had some axis
            logits = graph.add(ops.Add(), logits, graph.constant(np.zeros(softmax.shape)))
        elif logits.shape != softmax.shape:
            logits = graph.add(ops.Reshape(softmax.shape), logits)
        infinite = _has_penalty(match["logits"], np.inf)
        graph.update(softmax, ops.MaskedSoftmax(softmax.op.axis), (logits, _all_of(graph, masks)))
        if infinite:
            _zero_hidden_rows(graph, softmax)
        return softmax

    rewrite(graph, mask_softmax, repeat=False)
    graph.remove_dead()
    for node in graph.nodes:
        factors = (constant_reals(x) for x in node.inputs if x.is_constant)
        if isinstance(node.op, ops.Mul) and any(np.isinf(x).any() for x in factors):
            raise UnsupportedError(f"layer {node.name!r}: {INFINITE}")
