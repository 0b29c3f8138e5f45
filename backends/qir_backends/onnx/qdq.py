"""The QDQ form: float ops between QuantizeLinear and DequantizeLinear, for runtimes to fuse."""

import numpy as np

from qir import ops
from qir.ir import Array, DType, Graph, Node, constant_values
from qir_backends.onnx.model import f32
from qir_backends.onnx.raising import raised
from qir_backends.onnx.rules import Writer
from qir_backends.onnx.rules.quantizers import snapped
from qir_backends.onnx.writer import Arrange, Held, Value, arranged

# Without VNNI, x86 kernels for uint8 by int8 add each two products in 16 bits, and saturate.
# 2 * 255 * 64 still fits. Larger weights are written as uint8, whose kernels are exact.
_LARGEST_SAFE_INT8 = 64


def _is_plain(node: Node) -> bool:
    """Whether an activation has the one step and zero point that runtimes can work with."""
    kind = node.type
    if kind.is_float or kind.dtype.bits > 16 or kind.step.ndim or kind.zero.ndim:
        return False
    return bool(kind.dtype.lo <= kind.zero <= kind.dtype.hi)


class QdqWriter(Writer):
    """What QDQ cannot say, such as a width above 16 bits, is spelled as in the exact form."""

    def __init__(self, graph: Graph, signed: bool, signed_weights: bool) -> None:
        self._signed, self._signed_weights = signed, signed_weights
        super().__init__(graph)

    def prepared(self, graph: Graph) -> Graph:
        return raised(graph, for_kernels=True)

    def layer(self, node: Node) -> Value:
        op = node.op
        if not _is_plain(node) or isinstance(op, ops.Transpose):
            return super().layer(node)
        if isinstance(op, ops.Quantize):
            order = self.order_for(node)
            x = self.read(node.inputs[0], order)
            x = x if op.rounding.startswith("half") else snapped(self.model, x, node, op, order)
            return Value(self._pair(node, x, op.stored_limits(node)), order)
        # A kernel is matched by the pairs on both of its sides, so each integer tensor gets one.
        self.values[node] = value = super().layer(node)
        x = self.converted(node, value.name, value.order, Held.REAL)
        return Value(self._pair(node, x), value.order)

    def moved(self, node: Node, x: str) -> str:
        return self._pair(node, x) if _is_plain(node) and self.values[node].held is Held.REAL else x

    def _pair(self, node: Node, x: str, limits: tuple[int, int] | None = None) -> str:
        """Quantize and dequantize `x`, clamping its stored integers to any `limits`."""
        model, kind = self.model, node.type
        bits = 8 if kind.dtype.bits <= 8 else 16
        container = DType.integer(bits, signed=self._signed)
        offset = (kind.dtype.signed - container.signed) << bits - 1
        step = model.constant(f32(kind.step))
        zero = model.constant(kind.zero + offset, container.storage)
        if limits == (container.lo - offset, container.hi - offset):
            limits = None
        if bits == 16:
            model.need_opset(21)
            if limits:  # onnxruntime has no Clip for 16-bit integers
                x = model.clip(x, *(f32((end - kind.zero) * kind.step) for end in limits))
        x = model.emit("QuantizeLinear", x, step, zero)
        if limits and bits == 8:
            x = model.clip(x, *(np.asarray(end + offset, container.storage) for end in limits))
        return model.emit("DequantizeLinear", x, step, zero)

    def constant(self, node: Node, arrange: Arrange, held: Held = Held.REAL) -> str:
        if node.is_float or held is not Held.REAL:
            return super().constant(node, arrange, held)
        values, kind = constant_values(node).astype(np.int64), node.type
        # Biases must be int32 however small they are; weights go in the first type that fits.
        is_safe = self._signed_weights or node.bounds.magnitude <= _LARGEST_SAFE_INT8
        choices: list[tuple[type, Array | int]] = [
            (np.int8, 0) if is_safe else (np.uint8, 128),
            (np.uint8, kind.zero),
            (np.int16, 0),
        ]
        for container, offset in [*choices * (kind.dtype.bits <= 16), (np.int32, 0)]:
            stored = np.asarray(values + offset)
            step, zero = np.broadcast_arrays(
                *(arranged(a, node, arrange) for a in (kind.step, offset))
            )
            axes = [axis for axis, length in enumerate(step.shape) if length > 1]
            if len(axes) <= 1 and all((a.astype(container) == a).all() for a in (stored, zero)):
                if container is np.int16:
                    self.model.need_opset(21)
                operands: tuple[Array, ...] = (
                    arrange(stored.astype(container)),
                    f32(step).squeeze(),
                    zero.astype(container).squeeze(),
                )
                return self.model.emit("DequantizeLinear", *operands, axis=max(axes, default=0))
        return super().constant(node, arrange, held)
