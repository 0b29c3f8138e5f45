"""The exact form: standard ONNX ops that compute what the NumPy backend computes."""

from typing import ClassVar

from qir.ir import Node, Op
from qir_backends.onnx.integer_ops import INTEGER_RULES
from qir_backends.onnx.quantizers import QUANTIZER_RULES
from qir_backends.onnx.real_ops import REAL_RULES
from qir_backends.onnx.select_ops import SELECT_RULES
from qir_backends.onnx.writer import Rule, Value, Writer


def _float_or_integer(writer: Writer, op: Op, node: Node) -> Value:
    return (REAL_RULES if node.is_float else INTEGER_RULES)[type(op)](writer, op, node)


class ExactWriter(Writer):
    rules: ClassVar[dict[type[Op], Rule]] = {
        **dict.fromkeys([*REAL_RULES, *INTEGER_RULES], _float_or_integer),
        **SELECT_RULES,
        **QUANTIZER_RULES,
    }
