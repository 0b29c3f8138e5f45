"""The builder: it owns the graph, names its nodes, and moves data only when an op needs that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qir import Trait, ops
from qir.data import constant_for
from qir.errors import ModelError, QirError, UnsupportedError
from qir.integer_forms import Interval, in_integers, interval
from qir.ir import (
    F32,
    MAX_ELEMENTS,
    Array,
    DType,
    Graph,
    Node,
    Op,
    Shape,
    TensorType,
    constant_reals,
)
from qir_frontends.builder.idioms import recognise
from qir_frontends.builder.layout import Walk, inverse, permuted
from qir_frontends.builder.refusals import Refusals
from qir_frontends.builder.samples import separate_samples
from qir_frontends.builder.values import BatchLost, Const, Tensor, Value

# Python or NumPy is the first to notice most operands that are missing or do not fit each other.
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# After these, a value no longer lies as the inputs do.
_SETS_LAYOUT = (
    ops.Transpose | ops.Reshape | ops.Linear | ops.Pool | ops.Scan | ops.MatMul | ops.Embedding
)


@dataclass(frozen=True)
class SourceInput:
    """An input as the source declares it. A first axis of None is a dynamic batch."""

    name: str
    shape: tuple[int | None, ...]
    dtype: DType = F32
    step: ArrayLike = 1.0
    zero: ArrayLike = 0

    def fixed_at(self, value: Array) -> Const:
        """The constant that stands for this input, where the user gives its `value`."""
        shape = tuple(1 if length is None else length for length in self.shape)
        array = constant_for(self.name, value, TensorType(self.dtype, shape))
        return Const(array.astype(bool if self.dtype.bits == 1 else array.dtype), self.name)


class _InputMoved(Exception):
    """An input is better transposed at once than after the ops that were already lowered."""


class Builder:
    """One attempt at lowering a model. `lower` makes it."""

    def __init__(self, name: str, batch: int, input_orders: dict[str, Shape]) -> None:
        self.graph = Graph(name)
        self.refusals = Refusals()
        self.intervals: dict[Node, Interval] = {}
        self.stacks: set[Node] = set()  # concatenations of one layer's results for several images
        self._exact: dict[Node, Node | None] = {}
        self._batch = batch
        self._drops_batch = False
        self._layer = ""
        self._parts: list[Node] = []
        self._input_orders = input_orders
        self._early: dict[Node, frozenset[Node]] = {}  # nodes that still lie as these inputs do
        self._moved: dict[tuple[Node, Walk, Shape], Node] = {}  # so that each is moved once

    @contextmanager
    def layer(self, name: str, kind: str, *, is_result: bool = False) -> Iterator[None]:
        """Name the nodes added inside after a source layer. If that is unsupported, note it and
        carry on, so that every problem is reported at once. `is_result` says that `name` is not
        the layer's but its result's."""
        self._layer, self._parts = name, []
        try:
            with np.errstate(all="ignore"):
                yield
            if self._parts:  # the name itself goes to the part with the weights, or to the last
                weighted = (node for node in self._parts if node.has(Trait.WEIGHTED))
                last = self._parts[-1]
                self.graph.rename(last if is_result else next(weighted, last), name)
                self.refusals.lowered(name, last)
                self._parts = []
            else:
                self.refusals.left_out(name, kind)
        except UnsupportedError as error:
            self.refusals.left_out(name, kind, str(error))
        except (QirError, *_MISFITS) as error:
            self.refusals.report(self.graph)
            raise ModelError(f"{kind} {name!r} is malformed: {error}") from error

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Tell the nodes added inside from the rest of the layer, as one gate of a cell."""
        layer, self._layer = self._layer, f"{self._layer}.{name}".rstrip(".")
        try:
            yield
        finally:
            self._layer = layer

    def nested(self, name: str) -> Builder:
        """A builder for the body of a loop that is part of the current layer."""
        inner = Builder(f"{self._layer}.{name}", 1, {})
        inner._layer = inner.graph.name
        return inner

    def emit(self, op: Op, *inputs: Node, role: str = "", **declared: Any) -> Node:
        """Add a part of the current layer. One with a `role` never takes the layer's own name."""
        node = self.graph.add(op, *inputs, name=f"{self._layer}.{role or op.name}", **declared)
        if not role:
            self._parts.append(node)
        if not isinstance(op, _SETS_LAYOUT):
            sources = [self._early.get(x, frozenset()) for x in node.variables]
            if sources and all(sources):
                self._early[node] = frozenset().union(*sources)
        return node

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Make parts of the current layer of the nodes that are added straight to the graph."""
        with self.graph.recording() as added:
            yield
        for node in filter(self.graph.__contains__, added):
            self.graph.rename(node, f"{self._layer}.{node.name}")
            self._parts += [] if node.is_constant else [node]

    def constant(self, value: Const, role: str = "const") -> Node:
        name = value.name or f"{self._layer}.{role}"
        if value.dtype is None:
            return self.graph.constant(value.stored, name)
        return self.graph.constant(value.stored, name, value.dtype, value.step, value.zero)

    def tensor(self, value: Value) -> Tensor:
        """`value` as a node, for an op that has no rule of its own for constants."""
        if isinstance(value, Tensor):
            return value
        axes = tuple(range(value.rank))
        return Tensor(self.constant(value), value.shape, Walk.over(value.shape, axes), axes)

    def interval(self, value: Value) -> Interval:
        """The least and the greatest that `value` can be."""
        if isinstance(value, Const):
            return float(value.array.min()), float(value.array.max())
        return interval(value.node, self.intervals)

    def exact(self, node: Node) -> Node | None:
        """`node` in integer ops, if it follows exactly from integer inputs."""
        return in_integers(self.graph, node, self._exact)

    def folded(self, value: Value) -> Value:
        """`value` as a constant, if it depends on no input."""
        if isinstance(value, Const) or not value.node.is_constant:
            return value
        return Const(constant_reals(self.shaped(value, value.shape), np.float32))

    def shaped(self, x: Tensor, shape: Shape) -> Node:
        """A node of `shape` that holds the elements of one sample of `x` in their source order."""
        node, key = x.node, (x.node, x.walk, shape)
        if key not in self._moved:
            if not x.walk.is_straight:
                stored, order = x.walk.as_transpose(node.shape, shape)
                if stored == node.shape:
                    self._move_inputs(node, order)
                node = self.emit(ops.Transpose(order), self.reshaped(node, stored), role="layout")
            self._moved[key] = self.reshaped(node, shape)
        return self._moved[key]

    def reshaped(self, node: Node, shape: Shape) -> Node:
        if isinstance(node.op, ops.Reshape) and node.shape != shape:
            node = node.inputs[0]
        return node if node.shape == shape else self.emit(ops.Reshape(shape), node, role="shape")

    def transposed(self, x: Tensor, order: Shape) -> Tensor:
        if x.batch > 1 and order[0]:
            raise BatchLost
        walk = x.walk.transposed(x.sample_shape, order)
        if walk is None:
            x = x.holding(self.shaped(x, x.sample_shape))
            walk = Walk.over(x.sample_shape, order)
        layout = permuted(inverse(order), x.layout)
        dynamic = x.dynamic and order[0] == 0
        return replace(x, shape=permuted(x.shape, order), walk=walk, layout=layout, dynamic=dynamic)

    def arranged(self, x: Tensor, layout: Shape, least_rank: int = 0) -> Node:
        """A node with the axes of `x` in the order `layout`, counted from the last: leading axes
        of length one may come or go, but `least_rank` axes remain."""
        moved = self.transposed(x, layout)
        shape, stored = moved.sample_shape, x.node.shape
        if moved.walk.is_straight and len(stored) >= least_rank and _core(stored) == _core(shape):
            return x.node
        if shape[:1] == (1,) and len(shape) > least_rank:
            shape = shape[1:]
        return self.shaped(moved, (1,) * (least_rank - len(shape)) + shape)

    def arranged_constant(self, value: Const, layout: Shape) -> Node:
        """A constant with its axes in the order `layout`, less the leading ones of length one."""
        moved = value.moved(lambda array: array.transpose(layout))
        return self.constant(moved.moved(lambda array: array.reshape(_core(array.shape))))

    def _move_inputs(self, node: Node, order: Shape) -> None:
        """Start again with the transpose on the inputs, so that preprocessing comes after it."""
        sources = self._early.get(node, frozenset())
        if node in sources:
            return
        fresh = [x for x in sources if x.name not in self._input_orders]
        if orders := {x.name: order for x in fresh if len(x.shape) == len(order)}:
            self._input_orders.update(orders)
            raise _InputMoved

    def input(self, source: SourceInput) -> Tensor:
        shape = tuple(1 if length is None else length for length in source.shape)
        if math.prod(shape) > MAX_ELEMENTS:
            raise ModelError(f"input {source.name!r} is past the limit of {MAX_ELEMENTS} elements")
        dynamic = source.shape[:1] == (None,)
        drops = dynamic or (len(shape) > 1 and shape[0] == self._batch)
        self._drops_batch |= drops
        node = self.graph.input(source.name, shape[drops:], source.dtype, source.step, source.zero)
        layout = tuple(range(len(shape)))
        if order := self._input_orders.get(source.name):
            node = self.graph.add(ops.Transpose(order), node, name=f"{source.name}.layout")
            layout = (*layout[:drops], *(axis + drops for axis in order))
        else:
            self._early[node] = frozenset([node])
        return Tensor(node, shape, Walk(()), layout, self._batch, dynamic).laid_out(node, layout)

    def _output(self, name: str, value: Value) -> Node:
        self._layer = name
        if 0 in value.shape:
            raise UnsupportedError(f"output {name!r} is empty")
        x = self.tensor(value)
        if self._batch > 1 and (x.batch, *x.shape[:1]) != (self._batch, self._batch):
            raise BatchLost
        return self.shaped(x, self.without_batch(x))

    def without_batch(self, x: Tensor) -> Shape:
        """The shape of `x` as users see it, who count no batch axis."""
        shape = x.sample_shape
        return shape[1:] if self._drops_batch and shape[:1] == (1,) else shape

    def finish(self, outputs: Mapping[str, Value | None]) -> Graph:
        self.refusals.report(self.graph)
        self._early.clear()
        self.graph.set_outputs({k: self._output(k, x) for k, x in outputs.items() if x is not None})
        self.graph.remove_dead()
        return self.graph


def _core(shape: Shape) -> Shape:
    """`shape` without its leading axes of length one."""
    return next((shape[i:] for i, length in enumerate(shape) if length > 1), ())


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except QirError as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
        raise kind(f"{source}: {error}") from error.__cause__


Body = Callable[[Builder, list[Tensor]], Mapping[str, Value | None]]


def lower(name: str, inputs: Sequence[SourceInput], body: Body) -> Graph:
    """The graph that `body` builds from the inputs. It returns the outputs by name, and may be
    called again when an early guess about the batch or a layout proves wrong."""
    firsts = {x.shape[0] if len(x.shape) > 1 else 1 for x in inputs}
    batch = declared = (firsts.pop() or 1) if len(firsts) == 1 else 1
    orders: dict[str, Shape] = {}
    while True:
        builder = Builder(name, batch, orders)
        try:
            graph = builder.finish(body(builder, [builder.input(x) for x in inputs]))
            break
        except BatchLost:
            batch, orders = 1, {}
        except _InputMoved:
            pass
    if batch != declared:
        graph = separate_samples(graph, declared, builder.stacks) or graph
    with np.errstate(all="ignore"):
        recognise(graph)
    return graph


def flattened(b: Builder, x: Tensor, features: Const) -> tuple[Node, Const]:
    """`x` as a vector in the order in which it lies, and the last axis of `features` to match."""
    size = math.prod(x.sample_shape)
    if not x.walk.is_straight:
        order = x.walk.stored(np.arange(size), (size,))
        features = features.moved(lambda array: array.take(order, -1))
    return b.reshaped(x.node, (size,)), features
