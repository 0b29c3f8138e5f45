"""From a graph to layers: the groups of nodes that one kernel computes together."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.ir import Array, Bounds, Form, Graph, Node, Op, TensorType, Trait, decompose, verify
from qir_backends.c.buffers import Buffer
from qir_backends.c.position import grid

_LONGEST_CHAIN = 12  # keeps functions small, however deep a run of elementwise nodes is


@dataclass(frozen=True, eq=False)
class Copy(Op):
    """The same values in a buffer of their own, perhaps under another type and zero point."""

    name = "copy"
    form = Form.INTEGER
    traits = Trait.ELEMENTWISE
    can_be_bipolar = True

    def compute(self, *operands: Array) -> Array:
        return operands[0]

    def bounds(self, node: Node) -> Bounds:
        return node.inputs[0].bounds


def needs_dense(node: Node) -> bool:
    """Whether the C of `node` takes its operands and its result as plain arrays."""
    lowering = node.op.lowering("c")
    return bool(lowering) and not isinstance(lowering, type) and not node.has(Trait.ELEMENTWISE)


@dataclass(eq=False)
class Layer:
    """A head, perhaps a max-pool of it, then a chain of elementwise nodes. Only the last of them
    all is stored."""

    buffers: dict[Node, Buffer]  # those of the whole program
    head: Node | None = None  # any node that is not elementwise
    pool: Node | None = None  # after a convolution; its windows tile the image, without padding
    chain: list[Node] = field(default_factory=list)  # in order, each of the result's shape

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (self.head, self.pool, *self.chain) if node]

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def output(self) -> Buffer:
        return self.buffers[self.result]

    @property
    def inputs(self) -> list[Buffer]:
        nodes = self.nodes
        read = (x for node in nodes for x in node.variables if x not in nodes)
        return [self.buffers[x] for x in dict.fromkeys(read)]

    @property
    def pool_window(self) -> tuple[int, ...]:
        return self.pool.op.window if self.pool and isinstance(self.pool.op, ops.Pool) else (1, 1)

    def rows_read(self, buffer: Buffer, y: int) -> range:
        """The rows of the input `buffer` that row `y` of the result may depend on."""
        source, rows = buffer.node, buffer.grid[0]
        spans = []
        for node in self.nodes:
            if source not in node.inputs:
                continue
            op = node.op
            if isinstance(op, ops.Conv | ops.Pool):
                height = op.window[0] if isinstance(op, ops.Pool) else node.inputs[1].shape[1]
                pooled = self.pool_window[0] if node is self.head else 1
                first = y * pooled * op.strides[0] - op.pads[0]
                extent = (pooled - 1) * op.strides[0] + (height - 1) * op.dilations[0] + 1
                spans.append((first, first + extent))
            elif isinstance(op, ops.Slice) and len(node.shape) >= 3:
                first = op.starts[0] + y * op.strides[0]
                spans.append((first, first + 1))
            elif _keeps_rows(node, source):
                spans.append((y, y + 1))
            else:
                return range(rows)
        return range(max(min(a for a, _ in spans), 0), min(max(b for _, b in spans), rows))


def _keeps_rows(node: Node, source: Node) -> bool:
    op = node.op
    aligned = len(source.shape) == len(node.shape) and grid(source.shape)[0] == grid(node.shape)[0]
    return aligned and (
        node.has(Trait.ELEMENTWISE)
        or not (node.has(Trait.MOVES) or source in node.inputs[1:] or 0 in op.mixed_axes(node))
        or isinstance(op, ops.Concat | ops.Slice)
        or (isinstance(op, ops.Pad) and not op.before[0])
        or (isinstance(op, ops.Take) and op.axis > 0)
    )


@dataclass
class Schedule:
    graph: Graph
    layers: list[Layer]
    buffers: dict[Node, Buffer]

    @property
    def inputs(self) -> dict[str, Buffer]:
        return {node.name: self.buffers[node] for node in self.graph.inputs}

    @property
    def outputs(self) -> dict[str, Buffer]:
        return {name: self.buffers[node] for name, node in self.graph.outputs.items()}


def lowered(graph: Graph) -> Graph:
    """A copy of `graph` that holds only what C can be written for."""
    graph = graph.copy()
    graph.remove_dead()
    if stuck := decompose(graph, _is_known):
        _require_integers(stuck)
        raise UnsupportedError(
            f"{stuck[0]} cannot be written in C: its op needs `decompose`, or a function "
            "that `qir.lowers` it to 'c'"
        )
    _require_integers(sorted(graph.nodes, key=lambda node: not node.variables))  # layers first
    verify(graph)
    return graph


def _is_known(node: Node) -> bool:
    return not node.inputs or node.is_constant or bool(node.op.lowering("c"))


def _require_integers(nodes: list[Node]) -> None:
    for node in nodes:
        if node.is_float or node.op.form is Form.QUANTIZER:
            raise UnsupportedError(
                f"C needs an integer-only program, but {node} computes in float; compile the "
                "model first, with `-p int8 --calib DATA` or `-p fold,fixpoint`"
            )


def copy_of(graph: Graph, node: Node, type: TensorType | None = None) -> Node:
    type = type or node.type
    name = f"{node.name}.copy"
    return graph.add(Copy(), node, name=name, dtype=type.dtype, step=type.step, zero=type.zero)


def schedule(graph: Graph) -> Schedule:
    """Fuse a `lowered` graph, which this may change."""
    outputs = graph.outputs.items()
    graph.set_outputs({name: copy_of(graph, x) if x.is_constant else x for name, x in outputs})
    results = set(graph.outputs.values())
    buffers = {node: Buffer(node, plain=True) for node in graph.inputs}
    layers: list[Layer] = []
    layer_of: dict[Node, Layer] = {}
    views: list[Node] = []
    for node in reversed(graph.nodes):
        if not node.variables and not (node in results and isinstance(node.op, Copy)):
            continue
        readers = graph.readers(node)
        layer = None if node in results else layer_of.get(readers[0])
        shared = any(layer_of.get(reader) is not layer for reader in readers)
        if is_view(node):
            views.append(node)
            continue
        if not layer or shared or not _absorb(layer, node, readers):
            layer = Layer(buffers)
            layers.append(layer)
            buffers[node] = Buffer(node, plain=node in results)
            if node.has(Trait.ELEMENTWISE):
                layer.chain.append(node)
            else:
                layer.head = node
        layer_of[node] = layer
    for node in reversed(views):
        owner = buffers[node.inputs[0]].owner or buffers[node.inputs[0]]
        owner.plain = True
        buffers[node] = Buffer(node, owner, plain=True)
    for layer in layers:
        for buffer in (layer.output, *layer.inputs):
            buffer.plain |= needs_dense(layer.nodes[0])
    return Schedule(graph, layers[::-1], buffers)


def _absorb(layer: Layer, node: Node, readers: list[Node]) -> bool:
    """Put `node`, which only `layer` reads, at the front of it if it can go there."""
    if layer.head in readers:
        assert layer.head
        if len(readers) > 1 or not (isinstance(node.op, ops.Conv) and _tiles(layer.head.op)):
            return False
        layer.head, layer.pool = node, layer.head
    elif node.shape != layer.result.shape or _is_second_branch(layer, node):
        return False
    elif node.has(Trait.ELEMENTWISE) and len(layer.chain) < _LONGEST_CHAIN:
        layer.chain.insert(0, node)
    elif getattr(node.op.lowering("c"), "fuses", False) and not layer.head:
        layer.head = node
    else:
        return False
    return True


def _is_second_branch(layer: Layer, node: Node) -> bool:
    """Whether taking `node` would part some layer's sums from the node that narrows them."""
    claimed = {x for reader in layer.chain for x in reader.inputs if x.has(Trait.WEIGHTED)}
    own = [node]
    if node.has(Trait.ELEMENTWISE):
        own = [x for x in node.inputs if x.has(Trait.WEIGHTED)]
    return bool(own and (claimed or layer.head)) and claimed.isdisjoint(own)


def _tiles(op: Op) -> bool:
    plain = isinstance(op, ops.MaxPool) and not any(op.pads) and max(op.dilations) == 1
    return plain and isinstance(op, ops.MaxPool) and op.window == op.strides


def is_view(node: Node) -> bool:
    """Whether `node` stores the very bytes that its operand does."""
    op = node.op
    if isinstance(op, ops.Transpose):
        moved = [axis for axis in op.order if node.inputs[0].shape[axis] > 1]
        return moved == sorted(moved)
    if not isinstance(op, ops.Rescale) or len(node.inputs) > 1:
        return isinstance(op, ops.Reshape)
    (x,) = node.inputs
    if (x.type.dtype, x.shape) != (node.type.dtype, node.shape):
        return False
    # Anything computed just before would rather fuse with it, so this is for inputs.
    return (
        (not x.inputs or x.has(Trait.LAYOUT))
        and op.stored_limits(node) == (x.type.dtype.lo, x.type.dtype.hi)
        and bool(np.all(op.multipliers[0] == 1 << op.shift))
        and bool(np.all(op.bias == (x.type.zero - node.type.zero) << op.shift))
    )
