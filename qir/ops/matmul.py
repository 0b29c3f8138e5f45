"""The product of two activations."""

from dataclasses import dataclass

import numpy as np

from qir.ir import F32, Array, Bounds, Form, Kernel, Node, Op, TensorType
from qir.ir.arrays import aligned
from qir.ir.node import require, working_type
from qir.ops.arithmetic import broadcast_type


def exact_matmul(a: Array, b: Array, magnitude: int) -> Array:
    """The product of integer matrices whose partial sums stay within `magnitude`, as int64."""
    # Floats add and multiply whole numbers exactly while they stay small, and have BLAS.
    exact = np.float64 if magnitude <= 2**53 else np.int64
    return np.asarray(a.astype(exact) @ b.astype(exact), np.int64)


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """`a @ b`: [..., rows, depth] times [..., depth, columns]. Leading axes broadcast."""

    name = "matmul"
    operands = "a, b"
    letter = "D"
    form = Form.EXACT

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 2, f"it takes two operands, not {len(operands)}")
        a, b = operands
        fits = min(len(a.shape), len(b.shape)) >= 2 and a.shape[-1] == b.shape[-2]
        require(fits, f"{a} and {b} are not [..., rows, depth] and [..., depth, columns]")
        leading = broadcast_type(*(TensorType(F32, x.shape[:-2]) for x in operands)).shape
        return TensorType(F32, (*leading, a.shape[-2], b.shape[-1]))

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        """As many as keep the sums within 32 bits."""
        bits = max((32 - (node.inputs[0].type.channels - 1).bit_length()) // 2, 8)
        return bits, bits

    def compute(self, *operands: Array) -> Array:
        return np.asarray(np.matmul(*aligned(*operands)))

    def kernel(self, node: Node) -> Kernel:
        magnitude, result = node.bounds.magnitude, working_type(node.bounds)

        def run(*operands: Array) -> Array:
            a, b = aligned(*operands)
            return exact_matmul(a, b, magnitude).astype(result)

        return run

    def bounds(self, node: Node) -> Bounds:
        """With zero among the products, this holds every partial sum too."""
        a, b = (x.bounds.exact() for x in node.inputs)
        depth = np.asarray(node.inputs[0].type.channels)
        product = Bounds(a.lo.min(keepdims=True), a.hi.max(keepdims=True)) * b
        return product.with_zero() * Bounds(depth, depth).exact()
