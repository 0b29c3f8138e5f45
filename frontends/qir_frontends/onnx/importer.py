"""Walk an ONNX graph, and hand each node to its rule."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import qir_frontends.onnx.ops  # noqa: F401  (fills the table)
from qir.errors import ModelError, UnsupportedError, unknown
from qir.ir import DType, Graph
from qir.plugins.components import LoadOptions
from qir.preprocessing import Preprocessing
from qir_frontends.builder import Builder, Const, Tensor, Value, codes, lower, naming
from qir_frontends.builder.values import fixed
from qir_frontends.onnx.constants import CONSTANT_ONLY, evaluate
from qir_frontends.onnx.files import INTEGER_TYPES, read_model, read_tensor
from qir_frontends.onnx.inputs import source_inputs
from qir_frontends.onnx.schedule import schedule
from qir_frontends.onnx.schema import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    attribute_value,
)
from qir_frontends.onnx.table import Site, find_rule

_TRUTHS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}


def import_file(path: Path, options: LoadOptions) -> Graph:
    with naming(path):
        model = read_model(path)
        graph = model.graph
        constants = {tensor.name for tensor in graph.initializer}
        declared = {x.name: x for x in graph.input if x.name not in constants}
        outputs = _outputs(graph, options.outputs)
        nodes, needed = schedule(graph, {*constants, *declared}, outputs.values())
        used = [x for name, x in declared.items() if name in needed or not options.outputs]
        if not used:
            raise ModelError("its outputs depend on no input")

        def body(b: Builder, inputs: list[Tensor]) -> dict[str, Value | None]:
            walker = _Walker(b, model, path.parent, needed)
            for source, x in zip(used, inputs, strict=True):
                walker.define(source.name, x, INTEGER_TYPES.get(source.type.tensor_type.elem_type))
            walker.walk(nodes)
            values = {name: walker.value(value) for name, value in outputs.items()}
            return {name: x and codes.as_numbers(b, x) for name, x in values.items()}

        result = lower(path.stem, source_inputs(used, options.dims), body)
        Preprocessing.from_properties({p.key: p.value for p in model.metadata_props}).record(result)
        return result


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


class _Walker:
    def __init__(self, b: Builder, model: ModelProto, folder: Path, needed: set[str]) -> None:
        self._b, self._folder, self._needed = b, folder, needed
        versions = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
        self._opset = versions.get("ai.onnx", sys.maxsize)
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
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
            self.define(name, Const(array), INTEGER_TYPES.get(tensor.data_type))
        return self._values.get(name)

    def walk(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            with self._b.layer(_layer_name(node), str(node.op_type)):
                if node.op_type == "If":
                    self._branch(node)
                else:
                    self._lower(node)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = attribute_value(attribute)
        return read_tensor(value, self._folder) if isinstance(value, TensorProto) else value

    def _branch(self, node: NodeProto) -> None:
        """Exporters guard an op with an `If` on a shape, which is known here."""
        if not (condition := self.value(node.input[0])):
            return
        name = "then_branch" if fixed(condition, "condition").array.all() else "else_branch"
        branch = {attribute.name: attribute.g for attribute in node.attribute}[name]
        self._initializers.update((tensor.name, tensor) for tensor in branch.initializer)
        self.walk(branch.node)
        for outer, inner in zip(node.output, branch.output, strict=True):
            if value := self.value(inner.name):
                self.define(outer, value, self._types[inner.name])

    def _lower(self, node: NodeProto) -> None:
        operands = {name: self.value(name) for name in node.input if name}
        arrays = {name: x.array for name, x in operands.items() if isinstance(x, Const)}
        if node.op_type in CONSTANT_ONLY and len(arrays) == len(operands):
            return self._finish(node, evaluate(node, arrays, self._opset))
        rule = find_rule(str(node.domain), str(node.op_type))
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        rule.check(attributes)
        if not all(operands.values()):
            return None
        inputs = [operands.get(name) for name in node.input]
        if not rule.keeps_codes:
            inputs = [x and codes.as_numbers(self._b, x) for x in inputs]
        types = [self._types.get(name) for name in node.input]
        site = Site(self._b, self._opset, len(node.output), inputs, types)
        result = rule.function(site, *inputs, **attributes)
        return self._finish(node, result if isinstance(result, Sequence) else [result])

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
            return DType("u", 1) if kind == "b" else DType.integer(bits, signed=kind == "i")
        if value.coded:
            return value.node.type.dtype
        if node.op_type in _TRUTHS:
            return DType("u", 1)
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            return DType("i", 32)
        if node.op_type in ("DequantizeLinear", "QGemm"):
            return None
        return self._types.get(node.input[node.op_type in ("Where", "CastLike")])
