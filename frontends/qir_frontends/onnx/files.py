"""Reading a model file and its tensors, none of which is trusted."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from google.protobuf.unknown_fields import UnknownFieldSet  # type: ignore[import-untyped]
from onnx import (
    AttributeProto,
    ModelProto,
    SparseTensorProto,
    TensorProto,
    checker,
    defs,
    helper,
    inliner,
    numpy_helper,
)

from qir.errors import ModelError, UnsupportedError
from qir.ir import Array, DType
from qir.pipeline import WEIGHTS, protect
from qir_frontends.builder.values import checked_size

INTEGER_TYPES: dict[int, DType] = {
    number: DType.integer(int(name.partition("INT")[2]), signed=name[0] != "U")
    for name, number in TensorProto.DataType.items()
    if "INT" in name
} | {TensorProto.BOOL: DType("u", 1), TensorProto.UINT64: DType("u", 63)}
FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}

# The types whose raw data NumPy reads as it is.
_PLAIN_TYPES: dict[int, str] = {
    **{TensorProto.FLOAT16: "<f2", TensorProto.FLOAT: "<f4", TensorProto.DOUBLE: "<f8"},
    **{n: f"<{t.kind}{(t.bits + 1) // 8}" for n, t in INTEGER_TYPES.items() if t.bits >= 8},
    TensorProto.BOOL: "?",
}

_MAX_FUNCTION_DEPTH = 32
_MAX_NODES = 1_000_000


def read_model(path: Path, whole: Collection[str] = ()) -> ModelProto:
    """The functions named in `whole`, as `domain::Type`, are not inlined."""
    try:
        model: ModelProto = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}") from None
    except (DecodeError, UnicodeDecodeError):
        raise ModelError("it is truncated, damaged or not ONNX; export or copy it again") from None
    if not model.graph.output or not model.opset_import:
        raise ModelError("it holds no complete ONNX graph; export or copy it again")
    if standard_opset(model) > defs.onnx_opset_version():
        raise UnsupportedError(
            f"it is of opset {standard_opset(model)}, and the installed onnx package knows what "
            f"ops mean up to {defs.onnx_opset_version()}; upgrade it, or export at an older opset"
        )
    if model.functions:
        model = _inlined(model, whole)
    return model


def standard_opset(model: ModelProto) -> int:
    versions = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
    return int(versions.get("ai.onnx", defs.onnx_opset_version()))


def check_fields(message: Any) -> None:
    """A field from a later version of ONNX may change what a node or a tensor means."""
    if unknown := UnknownFieldSet(message):
        raise UnsupportedError(
            f"it has a field, number {unknown[0].field_number}, that the installed onnx package "
            "does not know; upgrade that"
        )


def read_attribute(attribute: AttributeProto, folder: Path) -> Any:
    check_fields(attribute)
    if attribute.ref_attr_name or attribute.type == AttributeProto.UNDEFINED:
        raise ModelError(f"its attribute {attribute.name!r} has no value of a known type")
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | SparseTensorProto):
        return read_tensor(value, folder)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    return value.decode() if isinstance(value, bytes) else value


def _inlined(model: ModelProto, whole: Collection[str]) -> ModelProto:
    """The model without its own functions, which some exporters write for each module."""
    bodies = {(f.domain, f.name): f.node for f in model.functions}
    sizes: dict[tuple[str, str], int] = {}
    for _ in range(_MAX_FUNCTION_DEPTH):
        previous = sizes
        sizes = {
            key: min(sum(previous.get((n.domain, n.op_type), 1) for n in body) + 1, _MAX_NODES)
            for key, body in bodies.items()
        }
    total = sum(sizes.get((node.domain, node.op_type), 1) for node in model.graph.node)
    if sizes != previous or total >= _MAX_NODES:
        raise ModelError(
            f"its functions nest over {_MAX_FUNCTION_DEPTH} deep or make over {_MAX_NODES} nodes"
        )
    try:
        kept = [key for key in bodies if "::".join(key) in whole]
        return inliner.inline_selected_functions(model, kept, exclude=True)
    except (RuntimeError, checker.ValidationError) as error:
        raise ModelError(f"its functions are malformed: {error}") from None


def check_numeric(element_type: int) -> None:
    if element_type not in INTEGER_TYPES and element_type not in FLOAT_TYPES:
        names = {number: name for name, number in TensorProto.DataType.items()}
        name = names.get(element_type, element_type)
        raise UnsupportedError(f"elements of type {name} are not covered")


def read_tensor(tensor: TensorProto | SparseTensorProto, folder: Path) -> Array:
    """Floats come as float32, and integers of under 8 bits in bytes."""
    check_fields(tensor)
    if isinstance(tensor, SparseTensorProto):
        return _densified(tensor, folder)
    if tensor.HasField("segment"):
        raise UnsupportedError("tensors stored in segments are not covered")
    check_numeric(tensor.data_type)
    checked_size(tensor.dims)
    external = tensor.data_location == TensorProto.EXTERNAL
    data = _external_bytes(tensor, folder) if external else tensor.raw_data
    if data and tensor.data_type in _PLAIN_TYPES:
        array = np.frombuffer(data, _PLAIN_TYPES[tensor.data_type]).reshape(tuple(tensor.dims))
    else:
        if external:
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        array = numpy_helper.to_array(tensor)
    if tensor.data_type in FLOAT_TYPES:
        return array.astype(np.float32, copy=False)
    dtype = INTEGER_TYPES[tensor.data_type]
    return array.astype(dtype.storage) if 1 < dtype.bits < 8 else array


def _densified(tensor: SparseTensorProto, folder: Path) -> Array:
    values, places = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
    dense = np.zeros(checked_size(tensor.dims), values.dtype)
    # A place is either a flat index or a row of coordinates.
    dense[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, dense.shape)] = values
    return dense


def _external_bytes(tensor: TensorProto, folder: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path: Path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(f"its data file {location!r} lies outside the model's folder")
    if not path.is_file():
        raise ModelError(f"its data file {location!r} is missing; put it beside the model")
    protect(path, WEIGHTS)
    if plain := _PLAIN_TYPES.get(tensor.data_type):
        bits = 8 * np.dtype(plain).itemsize
    else:
        bits = 16 if tensor.data_type in FLOAT_TYPES else INTEGER_TYPES[tensor.data_type].bits
    offset, size = int(entries.get("offset", 0)), -(-math.prod(tensor.dims) * bits // 8)
    if offset < 0 or offset + size > path.stat().st_size:
        raise ModelError(f"its data file {location!r} is truncated; copy it again")
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise ModelError(f"cannot read its data file {location!r}: {error.strerror}") from None
