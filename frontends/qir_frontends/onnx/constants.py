"""Ops that have no place in the IR, but that exporters use on constants."""

import numpy as np

from qir.ir import Array
from qir_frontends.builder import Const
from qir_frontends.onnx.schema import NodeProto

# Each gives results no larger than a few times its operands, in about linear time.
CONSTANT_ONLY = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "IsInf", "IsNaN"),
    *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "ArgMax", "ArgMin", "Hardmax", "TopK"),
    *("Compress", "CumSum", "EyeLike", "GatherElements", "NonZero", "Trilu"),
    *("ScatterElements", "ScatterND"),
}


def evaluate(node: NodeProto, operands: dict[str, Array], opset: int) -> list[Const]:
    from onnx.reference import ReferenceEvaluator

    try:
        results = ReferenceEvaluator(node, opsets={"": opset}).run(None, operands)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(str(error)) from error
    return [Const(np.asarray(result)) for result in results]
