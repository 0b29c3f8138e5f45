"""What lasts between calls: variable tensors, and resource variables with their initializer."""

from collections.abc import Mapping, Sequence

from qir import Graph
from qir.errors import ModelError, UnsupportedError
from qir.ir import F32, Array, Shape
from qir.state import tie
from qir_frontends.builder import Builder, Const, Tensor, Value, movement
from qir_frontends.builder.layout import Walk
from qir_frontends.builder.values import BatchLost
from qir_frontends.tflite.file import ModelFile
from qir_frontends.tflite.model import Subgraph, TensorInfo

OPERATORS = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")


def handles(graph: Subgraph) -> dict[TensorInfo | None, str]:
    """The resource variable that each handle stands for."""
    found: dict[TensorInfo | None, str] = {}
    for operator in graph.operators:
        if operator.kind == "VAR_HANDLE":
            path = (operator.options.get(key) for key in ("container", "shared_name"))
            found[operator.outputs[0]] = "/".join(filter(None, path)) or "variable"
    return found


def initial_values(file: ModelFile, main: Subgraph) -> dict[str, Const]:
    values = {}
    for call in (operator for operator in main.operators if operator.kind == "CALL_ONCE"):
        graph = file.subgraph(call.options.get("init_subgraph_index", 0))
        names, known = handles(graph), dict[TensorInfo | None, Const]()
        for operator in (each for each in graph.operators if each.kind != "VAR_HANDLE"):
            operator.check_understood()
            x = operator.inputs[-1] if operator.inputs else None
            value = x.constant() if x and x.is_constant else known.get(x)
            if value and operator.kind == "DEQUANTIZE":
                known[operator.outputs[0]] = Const(value.array)
            elif value and operator.kind == "ASSIGN_VARIABLE" and operator.inputs[0] in names:
                values[names[operator.inputs[0]]] = value
            else:
                raise UnsupportedError(
                    f"its variables start from a {operator.kind}, not a constant"
                )
    return values


class Variables:
    """A variable that is read before it is written becomes an input, tied to its last value."""

    def __init__(self, b: Builder, inputs: Sequence[Tensor], initial: Mapping[str, Const]) -> None:
        self._b, self._inputs, self.initial = b, inputs, initial
        self._first: dict[str, Tensor] = {}
        self._current: dict[str, Value] = {}

    def read(self, name: str, like: TensorInfo, shape: Shape | None = None) -> Value:
        """The variable, which has the type of `like`, and its shape unless another is given."""
        if name not in self._current:
            if any(x.batch > 1 for x in self._inputs):
                raise BatchLost
            shape = like.shape if shape is None else shape
            drops = shape[:1] == (1,) and any(len(x.node.shape) < x.rank for x in self._inputs)
            scaling = (like.grid.step, like.grid.zero) if like.grid else ()
            node = self._b.graph.input(name, shape[drops:], like.dtype or F32, *scaling)
            axes = tuple(range(len(shape)))
            self._current[name] = self._first[name] = Tensor(node, shape, Walk(()), axes).laid_out(
                node, axes
            )
        return self._current[name]

    def write(self, name: str, value: Value) -> None:
        if (first := self._first.get(name)) and value.shape != first.shape:
            if 0 in value.shape or value.rank == first.rank:
                raise ModelError(f"variable {name!r} changes its shape, from {list(first.shape)}")
            value = movement.reshape(value, first.shape)
        self._current[name] = value

    def outputs(self) -> dict[str, Value]:
        return {f"{x.node.name}.next": self._current[name] for name, x in self._first.items()}

    def tied(self, graph: Graph) -> Graph:
        """`graph`, which has `outputs`, with the variables as its state."""
        names = {x.node.name: name for name, x in self._first.items()}
        initial: dict[str, Array] = {
            own: self.initial[name].array for own, name in names.items() if name in self.initial
        }
        return tie(graph, {own: f"{own}.next" for own in names}, initial) if names else graph
