"""Logits that are hidden from a softmax by a huge negative number become a `masked_softmax`.

Left as arithmetic, that number would set the logits' step. The same goes for a maximum.
"""

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.integer_forms.penalties import HIDDEN, UNMISTAKABLE, Masks, inverts, near_huge
from qir.ir import Graph, Node, Trait, collapsed, constant_reals
from qir.patterns import Layer, Match, rewrite, rule

INFINITE_SELECTION = (
    "it selects an infinite value, which is covered for hiding from a softmax or maximum only"
)

_DEEPEST = 8  # sums, scalings and moves between a penalty and its softmax
_LEAST_SCALE = 0.01  # a mild penalty that is scaled by less no longer hides

_Split = tuple[Node | None, list[Node]]  # logits less their penalties (None for 0), and the masks


def find_masks(graph: Graph) -> None:
    """Turn the huge negative numbers that hide elements from a softmax or maximum into masks."""
    unmasker = _Unmasker(graph)
    softmax = rule(Layer(ops.Softmax | ops.MaskedSoftmax, "logits"))(unmasker.mask_softmax)
    maximum = rule(Layer(ops.Max, Layer(name="x")))(unmasker.mask_maximum)
    rewrite(graph, softmax, maximum, repeat=False)
    graph.remove_dead()
    for node in graph.nodes:
        factors = (constant_reals(x) for x in node.inputs if x.is_constant)
        if isinstance(node.op, ops.Mul) and any(np.isinf(x).any() for x in factors):
            raise UnsupportedError(f"layer {node.name!r}: {INFINITE_SELECTION}")


class _Unmasker:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._masks = graph, Masks(graph)

    def mask_softmax(self, graph: Graph, match: Match) -> Node | None:
        softmax, (logits, masks) = match.root, self._split(match["logits"], _DEEPEST)
        if not logits or not masks or logits.is_constant:
            return None
        if logits.type.size < softmax.type.size:  # the penalty alone had some axis
            logits = graph.add(ops.Add(), logits, graph.constant(np.zeros(softmax.shape)))
        logits = ops.reshaped(graph, logits, softmax.shape)
        infinite = near_huge(match["logits"], np.inf)
        mask = self._masks.all_of([*softmax.inputs[1:], *masks])
        graph.update(softmax, ops.MaskedSoftmax(softmax.op.axis), (logits, mask))
        if infinite:
            self._zero_hidden_rows(softmax)
        return softmax

    def mask_maximum(self, graph: Graph, match: Match) -> Node | None:
        """A hidden element is lowered only to the least of all, so that no huge number is left:
        the result is `max((x - min(x)) * mask) + min(x)`."""
        maximum, (x, masks) = match.root, self._split(match["x"], _DEEPEST)
        if not x or not masks or x.shape != match["x"].shape:
            return None
        with graph.parts_of(maximum):
            depth = graph.add(maximum.op, graph.add(ops.Mul(), x, graph.constant(-1.0)))
            above = graph.add(ops.Mul(), graph.add(ops.Add(), x, depth), self._masks.all_of(masks))
            height = graph.add(maximum.op, above)
        return graph.add(ops.Sub(), height, depth)

    def _split(self, node: Node, depth: int) -> _Split:
        """Take the penalties out of `node`, looking back through at most `depth` ops."""
        graph, op = self._graph, node.op
        if not depth or not near_huge(node):
            return node, []
        if node.is_constant:
            return self._split_constant(node)
        if mask := self._masks.of(node):
            return None, [mask]
        if isinstance(op, ops.Add):
            return self._split_sum(node, node.inputs, depth)
        if not node.variables:  # an input
            return node, []
        x = node.variables[0]
        if isinstance(op, ops.Sub) and node.inputs[0] is x:
            negated = graph.add(ops.Mul(), node.inputs[1], graph.constant(-1.0))
            return self._split_sum(node, (x, negated), depth)
        scales = node.has(Trait.AFFINE) and (op.affine(node)[0] > _LEAST_SCALE).all()
        floors = isinstance(op, ops.Clip) and op.lo <= HIDDEN and op.hi == np.inf
        if scales or floors or node.has(Trait.LAYOUT):
            inner, masks = self._split(x, depth - 1)
            if inner and masks and inner.type.size == x.type.size:
                inner = ops.reshaped(graph, inner, x.shape)
                masks = [_moved(graph, mask, node) for mask in masks]
                operands = (inner if each is x else each for each in node.inputs)
                return inner if floors else graph.add(op, *operands, name=node.name), masks
        return node, []

    def _split_constant(self, node: Node) -> _Split:
        """A trained bias can be as low as `HIDDEN`, so that hides only where all else is 0."""
        values = constant_reals(node)
        pure = values.max() == 0 and np.isin(values, (0, values.min())).all()
        seen = values > (HIDDEN if pure else UNMISTAKABLE)
        if seen.all() or (not seen.any() and values.max() > -np.inf):
            return node, []
        bias = collapsed(np.where(seen, values, 0))
        mask = self._graph.constant(collapsed(seen), f"{node.name}.mask")
        return self._graph.constant(bias, f"{node.name}.bias") if bias.any() else None, [mask]

    def _split_sum(self, node: Node, terms: tuple[Node, ...], depth: int) -> _Split:
        parts = [self._split(x, depth - 1) for x in terms]
        masks = [mask for _, found in parts for mask in found]
        rests = [rest for rest, _ in parts if rest]
        if not masks:
            return node, []
        if len(rests) == 2:
            return self._graph.add(ops.Add(), *rests, name=node.name), masks
        for penalty, (other, _) in zip(terms, parts[::-1], strict=True):
            if other and (inner := _ungated(other, penalty)):
                rest, more = self._split(inner, depth - 1)
                return rest, masks + more
        return next(iter(rests), None), masks

    def _zero_hidden_rows(self, softmax: Node[ops.MaskedSoftmax]) -> None:
        """Attention gives 0 for a query from which minus infinity hides every key. A mask of
        padding alone does that only to an empty sequence, which is not worth a product."""
        graph, mask = self._graph, softmax.inputs[1]
        axis = softmax.op.axis + len(mask.shape) - len(softmax.shape)
        if axis < 0 or (not mask.is_constant and mask.type.size == mask.shape[axis]):
            return
        seen = graph.add(ops.Max((axis,)), mask, name=f"{softmax.name}.seen")
        if seen.is_constant and constant_reals(seen).all():
            return
        # The product goes after the values are weighed and the heads joined, which can then fuse.
        result: Node = softmax
        reader, is_last = graph.sole_reader(softmax), softmax.op.axis == len(softmax.shape) - 1
        if is_last and reader and isinstance(reader.op, ops.MatMul) and reader.inputs[0] is softmax:
            result = reader
            while (reader := graph.sole_reader(result)) and reader.has(Trait.LAYOUT):
                result, seen = reader, _moved(graph, seen, reader)
        gated = graph.add(ops.Mul(), result, self._masks.exactly(seen), name=f"{result.name}.seen")
        graph.replace(result, gated)


