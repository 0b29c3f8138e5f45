"""Softmax under a mask, and attention as one op, in float and in integers."""

from dataclasses import dataclass

import numpy as np

from qir.ir import (
    F32,
    Array,
    Bounds,
    Floats,
    Form,
    Graph,
    Ints,
    Kernel,
    Node,
    Op,
    Shape,
    TensorType,
)
from qir.ir.arrays import aligned, broadcasts_to
from qir.ir.node import default, require
from qir.ops.arithmetic import Add, Mul
from qir.ops.composite import Softmax
from qir.ops.matmul import MatMul, exact_matmul
from qir.ops.movement import Reshape, Transpose, checked_axis


@dataclass(frozen=True, eq=False)
class MaskedSoftmax(Op):
    """The softmax along `axis` of the elements where `mask`, which
    broadcasts to `x`, is 1. Where it is 0 the result is 0.

    A row that is all hidden comes out uniform, as it does when a source fills in a huge negative
    number. A causal mask is a constant.
    """

    name = "masked_softmax"
    operands = "x, mask"
    letter = "N"
    has_own_grid = True

    HIDDEN_LOGIT = -1e30  # what a hidden element counts as: far below any real one, and finite

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 2, "it takes logits and a mask")
        x, mask = operands
        checked_axis(self.axis, x)
        require(broadcasts_to(mask.shape, x.shape), f"its mask {mask} must broadcast to {x}")
        return TensorType(F32, x.shape)

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return (self.axis,)

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        return 16, 0

    def compute(self, *operands: Array) -> Array:
        x, mask = aligned(*operands)
        return Softmax(self.axis).compute(np.where(mask >= 0.5, x, self.HIDDEN_LOGIT))


@dataclass(frozen=True, eq=False)
class MultiHead(Op):
    """Queries, keys and values are [tokens, channels] or
    [groups, tokens, channels], and their channels are those of each of the `heads` in turn.

    The mask is 1 where a query sees a key, and broadcasts to the scores, which are
    [groups?, heads, queries, keys]. If `causal`, query `i` also sees no key after key `i`.
    """

    operands = "queries, keys, values[, mask]"
    letter = "H"

    heads: int = 1
    causal: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) in (3, 4), "it takes queries, keys, values and perhaps a mask")
        q, k, v, *mask = operands
        fits = len(q.shape) == len(k.shape) in (2, 3) and k.shape[:-1] == v.shape[:-1]
        fits = fits and q.shape[:-2] == k.shape[:-2] and q.channels == k.channels
        require(fits, f"queries {q}, keys {k} and values {v} do not go together")
        divides = self.heads > 0 and q.channels % self.heads == v.channels % self.heads == 0
        require(divides, f"its channels do not divide among {self.heads} heads")
        scores = self.scores_shape(q.shape, k.shape)
        for shape in (self.bias_shape, *(x.shape for x in mask)):
            require(broadcasts_to(shape, scores), f"its mask and bias must broadcast to {scores}")
        return TensorType(F32, (*q.shape[:-1], v.channels))

    @property
    def bias_shape(self) -> Shape:
        raise NotImplementedError

    def scores_shape(self, queries: Shape, keys: Shape) -> Shape:
        return (*queries[:-2], self.heads, queries[-2], keys[-2])

    def split(self, x: Array) -> Array:
        """From [..., tokens, channels] to [..., heads, tokens, each head's channels]."""
        return x.reshape(*x.shape[:-1], self.heads, -1).swapaxes(-2, -3)

    def joined(self, x: Array) -> Array:
        return x.swapaxes(-2, -3).reshape(*x.shape[:-3], x.shape[-2], -1)

    @staticmethod
    def causal_mask(scores: Shape) -> Array:
        return np.tri(scores[-2], scores[-1])

    def seen(self, scores: Array, *mask: Array) -> Array:
        """Where a query sees a key, as booleans that broadcast to `scores`."""
        seen = np.asarray(not self.causal or self.causal_mask(scores.shape) > 0)
        return np.asarray(seen & (aligned(*mask, scores)[0] >= 0.5) if mask else seen)


