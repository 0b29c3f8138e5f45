"""Float layers whose integer forms are built from simpler ops."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from qir.ir import F32, Array, Floats, Graph, Ints, Node, Op, TensorType, Trait
from qir.ir.evaluate import constant_reals
from qir.ir.node import require
from qir.ops.arithmetic import Add, Mul
from qir.ops.movement import Take, checked_axis


@dataclass(frozen=True, eq=False)
class BatchNorm(Op):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, over the last axis."""

    name = "batch_norm"
    operands = "x, gamma, beta, mean, variance"
    letter = "B"
    traits = Trait.ELEMENTWISE | Trait.AFFINE | Trait.MONOTONE

    epsilon: float = 1e-5

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 5, "it takes an input, gamma, beta, a mean and a variance")
        x, *statistics = operands
        require(
            x.shape and all(s.shape == x.shape[-1:] for s in statistics),
            f"gamma, beta, the mean and the variance must each have shape [{x.channels}]",
        )
        return TensorType(F32, x.shape)

    def check(self, node: Node) -> None:
        require(all(x.is_constant for x in node.inputs[1:]), "its statistics must be constant")
        variance = constant_reals(node.inputs[4])
        require((variance + self.epsilon > 0).all(), "variance plus epsilon must be positive")

    def compute(self, *operands: Array) -> Array:
        gamma, beta, mean, variance = (x[0] for x in operands[1:])
        return np.asarray((operands[0] - mean) / np.sqrt(variance + self.epsilon) * gamma + beta)

    def affine(self, node: Node) -> tuple[Floats, Floats]:
        gamma, beta, mean, variance = (constant_reals(x) for x in node.inputs[1:])
        scale = gamma / np.sqrt(variance + self.epsilon)
        return scale, beta - scale * mean


@dataclass(frozen=True, eq=False)
class Softmax(Op):
    """`exp(x)`, divided by its sum along `axis`."""

    name = "softmax"
    letter = "N"
    has_own_grid = True

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        checked_axis(self.axis, result)
        return result

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return (self.axis,)

    def compute(self, *operands: Array) -> Array:
        (x,) = operands
        powers = np.exp(x - x.max(self.axis + 1, keepdims=True))
        return np.asarray(powers / powers.sum(self.axis + 1, keepdims=True))


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """Interpolation along `axis`: element `i` is the sum over `k` of `weights[i, k]` times the
    operand's element `indices[i, k]`."""

    name = "resample"
    letter = "U"

    axis: int
    indices: Ints
    weights: Floats

    def infer(self, *operands: TensorType) -> TensorType:
        super().infer(*operands)
        alike = self.indices.shape == self.weights.shape
        require(alike and self.indices.ndim == 2, "indices and weights must be [outputs, taps]")
        Take(self.axis, self.indices.ravel()).result_shape(operands[0])
        return TensorType(F32, Take(self.axis, self.indices[:, 0]).result_shape(operands[0]))

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return (self.axis,)

    def taps(self, rank: int) -> list[tuple[Take, Floats]]:
        """Each tap's elements, and their weights shaped to broadcast."""
        shape = (-1,) + (1,) * (rank - self.axis - 1)
        pairs = zip(self.indices.T, self.weights.T, strict=True)
        return [(Take(self.axis, indices), weights.reshape(shape)) for indices, weights in pairs]

    def compute(self, *operands: Array) -> Array:
        (x,) = operands
        terms = (
            take.compute(x) * weights.astype(x.dtype) for take, weights in self.taps(x.ndim - 1)
        )
        return np.asarray(reduce(np.add, terms))

    def decompose(self, graph: Graph, node: Node) -> Node:
        terms = [
            graph.add(Mul(), graph.add(take, *node.inputs), graph.constant(weights))
            for take, weights in self.taps(len(node.shape))
        ]
        return reduce(lambda a, b: graph.add(Add(), a, b), terms)
