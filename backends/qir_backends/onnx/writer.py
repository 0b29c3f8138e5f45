"""The walk over a graph that every form of export shares.

The IR keeps channels last and ONNX wants them first. So each tensor is written with its axes in
whatever order suits the op that makes it, and is transposed only when a reader needs another.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from qir.errors import UnsupportedError
from qir.ir import Array, Graph, Node, Shape, constant_values, decompose
from qir.preprocessing import Preprocessing
from qir_backends.onnx.model import Model, f32, ints

Order: TypeAlias = tuple[int, ...]  # for each ONNX axis after the batch, the IR axis that it is


class Held(Enum):
    """What the elements of an ONNX tensor are."""

    REAL = auto()  # float32 reals
    WHOLE = auto()  # values, as float32
    INT = auto()  # values, as int64

    @property
    def dtype(self) -> DTypeLike:
        return np.int64 if self is Held.INT else np.float32


@dataclass(frozen=True)
class Value:
    """An ONNX tensor that holds a node's result."""

    name: str
    order: Order
    held: Held = Held.REAL


Arrange: TypeAlias = Callable[[Array], Array]  # only reshapes and transposes


def channels_last(node: Node) -> Order:
    return tuple(range(len(node.shape)))


def channels_first(node: Node) -> Order:
    axes = channels_last(node)
    return axes[-1:] + axes[:-1]


def laid_out(array: ArrayLike, order: Order, dtype: DTypeLike | None = None) -> Array:
    """An array that broadcasts to a sample, made to broadcast to a batch with axes in `order`."""
    array = np.asarray(array, dtype)
    if array.size == 1:
        return array.reshape(())
    return array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order)[None]


def arranged(array: ArrayLike, constant: Node, arrange: Arrange) -> Array:
    """A step or zero point of `constant`, rearranged as its elements are."""
    array = np.asarray(array)
    if array.size == 1:
        return array.reshape(())
    return arrange(array.reshape((1,) * (len(constant.shape) - array.ndim) + array.shape))


def _can_write(node: Node) -> bool:
    return node.is_constant or bool(node.op.lowering("onnx"))


def natural(node: Node) -> Held:
    return Held.REAL if node.is_float else Held.INT


class Writer:
    """Writes one graph in the exact form: standard ops that compute what the NumPy backend does.

    It is the `out` of every function that `qir.lowers` an op to "onnx". The operands are nodes.
    Such a function returns the name of a tensor in the IR's layout, or else a `Value`.
    """

    batch: ClassVar[int | str] = "batch"
    has_gemm: ClassVar[bool] = True

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.copy()
        if stuck := decompose(self.graph, _can_write):
            raise UnsupportedError(
                f"ONNX has no form for {', '.join(map(str, stuck))}: "
                "give the op a `decompose` method, or a function that `qir.lowers` it to 'onnx'"
            )
        self.graph = self.prepared(self.graph)
        self.model = Model(graph.name, [*graph.outputs, *(x.name for x in graph.inputs)])
        self.values: dict[Node, Value] = {}
        self._views: dict[tuple[Node, Order, Held], str] = {}

    def prepared(self, graph: Graph) -> Graph:
        """The graph that a form really writes."""
        return graph

    def write(self) -> onnx.ModelProto:
        for node in self.graph.live_nodes:
            if not node.is_constant:
                self.model.scope = node.name
                self.values[node] = self.layer(node)
        onnx.helper.set_model_props(
            self.model.proto, Preprocessing.recorded(self.graph).properties()
        )
        outputs = {}
        for name, node in self.graph.outputs.items():
            self.model.scope = name
            outputs[name] = (self.read_batch(node, channels_last(node)), node.shape)
        return self.model.finish({x.name: x.shape for x in self.graph.inputs}, outputs, self.batch)

    def layer(self, node: Node) -> Value:
        lowering, self._held = node.op.lowering("onnx"), natural(node)
        assert lowering
        y = lowering(node, self, *node.inputs)
        value = y if isinstance(y, Value) else Value(y, channels_last(node), self._held)
        self.model.name_layer(value.name)
        return value

    def emit(self, op_type: str, *operands: Node | str | Array, **attributes: Any) -> str:
        """Add an ONNX node, and give its result's name. An operand that is a node is a batch in
        the IR's layout: of reals for a float layer, and of int64 values for an integer one."""
        tensors = (self.batch_of(x) if isinstance(x, Node) else x for x in operands)
        return self.model.emit(op_type, *tensors, **attributes)

    def batch_of(self, x: Node) -> str:
        return self.read_batch(x, channels_last(x), Held.REAL if x.is_float else self._held)

    def order_for(self, node: Node) -> Order:
        """The order of axes in which an elementwise `node` needs the least transposing."""
        fitting = [x for x in node.variables if len(x.shape) == len(node.shape)]
        largest = max(fitting, key=lambda x: x.type.size, default=None)
        return self.values[largest].order if largest else channels_last(node)

    def read(self, node: Node, order: Order, held: Held = Held.REAL) -> str:
        """A tensor that broadcasts as `node` does, with the axes in `order`, which may be more."""
        key = (node, order, held)
        if key not in self._views:
            if node.is_constant:
                self._views[key] = self.constant(node, lambda a: laid_out(a, order), held)
            elif held is not self.values[node].held:
                own = self.read(node, order, self.values[node].held)
                self._views[key] = self.converted(node, own, order, held)
            else:
                self._views[key] = self._transposed(node, order)
        return self._views[key]

    def read_batch(self, node: Node, order: Order, held: Held = Held.REAL) -> str:
        """As `read`, but a constant is repeated for each sample."""
        x = self.read(node, order, held)
        if not node.is_constant:
            return x
        samples = self.model.emit("Shape", self.graph.inputs[0].name, end=1)
        shape = self.model.emit("Concat", samples, ints(*(node.shape[i] for i in order)), axis=0)
        return self.model.emit("Expand", x, shape)

    def constant(self, node: Node, arrange: Arrange, held: Held = Held.REAL) -> str:
        """A constant node, with its axes as its reader wants them."""
        values = np.asarray(constant_values(node))
        values = node.type.real(values) if held is Held.REAL else values
        return self.model.constant(arrange(np.asarray(values)), held.dtype)

    def moved(self, node: Node, x: str) -> str:
        """`x` holds the elements of `node`, just moved. A form may restate their type here."""
        return x

    def _transposed(self, node: Node, order: Order) -> str:
        value, extra = self.values[node], len(order) - len(node.shape)
        if value.order == order:
            return value.name
        shape: Shape = (1,) * extra + node.shape
        have = (*range(extra), *(axis + extra for axis in value.order))
        if [i for i in have if shape[i] > 1] == [i for i in order if shape[i] > 1]:
            x = self.model.reshape(value.name, tuple(shape[i] for i in order))
        else:
            x = (
                self.model.emit("Unsqueeze", value.name, ints(*range(1, extra + 1)))
                if extra
                else ""
            )
            perm = [0, *(have.index(axis) + 1 for axis in order)]
            x = self.model.emit("Transpose", x or value.name, perm=perm)
        return self.moved(node, x)

    def converted(self, node: Node, x: str, order: Order, held: Held) -> str:
        """`x`, which is held as `node` first was, held another way."""
        model, own = self.model, self.values[node].held
        if own is held:
            return x
        step = laid_out(f32(node.type.step), order)
        if own is Held.REAL:
            x = model.emit("Round", model.emit("Div", x, step))
        if Held.INT in (own, held):
            x = model.cast(x, held.dtype)
        return model.emit("Mul", x, step) if held is Held.REAL and (step != 1).any() else x