@dataclass(frozen=True, eq=False)
class Attention(MultiHead):
    """For each of the `heads`, the softmax of
    `queries @ keys.T * scale + bias`, times the values."""

    name = "attention"

    scale: float = 1.0
    bias: Floats = default(0.0)

    @property
    def bias_shape(self) -> Shape:
        return self.bias.shape

    def check(self, node: Node) -> None:
        require(0 < self.scale < np.inf, "scale must be positive")
        require(np.isfinite(self.bias).all(), "bias must be finite")

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        """As many as keep the scores within 30 bits, which leaves one for the bias."""
        depth = node.inputs[0].type.channels // self.heads
        bits = min((31 - (depth - 1).bit_length()) // 2, 14)
        return (bits, bits, 15, 0)[: len(node.inputs)]

    def compute(self, *operands: Array) -> Array:
        q, k, v = map(self.split, operands[:3])
        scores = q @ k.swapaxes(-1, -2) * self.scale + self.bias.astype(q.dtype)
        scores = np.where(self.seen(scores, *operands[3:]), scores, MaskedSoftmax.HIDDEN_LOGIT)
        return self.joined(Softmax(scores.ndim - 2).compute(scores) @ v)

    def decompose(self, graph: Graph, node: Node) -> Node:
        last = len(node.shape)  # the last axis, once there is one for heads

        def moved(x: Node, *order: int) -> Node:
            return graph.add(Transpose((*range(last - 2), *(last - 2 + i for i in order))), x)

        q, k, v = (
            graph.add(Reshape((*x.shape[:-1], self.heads, x.shape[-1] // self.heads)), x)
            for x in node.inputs[:3]
        )
        q = graph.add(Mul(), moved(q, 1, 0, 2), graph.constant(self.scale))
        scores = graph.add(MatMul(), q, moved(k, 1, 2, 0))
        if self.bias.any():
            scores = graph.add(Add(), scores, graph.constant(self.bias))
        masks = list(node.inputs[3:])
        if self.causal:
            causal = graph.constant(self.causal_mask(scores.shape))
            masks = [graph.add(Mul(), *masks, causal) if masks else causal]
        shares = graph.add((MaskedSoftmax if masks else Softmax)(last), scores, *masks)
        y = graph.add(MatMul(), shares, moved(v, 1, 0, 2))
        return graph.add(Reshape(node.shape), moved(y, 1, 0, 2))


@dataclass(frozen=True, eq=False)
class IntAttention(MultiHead):
    """Attention in integers, whose result has the step of the values.

    Each row of scores, `queries @ keys.T + bias`, is exact. A score that lies `gap` below the
    greatest of its row has the weight `2**-t`, where `t` is `(gap >> shift) * multiplier` with 26
    fraction bits. A row's weights are shifted down until they sum to about 16 bits, and the
    weighted sum of the values is divided by that sum. Every step fits 32 bits.
    """

    name = "int_attention"
    form = Form.INTEGER

    HIDDEN_SCORE = -(2**30)  # below every real score
    GREATEST_VALUE = 2**14  # times weights that sum to under 2**17
    MOST_KEYS = 2**15
    EXPONENT_BITS = 26
    # 2**-f is 1 - f * (a - f * (b - f * c)) to within 1e-4 for f from 0 to 1: a minimax fit with
    # both ends fixed. These are 1, a, b and c, with 16 fraction bits and room left to round up.
    POLYNOMIAL = (65533, 45311, 15109, 2564)

    multiplier: int = 1
    shift: int = 0
    bias: Ints = default(0)

    @property
    def bias_shape(self) -> Shape:
        return self.bias.shape

    @property
    def widest_gap(self) -> int:
        """Where `gap >> shift` is clamped, so that `t` stays under 32."""
        return (31 << self.EXPONENT_BITS) // self.multiplier

    def score_magnitude(self, node: Node) -> int:
        q, k = node.inputs[:2]
        products = q.type.channels // self.heads * q.bounds.magnitude * k.bounds.magnitude
        return products + max(int(self.bias.max()), -int(self.bias.min()))

    def check(self, node: Node) -> None:
        q, k, v = node.inputs[:3]
        require(max(q.bounds.signed_bits, k.bounds.signed_bits) <= 16, "it multiplies 16 bits")
        require(self.score_magnitude(node) < -self.HIDDEN_SCORE, "its scores must fit 31 bits")
        require(v.bounds.magnitude <= self.GREATEST_VALUE, "its values must fit 15 bits")
        require(k.shape[-2] <= self.MOST_KEYS, f"it takes at most {self.MOST_KEYS} keys")
        require(0 < self.multiplier <= 31 << self.EXPONENT_BITS, "its multiplier is out of range")
        require(0 <= self.shift <= 30, "shift must be 0 to 30")

    def bounds(self, node: Node) -> Bounds:
        """A mean of the values, but for rounding: the reciprocal errs towards zero."""
        return node.inputs[2].bounds.with_zero() + Bounds(np.asarray(-1), np.asarray(1))

    def weights(self, scores: Array) -> Array:
        """For each row of int32 scores, weights of 15 bits whose sum is 2**14 to 2**17."""
        peak = scores.max(-1, keepdims=True)
        t = np.minimum((peak - scores) >> self.shift, self.widest_gap) * self.multiplier
        fraction = (t >> self.EXPONENT_BITS - 15) & 0x7FFF
        power: Array = np.asarray(self.POLYNOMIAL[-1], np.int32)
        for coefficient in self.POLYNOMIAL[-2::-1]:
            power = coefficient - (power * fraction >> 15)
        weights = ((power >> (t >> self.EXPONENT_BITS)) + 1) >> 1
        weights[(scores == self.HIDDEN_SCORE) & (peak != self.HIDDEN_SCORE)] = 0
        excess = np.frexp(weights.sum(-1, keepdims=True) >> 16)[1]
        return np.asarray((weights + (1 << excess >> 1)) >> excess)

    def kernel(self, node: Node) -> Kernel:
        def of_sample(*operands: Array) -> Array:
            q, k, v = map(self.split, operands[:3])
            scores = (exact_matmul(q, k.swapaxes(-1, -2), 2**30) + self.bias).astype(np.int32)
            weights = self.weights(
                np.where(self.seen(scores, *operands[3:]), scores, self.HIDDEN_SCORE)
            )
            sums = (exact_matmul(weights, v, 2**31) + (1 << 13)) >> 14
            reciprocal = (1 << 30) // weights.sum(-1, keepdims=True)
            return self.joined((sums * reciprocal + (1 << 15)) >> 16).astype(np.int32)

        def run(*operands: Array) -> Array:  # sample by sample, since scores are large
            samples = range(max(map(len, operands)))
            return np.concatenate(
                [of_sample(*(x[i % len(x), None] for x in operands)) for i in samples]
            )

        return run
