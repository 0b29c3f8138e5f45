"""The shapes and types of a model's inputs."""

from collections.abc import Mapping, Sequence

from onnx import ValueInfoProto

from qir.errors import ModelError, UnsupportedError, unknown
from qir.ir import F32, DType
from qir_frontends.builder import SourceInput
from qir_frontends.onnx.files import INTEGER_TYPES, check_numeric

_UNKNOWN = "?"  # as Paddle names every dynamic axis


def source_inputs(declared: Sequence[ValueInfoProto], dims: Mapping[str, int]) -> list[SourceInput]:
    """A dynamic axis takes its size from `dims`, by its place (`image.2`) or else by its name."""
    axes = {str(source.name): _axes(source) for source in declared}
    dynamic = {
        f"{source}.{axis}": name
        for source, shape in axes.items()
        for axis, name in enumerate(shape)
        if isinstance(name, str)
    }
    for name in dims:
        if name not in dynamic and name not in dynamic.values():
            raise ModelError(unknown("dynamic dimension", name, {*dynamic, *dynamic.values()}))
    # A batch that also lies on a later axis, as in a recurrent state, is one sample.
    firsts = {name for place, name in dynamic.items() if place.endswith(".0")} - {_UNKNOWN}
    later = {name for shape in axes.values() if shape and shape[0] not in firsts for name in shape}
    sizes = {name: 1 for name in firsts if name in later} | dict(dims)
    inputs, free = [], []
    for source, (name, shape) in zip(declared, axes.items(), strict=True):
        lengths = [
            n if isinstance(n, int) else sizes.get(f"{name}.{axis}", sizes.get(n))
            for axis, n in enumerate(shape)
        ]
        # Exporters give one name to axes that they know nothing of, so a shared one may differ.
        free += [
            n if shape.count(n) == 1 and n != _UNKNOWN else f"{name}.{axis}"
            for axis, n in enumerate(shape)
            if axis and lengths[axis] is None
        ]
        inputs.append(SourceInput(name, tuple(lengths), _element_type(source)))
    if free:
        example = ",".join(f"{name}=SIZE" for name in dict.fromkeys(free))
        raise ModelError(f"its inputs have dynamic sizes; fix them with --dims {example}")
    return inputs


def _axes(source: ValueInfoProto) -> list[int | str]:
    """Each axis's length or, if that is dynamic, its name."""
    kind = source.type.tensor_type
    if not kind.HasField("shape"):
        raise UnsupportedError(f"input {source.name!r} is no tensor of a known rank")
    if any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in kind.shape.dim):
        raise UnsupportedError(f"input {source.name!r} is empty")
    return [
        dim.dim_value if dim.dim_value > 0 else str(dim.dim_param or f"{source.name}.{axis}")
        for axis, dim in enumerate(kind.shape.dim)
    ]


def _element_type(source: ValueInfoProto) -> DType:
    try:
        check_numeric(number := source.type.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"input {source.name!r}: {error}") from None
    return INTEGER_TYPES.get(number, F32)
