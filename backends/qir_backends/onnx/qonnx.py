"""The QONNX form, for FINN and hls4ml: float ops with Quant, BipolarQuant and MultiThreshold."""

from typing import Any

import numpy as np
import onnx

from qir import ops
from qir.ir import BIPOLAR, Array, Graph, Node, Shape, constant_reals
from qir_backends.onnx.model import described, f32
from qir_backends.onnx.raising import raised
from qir_backends.onnx.rules import Writer
from qir_backends.onnx.rules.quantizers import float32_thresholds, snapped
from qir_backends.onnx.writer import Arrange, Held, Value, arranged, channels_first, laid_out

_DOMAIN = "qonnx.custom_op.general"
_MODES = {"half_even": "ROUND", "half_away": "HALF_UP", "half_zero": "HALF_DOWN"}
_MODES |= {"floor": "FLOOR", "ceil": "CEIL", "zero": "DOWN", "away": "UP"}


class QonnxWriter(Writer):
    """Those tools want a batch of one, MatMul rather than Gemm, and every tensor's shape."""

    batch = 1
    has_gemm = False

    def prepared(self, graph: Graph) -> Graph:
        return raised(graph, for_kernels=False)

    def write(self) -> onnx.ModelProto:
        return onnx.shape_inference.infer_shapes(super().write(), data_prop=True)

    def layer(self, node: Node) -> Value:
        if isinstance(node.op, ops.Quantize):
            return self._quantize(node.op, node)
        if isinstance(node.op, ops.Threshold) and node.shape:
            return self._threshold(node.op, node)
        return super().layer(node)

    def _custom(self, op_type: str, shape: Shape, *operands: str | Array, **attributes: Any) -> str:
        y = self.model.emit(op_type, *operands, domain=_DOMAIN, **attributes)
        self.model.proto.graph.value_info.append(described(y, shape))
        return y

    def _quant(
        self, node: Node, x: str, shape: Shape, step: Array, zero: Array, narrow: bool, mode: str
    ) -> str:
        dtype = node.type.dtype
        bits = max(dtype.bits, 1 + dtype.signed)  # one signed bit would mean bipolar
        attributes = {"signed": int(dtype.signed), "narrow": int(narrow), "rounding_mode": mode}
        return self._custom("Quant", shape, x, f32(step), f32(zero), f32(bits), **attributes)

    def _quantize(self, op: ops.Quantize, node: Node) -> Value:
        order, kind, dtype = self.order_for(node), node.type, node.type.dtype
        x, mode = self.read(node.inputs[0], order), _MODES.get(op.rounding)
        # Quant adds the zero point before it rounds, which would move the middle of these rules.
        if mode is None or (mode in ("UP", "DOWN") and kind.zero.any()):
            x, mode = snapped(self.model, x, node, op, order), "ROUND"
        limits = op.stored_limits(node)
        narrow = limits == ((dtype.lo + 1, dtype.hi) if dtype.signed else (0, dtype.hi - 1))
        if dtype.bits == 1 or not (narrow or limits == (dtype.lo, dtype.hi)):
            ends = (laid_out(f32((end - kind.zero) * kind.step), order) for end in limits)
            x, narrow = self.model.clip(x, *ends), False
        shape = (1, *(node.shape[axis] for axis in order))
        step, zero = laid_out(kind.step, order), laid_out(kind.zero, order)
        y = self._quant(node, x, shape, step, zero, narrow, mode)
        self.model.name_layer(y)
        return Value(y, order)

    def _threshold(self, op: ops.Threshold, node: Node) -> Value:
        order = channels_first(node)
        x, shape = self.read(node.inputs[0], order), (1, *(node.shape[axis] for axis in order))
        if (op.sign < 0).any():
            x = self.model.emit("Mul", x, laid_out(f32(op.sign), order))
        at = float32_thresholds(np.atleast_2d(op.thresholds()))
        lowest, second = op.levels(node, np.arange(2)).tolist()
        levels = node.bounds.dtype
        y = self._custom(
            "MultiThreshold",
            shape,
            x,
            at,
            out_dtype="BIPOLAR"
            if node.type.dtype == BIPOLAR
            else f"{'INT' if levels.signed else 'UINT'}{levels.bits}",
            out_scale=float(second - lowest),
            out_bias=float(lowest),
            data_layout={1: "NC", 2: "NCW"}.get(len(order), "NCHW"),
        )
        self.model.name_layer(y)
        return Value(y, order, Held.WHOLE)

    def constant(self, node: Node, arrange: Arrange, held: Held = Held.REAL) -> str:
        if node.is_float or held is not Held.REAL:
            return super().constant(node, arrange, held)
        reals, dtype = arrange(f32(constant_reals(node))), node.type.dtype
        x = self.model.constant(reals)
        step, zero = (arranged(a, node, arrange) for a in (node.type.step, node.type.zero))
        if dtype == BIPOLAR:
            return self._custom("BipolarQuant", reals.shape, x, f32(step))
        narrow = dtype.signed and not zero.any() and node.bounds.least > dtype.lo
        return self._quant(node, x, reals.shape, step, zero, narrow, "ROUND")
