"""From a graph to layers: the groups of nodes that one kernel computes together."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.ir import Array, Bounds, Form, Graph, Node, Op, TensorType, Trait, decompose, verify
from qir_backends.c.buffers import Buffer
from qir_backends.c.position import grid

# These keep functions small, however deep a run of elementwise nodes is. A chain goes on for longer
# rather than be cut where a tensor of more than 16 bits would have to be stored.
_LONGEST_CHAIN, _LONGEST_WIDE_CHAIN = 10, 24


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


@dataclass(frozen=True, eq=False)
class Part(Op):
    """The tensor that lies in the bytes of its operand from `start` on."""

    name = "part"
    form = Form.INTEGER
    can_be_bipolar = True

    start: int
    shape: tuple[int, ...]
    known: Bounds

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self.shape)

    def bounds(self, node: Node) -> Bounds:
        return self.known


def needs_dense(node: Node) -> bool:
    """Whether the C of `node` takes its operands and its result as plain arrays."""
    lowering = node.op.lowering("c")
    if isinstance(lowering, type):
        return getattr(lowering, "is_dense", False)
    return bool(lowering) and not node.has(Trait.ELEMENTWISE)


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
    # Each state, and the buffer with the same bytes in which its next value is stored.
    state: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Buffer]:
        return {node.name: self.buffers[node] for node in self.graph.data_inputs}

    @property
    def outputs(self) -> dict[str, Buffer]:
        return {name: self.buffers[node] for name, node in self.graph.data_outputs.items()}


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


def schedule(graph: Graph, stored: Container[Node]) -> Schedule:
    """Fuse a `lowered` graph, which this may change. Each of `stored` ends a layer."""
    outputs = graph.outputs.items()
    graph.set_outputs({name: copy_of(graph, x) if x.is_constant else x for name, x in outputs})
    _separate_state(graph)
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
        if not layer or shared or node in stored or not _absorb(layer, node, readers):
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
        offset = buffers[node.inputs[0]].offset + (
            node.op.start if isinstance(node.op, Part) else 0
        )
        buffers[node] = Buffer(node, owner, plain=True, offset=offset)
    for layer in layers:
        for buffer in (layer.output, *layer.inputs):
            buffer.plain |= needs_dense(layer.nodes[0])
    fused = Schedule(graph, layers[::-1], buffers)
    for old, new in graph.state.items():
        _store_state(fused, buffers[old], buffers[new])
    return fused


def _viewed(node: Node) -> Node:
    """The node whose bytes, all of them, `node` is."""
    while is_view(node) and not isinstance(node.op, Part):
        node = node.inputs[0]
    return node


def _separate_state(graph: Graph) -> None:
    """Give each next value a layer of its own, and keep what callers get out of the state."""
    outputs, held = dict(graph.outputs), set[Node](graph.state)
    for name in graph.outputs:
        if name not in graph.data_outputs:
            source = _viewed(outputs[name])
            if source in held or not source.inputs or is_view(source):
                source = outputs[name] = copy_of(graph, outputs[name])
            held.add(source)
    for name, node in graph.data_outputs.items():
        if _viewed(node) in held:
            outputs[name] = copy_of(graph, node)
    graph.set_outputs(outputs)


def _store_state(fused: Schedule, old: Buffer, new: Buffer) -> None:
    """A next value is stored over its state at once if nothing will read that any more, and
    otherwise copied there after the last layer that does."""
    layers, stored = fused.layers, new.owner or new
    writer = next(i for i, layer in enumerate(layers) if layer.output is stored)
    readers = (i for i, x in enumerate(layers) if old in (y.owner or y for y in x.inputs))
    if (last := max(readers, default=-1)) >= writer:
        copy = copy_of(fused.graph, new.node)
        stored = fused.buffers[copy] = Buffer(copy, plain=True)
        layers.insert(last + 1, Layer(fused.buffers, chain=[copy]))
    old.memory = stored.memory = "state"
    fused.state[old] = stored


def _absorb(layer: Layer, node: Node, readers: list[Node]) -> bool:
    """Put `node`, which only `layer` reads, at the front of it if it can go there."""
    longest = _LONGEST_CHAIN if node.type.dtype.bits <= 16 else _LONGEST_WIDE_CHAIN
    if layer.head in readers:
        assert layer.head
        if len(readers) > 1 or not (isinstance(node.op, ops.Conv) and _tiles(layer.head.op)):
            return False
        layer.head, layer.pool = node, layer.head
    elif node.shape != layer.result.shape or _is_second_branch(layer, node):
        return False
    elif node.has(Trait.ELEMENTWISE) and len(layer.chain) < longest:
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
        return isinstance(op, ops.Reshape | Part)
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
