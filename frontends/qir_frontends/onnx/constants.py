"""Evaluate a standard op on constants, with the reference implementation in the onnx package."""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, checker, defs, helper, numpy_helper, shape_inference

from qir.errors import UnsupportedError
from qir.ir import Array
from qir_frontends.builder import Const
from qir_frontends.builder.values import checked_size
from qir_frontends.onnx.files import check_numeric

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# The size of their results depends on the data, but is at most a few times that of the operands.
_FILTERS = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_SHAPE_ELEMENTS = 64  # only operands this small can say what shape a result has


def can_evaluate(node: NodeProto, opset: int) -> bool:
    """Whether `node` is a standard op whose results follow from its operands alone."""
    name = str(node.op_type)
    if node.domain not in ("", "ai.onnx") or name.startswith(_RANDOM) or not name.isascii():
        return False
    return defs.has(name, opset) and not any(x.HasField("g") for x in node.attribute)


def evaluate(node: NodeProto, operands: Mapping[str, Array], opset: int) -> list[Const]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    node = NodeProto(
        op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute
    )
    try:
        _check_results(node, operands, opset)
        results = ReferenceEvaluator(node, opsets={"": opset}).run(None, dict(operands))
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise UnsupportedError(f"this form of it is not covered ({error})") from None
    except (AssertionError, RuntimeError) as error:
        raise ValueError(str(error)) from error
    arrays = map(np.asarray, results)
    return [Const(x.astype(np.float32) if x.dtype.kind == "f" else x) for x in arrays]


def _check_results(node: NodeProto, operands: Mapping[str, Array], opset: int) -> None:
    """Refuse unknown attributes, and results of an absurd size, before anything is computed."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in operands.items()
    }
    small = {
        k: numpy_helper.from_array(x) for k, x in operands.items() if x.size <= _SHAPE_ELEMENTS
    }
    schema = defs.get_schema(node.op_type, opset)
    for result in shape_inference.infer_node_outputs(schema, node, types, small).values():
        kind = result.tensor_type
        check_numeric(kind.elem_type)
        known = kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim)
        if not known and node.op_type not in _FILTERS:
            raise UnsupportedError("the shape of its result cannot be told")
        checked_size([dim.dim_value for dim in kind.shape.dim])
