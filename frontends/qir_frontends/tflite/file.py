"""The flatbuffer, read into plain objects."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from qir.errors import ModelError, UnsupportedError
from qir.integer_forms import Grid
from qir.ir import Array, DType, Shape
from qir.ir.types import MAX_RANK
from qir_frontends.builder import Const


def _names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if isinstance(number, int)}


_TYPE_NAMES = _names(tflite.TensorType)
_OPERATOR_NAMES = _names(tflite.BuiltinOperator)
_OPTION_CLASSES = _names(tflite.BuiltinOptions)
_FLOAT_TYPES = ("FLOAT16", "FLOAT32", "FLOAT64")
_INTEGER_TYPES = {
    f"{'U' * (not signed)}INT{bits}": DType.integer(bits, signed=signed)
    for bits, signed in ((4, True), (8, True), (8, False), (16, True), (32, True), (64, True))
}


@contextmanager
def _reading() -> Iterator[None]:
    """A flatbuffer has no checks of its own: damage shows as a read outside the file."""
    try:
        yield
    except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise ModelError("it is damaged or cut short; convert or copy it again") from None


@dataclass(frozen=True, eq=False)
class TensorInfo:
    name: str
    shape: Shape
    kind: str  # the schema's name for its type
    data: Array  # a constant's bytes
    scales: Array
    zeros: Array
    axis: int  # that several scales lie along
    is_sparse: bool
    is_state: bool

    @property
    def dtype(self) -> DType | None:
        """None for floats."""
        if self.kind not in (*_FLOAT_TYPES, *_INTEGER_TYPES):
            raise UnsupportedError(f"tensors of type {self.kind} are not covered")
        return _INTEGER_TYPES.get(self.kind)

    @property
    def grid(self) -> Grid | None:
        """What its integers mean, if it is quantized."""
        if not (self.dtype and self.scales.size):
            return None
        step, zero = self.scales.astype(np.float64), self.zeros if self.zeros.size else np.zeros(1)
        if self.data.size:  # a filter of zeros may have a scale of 0
            step = np.where(step == 0, np.finfo(np.float32).tiny, step)
        if not (np.isfinite(step) & (step > 0)).all():
            raise ModelError(f"tensor {self.name!r} has a scale that is not a positive number")
        if not self.dtype.holds(int(zero.min()), int(zero.max())):
            raise ModelError(f"tensor {self.name!r} has a zero point outside {self.dtype}")
        if step.size > 1 and not self.data.size:
            raise UnsupportedError("only constants may have a scale for each channel")
        # Old converters give a depthwise layer's bias the axis of its weights.
        along = (-1, *(1,) * (len(self.shape) - 1 - self.axis))
        step, zero = (a.reshape(along if a.size > 1 else ()) for a in (step, zero))
        return Grid(self.dtype, step, zero.astype(np.int64), rounding="half_away")

    def constant(self) -> Const:
        if self.is_sparse:
            raise UnsupportedError("sparse weights are not covered")
        size, dtype = math.prod(self.shape), self.dtype
        bits = dtype.bits if dtype else np.dtype(self.kind.lower()).itemsize * 8
        if self.data.size != (size * bits + 7) // 8:
            raise ModelError(f"tensor {self.name!r} has {self.data.size} bytes for {size} elements")
        if bits == 4:
            pairs = self.data.view(np.int8)
            elements = (np.stack([pairs << 4, pairs], -1) >> 4).ravel()[:size]
        else:
            elements = self.data.view(self.kind.lower())
        stored = elements.reshape(self.shape)
        if grid := self.grid:
            return Const(stored, self.name, grid.dtype, grid.step, grid.zero)
        return Const(stored if dtype else stored.astype(np.float32), self.name)


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    inputs: list[TensorInfo | None]
    outputs: list[TensorInfo]
    options: Any

    def option(self, name: str, default: Any = 0) -> Any:
        """A field of its options, by the name of the schema's accessor."""
        with _reading():
            return getattr(self.options, name)() if hasattr(self.options, name) else default


@dataclass(frozen=True)
class ModelFile:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: list[Operator]


def _vector(table: Any, name: str, dtype: type) -> Array:
    if table is None or not getattr(table, f"{name}Length")():
        return np.empty(0, dtype)
    return np.asarray(getattr(table, f"{name}AsNumpy")(), dtype)


def _item(table: Any, name: str, index: int) -> Any:
    if not 0 <= index < getattr(table, f"{name}Length")():
        raise IndexError(name)
    return getattr(table, name)(index)


def _tensor(content: bytes, model: Any, tensor: Any, index: int) -> TensorInfo:
    buffer, quantization = _item(model, "Buffers", tensor.Buffer()), tensor.Quantization()
    data = _vector(buffer, "Data", np.uint8)
    if buffer.Offset() > 1:  # the data follows the flatbuffer
        data = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    shape = _vector(tensor, "Shape", np.int32)
    if len(shape) > MAX_RANK or (shape < 0).any():
        raise ValueError(shape)
    return TensorInfo(
        (tensor.Name() or b"").decode(errors="replace") or f"tensor_{index}",
        tuple(shape.tolist()),
        _TYPE_NAMES.get(tensor.Type(), f"number {tensor.Type()}"),
        data,
        _vector(quantization, "Scale", np.float32),
        _vector(quantization, "ZeroPoint", np.int64),
        quantization.QuantizedDimension() if quantization else 0,
        tensor.Sparsity() is not None,
        tensor.IsVariable(),
    )


def _operator(model: Any, operator: Any, tensors: dict[int, TensorInfo]) -> Operator:
    code, options = _item(model, "OperatorCodes", operator.OpcodeIndex()), None
    kind = _OPERATOR_NAMES.get(code.BuiltinCode(), f"operator number {code.BuiltinCode()}")
    if kind == "CUSTOM":
        kind = f"custom operator {code.CustomCode().decode(errors='replace')}"
    table, class_name = (
        operator.BuiltinOptions(),
        _OPTION_CLASSES.get(operator.BuiltinOptionsType()),
    )
    if table and hasattr(tflite, class_name or ""):
        options = getattr(tflite, str(class_name))()
        options.Init(table.Bytes, table.Pos)
    inputs = [None if i == -1 else tensors[i] for i in _vector(operator, "Inputs", np.int32)]
    outputs = [tensors[i] for i in _vector(operator, "Outputs", np.int32)]
    return Operator(kind, inputs, outputs, options)


def read_model(path: Path) -> ModelFile:
    """The first subgraph, which is the one that a runtime starts."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}") from None
    if not tflite.Model.ModelBufferHasIdentifier(content, 0):
        raise ModelError("it is no TFLite model: it does not start with the mark TFL3")
    with _reading():
        model = tflite.Model.GetRootAs(content)
        graph = _item(model, "Subgraphs", 0)
        tensors = {
            i: _tensor(content, model, graph.Tensors(i), i) for i in range(graph.TensorsLength())
        }
        return ModelFile(
            [tensors[i] for i in _vector(graph, "Inputs", np.int32)],
            [tensors[i] for i in _vector(graph, "Outputs", np.int32)],
            [_operator(model, graph.Operators(i), tensors) for i in range(graph.OperatorsLength())],
        )
