"""The graph, and the only methods that may change one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from types import MappingProxyType
from typing import Any

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike

from qir.display import html_table
from qir.errors import GraphError, unknown
from qir.ir.arrays import Shape, frozen
from qir.ir.node import Form, Node, Op, require
from qir.ir.sources import Constant, Input, State
from qir.ir.traits import Role, Trait
from qir.ir.types import F32, I32, I64, DType, TensorType

_SHOWN_LAYERS = 200  # a notebook keeps its output in the file, and in the browser's memory


class Stage(StrEnum):
    FLOAT = "float"
    QUANTIZED = "quantized"  # float, with quantizers or integer parts
    INTEGER = "integer"


class Graph:
    """An SSA graph: nodes, each with one result, and the names of those that are outputs."""

    def __init__(self, name: str = "model") -> None:
        self.name = name
        # Facts that are no part of the computation: numbers, strings and tuples of them.
        self.meta: dict[str, Any] = {}
        # The `qir.accuracy.Accuracy` that `compile` measured, if it did. Not copied, nor saved.
        self.accuracy: Any = None
        # Keyed by operand position, so that add(x, x) has two edges.
        self._edges: nx.MultiDiGraph[Node] = nx.MultiDiGraph()
        self._named: dict[str, Node] = {}
        self._suffixes: dict[str, int] = {}
        self._inputs: list[Node] = []
        self._outputs: dict[str, Node] = {}
        self._order: tuple[Node, ...] | None = None
        self._recordings: list[list[Node]] = []

    # Reading

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, operands first. A snapshot: in a loop that edits, test `node in graph`."""
        if self._order is None:
            self._order = ancestry([*self._inputs, *self._edges])
        return self._order

    @property
    def live_nodes(self) -> tuple[Node, ...]:
        """The inputs and the nodes that an output depends on, in the order of `nodes`."""
        live = set(ancestry([*self._inputs, *self._outputs.values()]))
        return tuple(node for node in self.nodes if node in live)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(self._inputs)

    @property
    def outputs(self) -> Mapping[str, Node]:
        return MappingProxyType(self._outputs)

    @property
    def state(self) -> dict[Node, Node]:
        """Each input that is state, with the output that it takes in the next step."""
        states = ((x, x.op.next) for x in self._inputs if isinstance(x.op, State))
        return {x: self._outputs[name] for x, name in states if name in self._outputs}

    @property
    def data_inputs(self) -> tuple[Node, ...]:
        """The inputs that callers give: all but the state."""
        return tuple(x for x in self._inputs if not isinstance(x.op, State))

    @property
    def data_outputs(self) -> dict[str, Node]:
        """The outputs that callers get: all but the next state."""
        tied = {x.op.next for x in self._inputs if isinstance(x.op, State)}
        return {name: node for name, node in self._outputs.items() if name not in tied}

    @property
    def stage(self) -> Stage:
        nodes = self.live_nodes
        if not any(node.is_float or node.op.form is Form.QUANTIZER for node in nodes):
            return Stage.INTEGER
        # An integer input, such as raw pixels or tokens, does not make a model a quantized one,
        # and nor does exact arithmetic on it.
        exact = set(self._inputs)
        for node in nodes:
            if node.is_float or node.op.form is Form.QUANTIZER or node.has(Trait.WEIGHTED):
                continue
            if node.op.form is Form.SELECT:
                exact.add(node)
            elif (
                node.variables and exact.issuperset(node.variables) and (node.type.step == 1).all()
            ):
                exact.update([node, *node.inputs])
        if any(not node.is_float and node not in exact for node in nodes):
            return Stage.QUANTIZED
        return Stage.FLOAT

    def __contains__(self, node: Node) -> bool:
        return self._named.get(node.name) is node

    def __getitem__(self, name: str) -> Node:
        if node := self._outputs.get(name) or self._named.get(name):
            return node
        raise GraphError(unknown("value", name, [*self._named, *self._outputs]))

    @property
    def named(self) -> Mapping[str, Node]:
        """Every node by its own name, which in `graph[name]` that of an output can hide."""
        return MappingProxyType(self._named)

    def readers(self, node: Node) -> list[Node]:
        """The nodes that take `node` as an operand."""
        return list(self._edges.successors(node))

    def is_output(self, node: Node) -> bool:
        return node in self._outputs.values()

    def sole_reader(self, node: Node) -> Node | None:
        """The one node that reads `node`, unless anything else, an output too, sees it."""
        readers = self._edges.succ[node]
        return next(iter(readers)) if len(readers) == 1 and not self.is_output(node) else None

    def __repr__(self) -> str:
        layers = sum(bool(node.variables) for node in self.live_nodes)
        return f"<graph {self.name!r}: {layers} layers, {self.stage} stage>"

    def _repr_html_(self) -> str:
        layers = [node for node in self.live_nodes if not node.is_constant][:_SHOWN_LAYERS]
        rows = [
            (x.name, x.op.name, ", ".join(y.name for y in x.variables), str(x.type)) for x in layers
        ]
        return html_table(repr(self).strip("<>"), ("layer", "op", "reads", "type"), rows)

    # Building

    def add(
        self,
        op: Op,
        *inputs: Node,
        name: str | None = None,
        dtype: DType | None = None,
        step: ArrayLike = 1.0,
        zero: ArrayLike = 0,
    ) -> Node:
        """Apply `op`. `dtype`, `step` and `zero` declare an integer result; a name gets a suffix
        if it is taken."""
        node = Node(self._fresh(name or op.name), op, inputs, TensorType(F32, ()), False)
        _retype(node, None if dtype is None else (dtype, step, zero))
        self._insert(node)
        for recording in self._recordings:
            recording.append(node)
        return node

    @contextmanager
    def recording(self) -> Iterator[list[Node]]:
        """A list that gathers the nodes that are added in this block."""
        added: list[Node] = []
        self._recordings.append(added)
        try:
            yield added
        finally:
            self._recordings.pop()

    @contextmanager
    def parts_of(self, node: Node) -> Iterator[None]:
        """Layers added in this block, unless marked in it, become `PART`s of `node`'s origin."""
        with self.recording() as added:
            yield
        for part in added:
            if not part.is_constant and part.role is Role.LAYER and not part.derived_from:
                self.mark(part, node.origin, Role.PART)

    def add_exact(
        self, op: Op, *inputs: Node, name: str | None = None, step: ArrayLike = 1.0
    ) -> Node:
        """Apply `op` to integers without loss: as `i32` if range analysis allows, else `i64`."""
        node = self.add(op, *inputs, name=name, dtype=I64, step=step)
        if op.working_bounds(node).signed_bits <= 32:
            node.type = replace(node.type, dtype=I32)
        return node

    def input(
        self,
        name: str,
        shape: Shape,
        dtype: DType = F32,
        step: ArrayLike = 1.0,
        zero: ArrayLike = 0,
        range: tuple[float, float] | None = None,
    ) -> Node:
        """Add an input. `shape` is that of one sample."""
        return self.add(Input(shape, range), name=name, dtype=dtype, step=step, zero=zero)

    def constant(
        self,
        stored: ArrayLike,
        name: str = "const",
        dtype: DType = F32,
        step: ArrayLike = 1.0,
        zero: ArrayLike = 0,
    ) -> Node:
        """Add a constant. An integer one is given as it is stored, zero point included."""
        array = np.asarray(stored)
        if not dtype.is_float and array.size:
            fits = dtype.holds(int(array.min()), int(array.max()))
            require(fits, f"constant {name!r} has elements that do not fit {dtype}")
        op = Constant(frozen(array, dtype.storage))
        return self.add(op, name=name, dtype=dtype, step=step, zero=zero)

    def set_outputs(self, outputs: Mapping[str, Node]) -> None:
        self._outputs = dict(outputs)

    # Editing

    def update(
        self,
        node: Node,
        op: Op | None = None,
        inputs: Iterable[Node] | None = None,
        *,
        dtype: DType | None = None,
        step: ArrayLike | None = None,
        zero: ArrayLike | None = None,
    ) -> None:
        """Change what is given of `node`, and remove the operands that this leaves unread."""
        before, old = node.inputs, node.type
        if op and isinstance(node.op, Input) and not isinstance(op, Input):
            self._inputs.remove(node)
        node.op = op or node.op
        if inputs is not None:
            self._connect(node, tuple(inputs))
        step, zero = old.step if step is None else step, old.zero if zero is None else zero
        _retype(node, (dtype or old.dtype, step, zero))
        self._propagate(node)
        self._sweep(before)

    def replace(self, old: Node, new: Node, readers: Iterable[Node] | None = None) -> None:
        """Make the outputs and the `readers` of `old` (by default, all but `new`) take `new`.

        Whatever that leaves unread is removed.
        """
        for reader in self.readers(old) if readers is None else list(readers):
            if reader is not new:
                self._connect(reader, tuple(new if x is old else x for x in reader.inputs))
        for name, output in self._outputs.items():
            if output is old:
                self._outputs[name] = new
        self._propagate(new)
        self._sweep([old])

    def substitute(self, old: Node, new: Node) -> None:
        """Replace `old` with a node that was made for that, and takes its name, origin and role."""
        self.replace(old, new)
        self.rename(new, old.name)
        new.derived_from, new.role = old.derived_from, old.role

    def mark(self, node: Node, origin: str | None = None, role: Role | None = None) -> None:
        """Say which value of the source `node` stands for, or why it is there."""
        node.derived_from = origin or node.derived_from
        node.role = role or node.role

    def rename(self, node: Node, name: str) -> None:
        """Give `node` another name, with a suffix if that is taken."""
        del self._named[node.name]
        node.name = self._fresh(name)
        self._named[node.name] = node

    def remove_dead(self) -> None:
        """Remove every node, inputs apart, that no output depends on."""
        self._sweep(list(self._edges))

    def remove_input(self, node: Node) -> None:
        require(not (self.readers(node) or self.is_output(node)), f"{node} is still read")
        self._inputs.remove(node)
        self._edges.remove_node(node)
        del self._named[node.name]
        self._order = None

    def copy(self) -> Graph:
        """An independent graph with the same names. Arrays are immutable, so they are shared."""
        twin = Graph(self.name)
        twin.meta = dict(self.meta)
        for node in self.nodes:
            twin._insert(replace(node, inputs=tuple(twin._named[x.name] for x in node.inputs)))
        twin.set_outputs({name: twin._named[node.name] for name, node in self._outputs.items()})
        return twin

    def cut(self, names: Iterable[str]) -> Graph:
        """A copy whose outputs are the named values, with the state that they depend on."""
        twin = self.copy()
        outputs = {name: twin[name] for name in names}
        unread = {x: x.op.next for x in twin.inputs if isinstance(x.op, State)}
        while read := [x for x in ancestry(outputs.values()) if x in unread]:
            outputs |= {name: twin.outputs[name] for name in map(unread.pop, read)}
        twin.set_outputs(outputs)
        twin.remove_dead()
        for x in unread:
            twin.remove_input(x)
        return twin

    def _fresh(self, name: str) -> str:
        fresh = name
        while fresh in self._named:
            self._suffixes[name] = self._suffixes.get(name, 0) + 1
            fresh = f"{name}_{self._suffixes[name]}"
        return fresh

    def _insert(self, node: Node) -> None:
        self._edges.add_node(node)
        self._named[node.name] = node
        if isinstance(node.op, Input):
            self._inputs.append(node)
        inputs, node.inputs = node.inputs, ()
        self._connect(node, inputs)

    def _connect(self, node: Node, inputs: tuple[Node, ...]) -> None:
        for operand in inputs:
            if operand not in self:
                raise GraphError(f"{node}: its operand {operand} is not in this graph")
        for position, operand in enumerate(node.inputs):
            self._edges.remove_edge(operand, node, position)
        for position, operand in enumerate(inputs):
            self._edges.add_edge(operand, node, position)
        node.inputs = inputs
        self._order = None

    def _propagate(self, changed: Node) -> None:
        """Bring types up to date downstream, and forget ranges that may no longer hold."""
        pending = self.readers(changed)
        while pending:
            node = pending.pop()
            old, was_constant, had_bounds = node.type, node.is_constant, node.known_bounds
            _retype(node, (old.dtype, old.step, old.zero))
            if had_bounds or node.type != old or node.is_constant != was_constant:
                pending.extend(self.readers(node))

    def _sweep(self, candidates: Iterable[Node]) -> None:
        pending = list(candidates)
        while pending:
            node = pending.pop()
            if node not in self or self._edges.succ[node] or isinstance(node.op, Input):
                continue
            if not self.is_output(node):
                self._edges.remove_node(node)
                del self._named[node.name]
                self._order = None
                pending.extend(node.inputs)


def ancestry(roots: Iterable[Node]) -> tuple[Node, ...]:
    """`roots` in their order, each after whatever it depends on."""
    done: dict[Node, None] = {}
    entered: set[Node] = set()
    for root in roots:
        pending = [root]
        while pending:
            node = pending[-1]
            if node in entered:
                done[pending.pop()] = None
                continue
            entered.add(node)
            for operand in reversed(node.inputs):
                if operand not in done:
                    require(operand not in entered, f"{operand} depends on itself")
                    pending.append(operand)
    return tuple(done)


def _retype(node: Node, declared: tuple[DType, ArrayLike, ArrayLike] | None) -> None:
    """Set the type of `node` from its op's rule and from what was declared for it."""
    try:
        result = node.op.infer(*(operand.type for operand in node.inputs))
        if declared and not declared[0].is_float and node.op.form is not Form.SELECT:
            dtype, step, zero = declared
            result = TensorType(dtype, result.shape, np.asarray(step), np.asarray(zero))
    except GraphError as error:
        raise GraphError(f"{node}: {error}") from None
    node.type, node.known_bounds = result, None
    node.is_constant = not isinstance(node.op, Input) and not node.variables
