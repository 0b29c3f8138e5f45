"""The softmax of gemmlowp and TFLite, for models that must keep those runtimes' integers."""

from dataclasses import dataclass

import numpy as np

from qir.ir import (
    I32,
    I64,
    Bounds,
    Evaluator,
    Form,
    Graph,
    Ints,
    Kernel,
    Node,
    Op,
    TensorType,
    ancestry,
    require,
)
from qir.ops.arithmetic import Mul, Sub
from qir.ops.integer import IntThreshold, Rescale, Table
from qir.ops.pooling import Max, Sum

SUM_BITS = 12  # the integer bits of the sum of powers


@dataclass(frozen=True, eq=False)
class NewtonSoftmax(Op):
    """A softmax along `axis` that divides by Newton's method, and fills its type from 0 up.

    `powers[i]`, with 31 fraction bits, is the exponential of an element `i` below the greatest,
    which is `-i * scale` as a real.
    """

    name = "newton_softmax"
    letter = "N"
    form = Form.INTEGER
    LIMIT = 2**SUM_BITS  # its axis is shorter

    axis: int
    powers: Ints
    scale: float

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        fits = 0 <= self.axis < len(result.shape) and result.shape[self.axis] < self.LIMIT
        require(fits, f"its axis must be one of {result}, and shorter than {self.LIMIT}")
        are_powers = self.powers.ndim == 1 and self.powers.size and self.powers[0] == I32.hi
        require(are_powers and self.powers.min() >= 0, f"its powers must fall from {I32.hi}")
        return result

    def check(self, node: Node) -> None:
        kind = node.type
        require(kind.dtype.bits <= 16, "it gives 16 bits at most")
        require((kind.zero == kind.dtype.lo).all(), f"its zero point must be {kind.dtype.lo}")

    def bounds(self, node: Node) -> Bounds:
        return Bounds(np.asarray(0), np.asarray(2**node.type.dtype.bits - 1))

    def kernel(self, node: Node) -> Kernel:
        graph, kind = Graph(), node.inputs[0].type
        x = graph.input("x", kind.shape, kind.dtype, kind.step, kind.zero)
        y = self._spelled(graph, node, x)
        evaluator = Evaluator(ancestry([y]))
        return lambda values: evaluator.run({x: values}, [y])[0]

    def decompose(self, graph: Graph, node: Node) -> Node:
        return self._spelled(graph, node, node.inputs[0])

    def _spelled(self, graph: Graph, node: Node, x: Node) -> Node:
        def exact(op: Op, *operands: Node) -> Node:
            return graph.add_exact(op, *operands, name=f"{node.name}.{op.name}")

        def linear(*terms: tuple[Node, int], shift: int = 0, bias: int = 0) -> Node:
            op = Rescale(
                tuple(np.asarray(m) for _, m in terms), np.asarray(shift), np.asarray(bias)
            )
            return graph.add(op, *(x for x, _ in terms), name=f"{node.name}.part", dtype=I32)

        def times(a: Node, b: Node) -> Node:
            return linear((exact(Mul(), a, b), 1), shift=31)

        peak = graph.add(Max((self.axis,)), x, name=f"{node.name}.max")
        powers = exact(Table(self.powers), exact(Sub(), peak, x))
        total = exact(Sum((self.axis,)), linear((powers, 1), shift=SUM_BITS))
        # The sum times `lift` is from 2**30 to 2**31: a divisor from 1/2 to 1.
        octave = exact(IntThreshold(1 << np.arange(32 - SUM_BITS, 31)), total)
        lift = exact(Table(1 << np.arange(SUM_BITS)[::-1]), octave)
        divisor = linear((exact(Mul(), total, lift), 1))
        # From the best straight line, 48/17 - 32/17 d. These have 29 fraction bits.
        first, slope = (round(k / 17 * 2**29) for k in (48, -32))
        inverse = linear((divisor, slope), shift=31, bias=first << 31)
        for _ in range(3):
            error = linear((times(divisor, inverse), -1), bias=2**29)
            inverse = linear((inverse, 1), (times(inverse, error), 4))
        shares = graph.add(
            Mul(), times(linear((inverse, 2)), powers), lift, name=f"{node.name}.share", dtype=I64
        )
        kind = node.type
        op = Rescale((np.asarray(1),), np.asarray(SUM_BITS + 30 - kind.dtype.bits))
        return graph.add(
            op, shares, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero
        )
