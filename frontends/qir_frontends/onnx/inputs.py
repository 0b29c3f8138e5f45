"""The shapes and types of a model's inputs."""

from collections.abc import Mapping, Sequence

from qir.errors import ModelError, UnsupportedError, unknown
from qir.ir import F32, DType
from qir_frontends.builder import SourceInput
from qir_frontends.onnx.files import INTEGER_TYPES, check_numeric
from qir_frontends.onnx.schema import ValueInfoProto


def source_inputs(declared: Sequence[ValueInfoProto], dims: Mapping[str, int]) -> list[SourceInput]:
    inputs, dynamic, free = [], [], []
    for source in declared:
        kind = source.type.tensor_type
        if not kind.HasField("shape"):
            raise UnsupportedError(f"input {source.name!r} is no tensor of a known rank")
        shape: list[int | None] = []
        for axis, dim in enumerate(kind.shape.dim):
            name = str(dim.dim_param or f"{source.name}.{axis}")
            shape.append(dim.dim_value if dim.dim_value > 0 else dims.get(name))
            if dim.HasField("dim_value") and dim.dim_value == 0:
                raise UnsupportedError(f"input {source.name!r} is empty")
            dynamic += [name] * (dim.dim_value <= 0)
            free += [name] * (shape[-1] is None and axis > 0)
        inputs.append(SourceInput(str(source.name), tuple(shape), _element_type(source)))
    for name in dims:
        if name not in dynamic:
            raise ModelError(unknown("dynamic dimension", name, set(dynamic)))
    if free:
        example = ",".join(f"{name}=SIZE" for name in dict.fromkeys(free))
        raise ModelError(f"its inputs have dynamic sizes; fix them with --dims {example}")
    return inputs


def _element_type(source: ValueInfoProto) -> DType:
    try:
        check_numeric(number := source.type.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"input {source.name!r}: {error}") from None
    return INTEGER_TYPES.get(number, F32)
