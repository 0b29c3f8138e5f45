"""Walk an ONNX graph, and hand each node to its rule."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

import qir_frontends.onnx.ops  # noqa: F401  (fills the table)
from qir import LoadOptions, SourceOp, ops
from qir.data import check_inputs, note_constants
from qir.errors import ModelError, UnsupportedError, unknown
from qir.ir import I64, DType, Graph
from qir.preprocessing import Preprocessing
from qir_frontends.builder import (
    Builder,
    Const,
    Tensor,
    Value,
    codes,
    lower,
    movement,
    naming,
    overflow,
    plugged,
)
from qir_frontends.onnx.constants import can_evaluate, evaluate
from qir_frontends.onnx.files import (
    INTEGER_TYPES,
    check_fields,
    read_attribute,
    read_model,
    read_tensor,
    standard_opset,
)
from qir_frontends.onnx.inputs import source_inputs
from qir_frontends.onnx.schedule import schedule
from qir_frontends.onnx.table import STANDARD, Site, find_rule

_TRUTHS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
# The ops whose integer results can leave their type.
_WRAPPING = {
    *("Abs", "Add", "CumSum", "Div", "Einsum", "Gemm", "MatMul", "Mul", "Neg", "Pow", "Sub"),
    *("ReduceL1", "ReduceSum", "ReduceSumSquare"),
}
# The operand whose type the result has, where that is not the first.
_TYPED_BY = {"Where": 1, "CastLike": 1, "OneHot": 2}
_MAX_UNROLLED_NODES = 100_000
_BIT = DType("u", 1)

_Typed = tuple[Value, DType | None]  # a value, and its integer type if it has one


def import_file(path: Path, options: LoadOptions) -> Graph:
    with naming(path):
        model = read_model(path, options.source_ops)
        graph = model.graph
        constants = _initializers(graph)
        declared = {x.name: x for x in graph.input if x.name not in constants}
        outputs = _outputs(graph, options.outputs)
        nodes, needed = schedule(graph, {*constants, *declared}, outputs.values())
        used = [x for name, x in declared.items() if name in needed or not options.outputs]
        check_inputs(options.constants, declared)
        sources = source_inputs(used, options.dims)
        fixed = {
            x.name: x.fixed_at(options.constants[x.name])
            for x in sources
            if x.name in options.constants
        }
        if len(fixed) == len(used):
            raise ModelError("its outputs depend on no input")

        def body(b: Builder, inputs: list[Tensor]) -> dict[str, Value | None]:
            walker, given = _Walker(b, model, path.parent, needed, options.source_ops), iter(inputs)
            for source in sources:
                dtype = None if source.dtype.is_float else source.dtype
                walker.define(source.name, fixed.get(source.name) or next(given), dtype)
            walker.walk(nodes)
            values = {name: walker.value(value) for name, value in outputs.items()}
            return {name: x and codes.as_numbers(b, x) for name, x in values.items()}

        result = lower(path.stem, [x for x in sources if x.name not in fixed], body)
        note_constants(result, options.constants)
        Preprocessing.from_properties({p.key: p.value for p in model.metadata_props}).record(result)
        return result


def _initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {tensor.name: tensor for tensor in graph.initializer} | sparse


def _layer_name(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def _outputs(graph: GraphProto, cuts: Sequence[str]) -> dict[str, str]:
    """The value behind each output. A cut may name a value, or the node that makes it."""
    values = {_layer_name(node): node.output[0] for node in graph.node if node.output}
    values |= {name: name for node in graph.node for name in node.output}
    values |= {x.name: x.name for x in (*graph.input, *graph.initializer)}
    names = cuts or [output.name for output in graph.output]
    for name in names:
        if not name or name not in values:
            raise ModelError(unknown("value", str(name), map(str, values)))
    return {str(name): values[name] for name in names}


def _known(value: Value) -> int:
    """The number that steers a branch or a loop."""
    if isinstance(value, Tensor):
        raise UnsupportedError(
            "its condition or count depends on the data, and a program does the same work for "
            "every input; if a setting decides it, fix that input with --constants"
        )
    return int(value.array.item())


class _Walker:
    def __init__(
        self,
        b: Builder,
        model: ModelProto,
        folder: Path,
        needed: set[str],
        source_ops: Mapping[str, type[SourceOp]],
    ) -> None:
        self._b, self._folder, self._needed, self._source_ops = b, folder, needed, source_ops
        self._opset, self._initializers = standard_opset(model), _initializers(model.graph)
        self._unrolled = 0  # how many nodes loops have repeated
        self._values: dict[str, Value] = {}
        self._types: dict[str, DType | None] = {}  # None for floats

    def define(self, name: str, value: Value, dtype: DType | None) -> None:
        if isinstance(value, Const) and not value.name:
            value = replace(value, name=str(name))
        self._values[name], self._types[name] = value, dtype

    def value(self, name: str) -> Value | None:
        """The value of that name, unless an unsupported node comes before it."""
        if name not in self._values and (tensor := self._initializers.get(name)):
            try:
                array = read_tensor(tensor, self._folder)
            except (ModelError, ValueError) as error:
                raise ModelError(f"tensor {name!r}: {error}") from None
            stored = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
            self.define(name, Const(array), INTEGER_TYPES.get(stored.data_type))
        return self._values.get(name)

    def walk(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            with self._b.layer(_layer_name(node), str(node.op_type)):
                check_fields(node)
                attributes = {x.name: read_attribute(x, self._folder) for x in node.attribute}
                standard = node.domain in ("", "ai.onnx")
                if standard and node.op_type == "If":
                    self._branch(node, **attributes)
                elif standard and node.op_type == "Loop":
                    self._loop(node, **attributes)
                else:
                    self._lower(node, attributes)

    def _enter(self, graph: GraphProto, arguments: Sequence[_Typed] = ()) -> list[_Typed] | None:
        """The results of a subgraph, unless it holds an unsupported node."""
        self._initializers |= _initializers(graph)
        for stale in _initializers(graph):  # another subgraph may have used the name
            self._values.pop(stale, None)
        for parameter, argument in zip(graph.input, arguments, strict=True):
            self.define(parameter.name, *argument)
        self.walk(graph.node)
        return self._typed(output.name for output in graph.output)

    def _typed(self, names: Iterable[str]) -> list[_Typed] | None:
        found = [(self.value(name), self._types.get(name)) for name in names]
        known = [(value, dtype) for value, dtype in found if value]
        return known if len(known) == len(found) else None

    def _branch(self, node: NodeProto, then_branch: GraphProto, else_branch: GraphProto) -> None:
        """Take the branch that the condition picks. Exporters guard ops with tests of shapes."""
        if condition := self.value(node.input[0]):
            results = self._enter(then_branch if _known(condition) else else_branch)
            for name, result in zip(node.output, results or (), strict=bool(results)):
                self.define(name, *result)

    def _loop(self, node: NodeProto, body: GraphProto) -> None:
        """Repeat the body as often as its constant count and condition say."""
        if self._typed(filter(None, node.input)) is None:
            return
        limit, condition = (self.value(name) for name in node.input[:2])
        count, carried = _known(limit) if limit else np.inf, self._typed(node.input[2:]) or []
        steps: list[list[_Typed]] = []  # what each pass adds to the stacked outputs
        while len(steps) < count and (not condition or _known(condition)):
            self._unrolled += len(body.node) + 1
            if self._unrolled > _MAX_UNROLLED_NODES:
                raise UnsupportedError(f"it repeats past the limit of {_MAX_UNROLLED_NODES} nodes")
            index, going = Const(np.array(len(steps))), Const(np.array(True))
            results = self._enter(body, [(index, I64), (going, _BIT), *carried])
            if results is None or self._b.refusals.problems:
                return
            condition = results[0][0]
            carried, added = results[1 : 1 + len(carried)], results[1 + len(carried) :]
            steps.append(added)
        for column in zip(*steps, strict=True):
            parts = [movement.unsqueeze(codes.as_numbers(self._b, x), [0]) for x, _ in column]
            carried.append((movement.concat(self._b, parts, 0), column[0][1]))
        for name, result in zip(node.output, carried, strict=True):
            self.define(name, *result)

    def _lower(self, node: NodeProto, attributes: Mapping[str, Any]) -> None:
        operands = {name: self.value(name) for name in node.input if name}
        arrays = {name: x.array for name, x in operands.items() if isinstance(x, Const)}
        source_op = self._source_ops.get(f"{node.domain or STANDARD}::{node.op_type}")
        if source_op and len(arrays) < len(operands):
            if all(operands.values()):
                inputs = [operands.get(name) for name in node.input]
                self._finish(node, plugged.translate(self._b, source_op(), inputs, attributes))
            return
        try:
            self._apply_rule(node, operands, attributes)
        except UnsupportedError:
            if len(arrays) < len(operands) or not can_evaluate(node, self._opset):
                raise
            self._finish(node, evaluate(node, arrays, self._opset))

    def _apply_rule(
        self, node: NodeProto, operands: Mapping[str, Value | None], attributes: Mapping[str, Any]
    ) -> None:
        rule = find_rule(str(node.domain), str(node.op_type))
        rule.check(attributes)
        if not all(operands.values()):
            return  # it follows an unsupported node
        inputs = [operands.get(name) for name in node.input]
        if not rule.keeps_codes:
            inputs = [x and codes.as_numbers(self._b, x) for x in inputs]
        types = [self._types.get(name) for name in node.input]
        site = Site(self._b, self._opset, len(node.output), inputs, types)
        result = rule.function(site, *inputs, **attributes)
        if node.op_type in _WRAPPING and types[0] and isinstance(result, Tensor):
            result = overflow.wrap(self._b, result, types[0])
        self._finish(node, result if isinstance(result, Sequence) else [result])

    def _finish(self, node: NodeProto, results: Sequence[Value]) -> None:
        if extra := [name for name in node.output[len(results) :] if name in self._needed]:
            raise UnsupportedError(f"its output {extra[0]!r} is not covered")
        for name, value in zip(node.output, map(self._b.folded, results), strict=False):
            self.define(name, value, self._result_type(node, value))

    def _result_type(self, node: NodeProto, value: Value) -> DType | None:
        """The integer type that ONNX gives `value`, as far as later nodes can tell it apart."""
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Cast":
            return INTEGER_TYPES.get(attributes["to"].i)
        if node.op_type in ("Constant", "ConstantOfShape") and "value" in attributes:
            return INTEGER_TYPES.get(attributes["value"].t.data_type)
        if isinstance(value, Const):
            kind, bits = value.array.dtype.kind, 8 * value.array.itemsize
            same = self._types.get(next(iter(node.input), ""))
            if kind == "f" or (same and same.storage == value.array.dtype):
                return None if kind == "f" else same
            return _BIT if kind == "b" else DType.integer(bits, signed=kind == "i")
        if value.coded:
            return value.node.type.dtype
        if isinstance(value.node.op, ops.ArgTopK) or node.op_type in ("ArgMax", "ArgMin"):
            return I64
        if node.op_type in _TRUTHS:
            return _BIT
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            return DType("i", 32)
        if node.op_type in ("DequantizeLinear", "QGemm"):
            return None
        return self._types.get(node.input[_TYPED_BY.get(node.op_type, 0)])
