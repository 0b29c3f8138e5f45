"""Walk an ONNX graph, and hand each node to its rule."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, helper

import qir_frontends.onnx.ops  # noqa: F401  (fills the table)
from qir.errors import ModelError, QirError, UnsupportedError, unknown
from qir.ir import BIPOLAR, F32, DType, Graph
from qir.plugins.components import LoadOptions
from qir_frontends.builder import Builder, Const, SourceInput, Tensor, Value, lower
from qir_frontends.onnx.files import INTEGER_TYPES, check_numeric, read_model, read_tensor
from qir_frontends.onnx.table import Site, find_rule

_FINN_TYPES = {"BIPOLAR": BIPOLAR, "BINARY": DType("u", 1), "TERNARY": DType("i", 2)}


def import_file(path: Path, options: LoadOptions) -> Graph:
    try:
        return Importer(read_model(path), path, options).run()
    except QirError as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
        raise kind(f"{path}: {error}") from error.__cause__


def layer_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


class Importer:
    def __init__(self, model: onnx.ModelProto, path: Path, options: LoadOptions) -> None:
        self.model, self.path, self.options = model, path, options
        graph = model.graph
        versions = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
        self.opset = versions.get("ai.onnx", onnx.defs.onnx_opset_version())
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.constants: dict[str, Const] = {}
        self.declared = {x.name: x for x in graph.input if x.name not in self.initializers}
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self.outputs = self._outputs()
        self.nodes = self._needed_nodes()

    def run(self) -> Graph:
        read = {name for node in self.nodes for name in node.input} | {*self.outputs.values()}
        inputs = [
            x for name, x in self.declared.items() if name in read or not self.options.outputs
        ]
        if not inputs:
            raise ModelError("its outputs depend on no input")
        self._check_dims(inputs)
        sources = [self._input(x) for x in inputs]
        return lower(self.path.stem, sources, lambda b, xs: self._body(b, sources, xs))

    def _outputs(self) -> dict[str, str]:
        """The value behind each output. A cut may name a value, or the node that makes it."""
        graph = self.model.graph
        values = {layer_name(node): node.output[0] for node in graph.node if node.output}
        values |= {name: name for name in (*self.producers, *self.declared, *self.initializers)}
        names = self.options.outputs or [output.name for output in graph.output]
        for name in names:
            if name not in values:
                raise ModelError(unknown("value", str(name), map(str, values)))
        return {str(name): values[name] for name in names}

    def _needed_nodes(self) -> list[onnx.NodeProto]:
        """The nodes that the outputs depend on, operands first and otherwise in the file's order."""
        needed, pending = set(), list(self.outputs.values())
        while pending:
            if (name := pending.pop()) not in needed and name in self.producers:
                needed.add(name)
                pending.extend(self.producers[name].input)
        known, entered, order = {"", *self.declared, *self.initializers}, set(), []
        for root in self.model.graph.node:
            stack = [name for name in root.output if name in needed]
            while stack:
                if (name := stack[-1]) in known:
                    stack.pop()
                    continue
                if name not in self.producers:
                    raise ModelError(f"nothing defines the value {name!r}; export the model again")
                node = self.producers[name]
                if not (missing := [x for x in node.input if x not in known]):
                    known.update(node.output)
                    order.append(node)
                elif name in entered:
                    raise ModelError(f"the value {name!r} depends on itself")
                entered.add(name)
                stack.extend(missing)
        self.needed = needed
        return order

    def _check_dims(self, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        names = {
            self._dim_name(x, axis)
            for x in inputs
            for axis, dim in enumerate(x.type.tensor_type.shape.dim)
            if dim.dim_value <= 0
        }
        for name in self.options.dims:
            if name not in names:
                raise ModelError(unknown("dynamic dimension", name, names))

    @staticmethod
    def _dim_name(source: onnx.ValueInfoProto, axis: int) -> str:
        return str(source.type.tensor_type.shape.dim[axis].dim_param or f"{source.name}.{axis}")

    def _input(self, source: onnx.ValueInfoProto) -> SourceInput:
        kind = source.type.tensor_type
        if not kind.HasField("shape"):
            raise UnsupportedError(f"input {source.name!r} is no tensor of a known rank")
        try:
            check_numeric(kind.elem_type)
        except UnsupportedError as error:
            raise UnsupportedError(f"input {source.name!r}: {error}") from None
        names = [self._dim_name(source, axis) for axis in range(len(kind.shape.dim))]
        shape = tuple(
            dim.dim_value if dim.dim_value > 0 else self.options.dims.get(name)
            for dim, name in zip(kind.shape.dim, names, strict=True)
        )
        if free := [name for name, n in zip(names[1:], shape[1:], strict=True) if n is None]:
            example = ",".join(f"{name}=SIZE" for name in dict.fromkeys(free))
            raise ModelError(f"input {source.name!r} has dynamic sizes; fix them: --dims {example}")
        return SourceInput(str(source.name), shape, self._input_type(source))

    def _input_type(self, source: onnx.ValueInfoProto) -> DType:
        """QONNX holds integers in floats, and says so in an annotation."""
        notes = [
            entry.value
            for annotation in self.model.graph.quantization_annotation
            for entry in annotation.quant_parameter_tensor_names
            if annotation.tensor_name == source.name and entry.key == "finn_datatype"
        ]
        if found := re.fullmatch(r"(U?)INT([1-9]|[12][0-9]|3[0-2])", note := "".join(notes)):
            return DType.integer(int(found[2]), signed=not found[1])
        return _FINN_TYPES.get(note) or INTEGER_TYPES.get(source.type.tensor_type.elem_type, F32)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return read_tensor(value, self.path.parent)
        return value.decode() if isinstance(value, bytes) else value

    def _value(self, name: str, values: Mapping[str, Value]) -> Value | None:
        if name in self.initializers and name not in self.constants:
            try:
                array = read_tensor(self.initializers[name], self.path.parent)
            except (ModelError, ValueError) as error:
                raise ModelError(f"tensor {name!r}: {error}") from None
            self.constants[name] = Const(array, str(name))
        return values.get(name) or self.constants.get(name)

    def _body(
        self, b: Builder, sources: list[SourceInput], inputs: list[Tensor]
    ) -> dict[str, Value | None]:
        values: dict[str, Value] = {s.name: x for s, x in zip(sources, inputs, strict=True)}
        for node in self.nodes:
            with b.layer(layer_name(node), node.op_type):
                self._lower(b, node, values)
        return {name: self._value(value, values) for name, value in self.outputs.items()}

    def _lower(self, b: Builder, node: onnx.NodeProto, values: dict[str, Value]) -> None:
        rule = find_rule(node.domain, node.op_type)
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        rule.check(attributes)
        operands = [self._value(name, values) for name in node.input]
        if any(name and x is None for name, x in zip(node.input, operands, strict=True)):
            return  # it follows an unsupported node
        site = Site(b, self.opset, len(node.output), ())
        result = rule.function(site, *operands, **attributes)
        results = result if isinstance(result, Sequence) else [result]
        if extra := [name for name in node.output[len(results) :] if name in self.needed]:
            raise UnsupportedError(f"its output {extra[0]!r} is not covered")
        for name, value in zip(node.output, map(b.folded, results), strict=False):
            unnamed = isinstance(value, Const) and not value.name
            values[name] = replace(value, name=str(name)) if unnamed else value  # type: ignore[call-arg]
