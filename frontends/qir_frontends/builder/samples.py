"""Takes the graph of one sample out of the graph of a whole batch.

The builder follows a fixed batch only while that leads the first axis, and `nn.MultiheadAttention`
moves it behind the tokens. Such a model is lowered whole. Each node then gets its owners: for each
element, the number of the sample that it comes from. If no op mixes owners, the batch can go.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from qir import Trait, ops
from qir.errors import GraphError
from qir.ir import Graph, Ints, Node, Op, Shape, ancestry, collapsed, constant_reals
from qir_frontends.builder.values import BatchLost


def separate_samples(whole: Graph, batch: int, stacks: Collection[Node]) -> Graph | None:
    """The graph for one sample, if `whole` treats each of its `batch` samples alike and apart.

    `stacks` are concatenations whose operands are known to be one layer, applied to each image.
    """
    try:
        return _Separation(whole, batch, stacks).graph
    except (BatchLost, GraphError):  # the second, where a step or a slope varies between samples
        return None


class _Separation:
    def __init__(self, whole: Graph, batch: int, stacks: Collection[Node]) -> None:
        self.graph, self._batch, self._stacks = Graph(whole.name), batch, stacks
        # As `collapsed` gives them: they vary along their own first axis, or have none.
        self._owners: dict[Node, Ints] = {}
        self._twins: dict[Node, Node] = {}  # of the constants, and of what holds any of sample 0
        for node in whole.nodes:
            if not node.is_constant:
                self._owners[node] = self._owners_of(node)
                if not self._owners[node].all():
                    self._twins[node] = self._separated(node)
        outputs = {}
        for name, y in whole.outputs.items():
            _require(np.array_equal(self._owners.get(y, ()), self._leading(y)))
            outputs[name] = ops.reshaped(self.graph, self._twins[y], y.shape[1:], f"{name}.shape")
        self.graph.set_outputs(outputs)
        self.graph.remove_dead()

    def _leading(self, node: Node) -> Ints:
        return np.arange(self._batch).reshape(-1, *[1] * (len(node.shape) - 1))

    def _owners_of(self, node: Node) -> Ints:
        if not node.inputs:
            return self._leading(node)
        op, x = node.op, node.variables[0]
        owners, axis = self._owners[x], -self._owners[x].ndim
        if node in self._stacks:
            parts = [np.broadcast_to(self._owners[y], y.shape)[None] for y in node.inputs]
            owners = collapsed(op.compute(*parts)[0])
        elif not all(np.array_equal(self._owners[y], owners) for y in node.variables):
            raise BatchLost
        elif node.has(Trait.LAYOUT) or isinstance(op, ops.Slice):
            assert isinstance(op, ops.Move)
            owners = collapsed(op.carry(owners, x.shape))
            # A slice keeps the whole batch, or picks one image.
            _require(node.has(Trait.LAYOUT) or not axis or node.shape[axis] in (1, x.shape[axis]))
        elif axis and isinstance(op, ops.Embedding):
            owners = owners[..., None]
        elif axis:
            _require(_keeps_apart(node, axis))
        _require(owners.size == len(np.atleast_1d(owners)))
        return owners

    def _separated(self, node: Node) -> Node:
        op, shape, owners = node.op, node.shape, self._owners[node]
        if owners.ndim:
            axis = len(shape) - owners.ndim
            shape = (*shape[:axis], shape[axis] // self._batch, *shape[axis + 1 :])
        if isinstance(op, ops.Input):
            x = self._added(node, replace(op, shape=shape[1:]))
            return ops.reshaped(self.graph, x, shape, f"{node.name}.shape")
        kept = (x for x in node.inputs if x.is_constant or x in self._twins)
        operands = [self._constant(x, node) if x.is_constant else self._twins[x] for x in kept]
        if isinstance(op, ops.Reshape) or (isinstance(op, ops.Transpose) and _is_idle(op, shape)):
            return ops.reshaped(self.graph, operands[0], shape, node.name)
        if isinstance(op, ops.Slice):
            op = self._slice(node, op)
        if node in self._stacks and len(operands) == 1:
            return operands[0]
        twin = self._added(node, op, *operands)
        _require(twin.shape == shape)
        return twin

    def _slice(self, node: Node, op: ops.Slice) -> ops.Slice:
        """`op`, with its limits on the batch's axis counted in the elements of sample 0."""
        if not (owners := self._owners[node.inputs[0]]).ndim:
            return op
        starts, stops, axis = list(op.starts), list(op.stops), -owners.ndim
        starts[axis], stops[axis] = (int((owners[: x[axis]] == 0).sum()) for x in (starts, stops))
        return ops.Slice(tuple(starts), tuple(stops), op.strides)

    def _constant(self, x: Node, reader: Node) -> Node:
        """The twin of `x`. If it spans the batch, it must be the same for each sample."""
        owners = self._owners[reader]
        axis = len(x.shape) - owners.ndim
        if owners.ndim and axis >= 0 and x.shape[axis] > 1 and _broadcasts(reader, x, -owners.ndim):
            _require(x.is_float)
            values = constant_reals(x, np.float32)
            parts = [values.compress(owners.ravel() == i, axis) for i in range(self._batch)]
            _require(all(np.array_equal(parts[0], part) for part in parts))
            return self.graph.constant(parts[0], x.name)
        for each in ancestry([x]):
            if each not in self._twins:
                operands = (self._twins[y] for y in each.inputs)
                self._twins[each] = self._added(each, each.op, *operands)
        return self._twins[x]

    def _added(self, node: Node, op: Op, *operands: Node) -> Node:
        kind = node.type
        return self.graph.add(
            op, *operands, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero
        )


def _keeps_apart(node: Node, axis: int) -> bool:
    """Whether `node` leaves `axis`, counted from the last, as it is."""
    op, x = node.op, node.variables[0]
    if node.has(Trait.ELEMENTWISE):
        return axis < -1
    if isinstance(op, ops.MatMul):
        return axis < (-1 if node.inputs[1].is_constant else -2)
    if len(node.shape) != len(x.shape) or node.shape[axis] != x.shape[axis] or axis == -1:
        return False
    if isinstance(op, ops.Take | ops.Concat):
        return op.axis != len(x.shape) + axis
    return node.variables == node.inputs[:1] and len(x.shape) + axis not in op.mixed_axes(node)


def _broadcasts(node: Node, x: Node, axis: int) -> bool:
    """Whether `axis` of the operand `x` is that axis of the result, as it is not for weights."""
    if isinstance(node.op, ops.MatMul):
        return axis < -2 or x is node.inputs[0]
    return node.has(Trait.ELEMENTWISE | Trait.MOVES)


def _is_idle(op: ops.Transpose, shape: Shape) -> bool:
    """Whether `op`, whose result has `shape`, moves only axes of length one."""
    order = [axis for axis, length in zip(op.order, shape, strict=True) if length > 1]
    return order == sorted(order)


def _require(condition: object) -> None:
    if not condition:
        raise BatchLost