def _moved(graph: Graph, mask: Node, node: Node) -> Node:
    """`mask`, which broadcasts to the first operand of `node`, as one that broadcasts to `node`."""
    if not node.has(Trait.LAYOUT):
        return mask
    places = np.arange(mask.type.size).reshape(mask.shape)
    moved = collapsed(node.op.compute(np.broadcast_to(places, (1, *node.inputs[0].shape)))[0])
    if not np.array_equal(moved.ravel(), places.ravel()):
        mask = graph.add(ops.Take(0, moved.ravel()), ops.reshaped(graph, mask, (places.size,)))
    return ops.reshaped(graph, mask, moved.shape)


def _ungated(node: Node, penalty: Node) -> Node | None:
    """`x`, if `node + penalty` is a selection: `x * gate + huge * (1 - gate)`."""
    for gate, x in (node.inputs, node.inputs[::-1]) if isinstance(node.op, ops.Mul) else ():
        if gate.is_constant and penalty.is_constant:
            selects = ((constant_reals(gate) == 1) | (constant_reals(penalty) <= HIDDEN)).all()
        else:
            scaled = isinstance(penalty.op, ops.Mul) and len(penalty.variables) == 1
            selects = scaled and _are_opposite(gate, penalty.variables[0])
        if selects:
            return x
    return None


def _are_opposite(a: Node, b: Node) -> bool:
    """Whether one is 1 minus the other, perhaps moved alike since."""
    while a.has(Trait.LAYOUT) and b.has(Trait.LAYOUT) and a.op.attributes() == b.op.attributes():
        a, b = a.inputs[0], b.inputs[0]
    return any(inverts(x) and x.variables == (y,) for x, y in ((a, b), (b, a)))
