"""ONNX's protobuf classes, without the rest of the `onnx` package.

`import onnx` takes half a second, nearly all for float types that few models use, and that is more
than compiling a small model takes. The generated module needs only protobuf, so it is run alone.
"""

import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    globals().update(
        (name, value)
        for name, value in runpy.run_path(
            str(Path(find_spec("onnx").origin).with_name("onnx_ml_pb2.py"))
        ).items()
        if name.endswith("Proto")
    )

__all__ = [
    "AttributeProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "TensorProto",
    "ValueInfoProto",
    "attribute_value",
]

_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
}


def attribute_value(attribute: AttributeProto) -> Any:
    """None for a kind of attribute that no covered op has."""
    value = getattr(attribute, _FIELDS.get(attribute.type, ""), None)
    if attribute.type in (AttributeProto.FLOATS, AttributeProto.INTS):
        return list(value or ())
    return value.decode() if isinstance(value, bytes) else value
