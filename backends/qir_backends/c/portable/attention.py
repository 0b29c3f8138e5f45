"""Attention, with one row of scores at a time. `IntAttention` explains the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from qir import lowers, ops
from qir.ir import Node
from qir_backends.c.code import Code
from qir_backends.c.kernel import Kernel, Tile
from qir_backends.c.portable.transformers import Rows
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer


@dataclass(frozen=True)
class RowSoftmax:
    """The weights of one `query` of the group `y` and the head `h`, for its first `keys`. It works
    in the int32 array `row`, in loops with no branch, which compilers vectorise."""

    kernel: Kernel
    head: Node[ops.IntAttention]
    query: str
    keys: str
    spare: int = 0  # elements after the keys, which make the loops whole vectors and get any weight

    def write(self, code: Code, product: Callable[[], str], result: str) -> str:
        """`product` writes the code for the query times the key `s`. The weights end in the array
        `result`; what is returned is the reciprocal of their sum."""
        self._scores(code, product)
        # The spare elements take the peak's weight, which is known, and so left out of the sums.
        op, length = self.head.op, linear((self.keys, 1), offset=self.spare)
        greatest = op.POLYNOMIAL[0] + 1 >> 1
        if self.spare:
            code.line(f"for (int s = {self.keys}; s < {length}; s++) row[s] = peak;")
        code.line(f"int32_t total = {-self.spare * greatest};")
        with code.loop("s", length):
            self._power(code)
        code.line("int excess = 0;")
        code.line("while (total >> 16 >> excess) excess++;")
        code.line("const int32_t half = (int32_t)1 << excess >> 1;")
        code.line(f"total = {-self.spare} * (({greatest} + half) >> excess);")
        with code.loop("s", length):
            weight = code.variable("const int32_t", "(row[s] + half) >> excess")
            code.line(f"{result}[s] = (int16_t){weight};")
            code.line(f"total += {weight};")
        return f"{1 << 30} / total"

    def _scores(self, code: Code, product: Callable[[], str]) -> None:
        op, (q, k, _, *masks) = self.head.op, self.head.inputs
        shape = op.scores_shape(q.shape, k.shape)
        at = Position.of(shape, ["y", "h", self.query, "s"][-len(shape) :])
        code.line(f"int32_t peak = {op.HIDDEN_SCORE};")
        with code.loop("s", self.keys):
            score = code.variable("int32_t", code.plus(product(), op.bias, at))
            seen = [f"({self.kernel.value(code, x, at.within(x.shape))} > 0)" for x in masks]
            if seen := seen + [f"(s <= {self.query})"] * op.causal:
                code.line(f"{score} = ({' & '.join(seen)}) ? {score} : {op.HIDDEN_SCORE};")
            code.line(f"row[s] = {score};")
            code.line(f"peak = {score} > peak ? {score} : peak;")

    def _power(self, code: Code) -> None:
        """The polynomial is in high halves of 16-bit products, of which vectors hold the most."""
        op = self.head.op
        code.line(f"int32_t t = (peak - row[s]) >> {op.shift};")
        code.line(f"t = (t < {op.widest_gap} ? t : {op.widest_gap}) * {op.multiplier};")
        code.line(f"const uint16_t fraction = (uint16_t)(t >> {op.EXPONENT_BITS - 16}) & 0xfffe;")
        code.line(f"uint16_t sum = {op.POLYNOMIAL[-1]};")
        for coefficient in op.POLYNOMIAL[-2::-1]:
            code.line(
                f"sum = (uint16_t)({coefficient} - (uint16_t)((uint32_t)sum * fraction >> 16));"
            )
        code.line(f"int32_t power = (((int32_t)sum >> (t >> {op.EXPONENT_BITS})) + 1) >> 1;")
        if op.causal or self.head.inputs[3:]:
            code.line(f"power &= -(int32_t)((row[s] != {op.HIDDEN_SCORE}) | (row[s] == peak));")
        code.line("total += row[s] = power;")


@lowers(ops.IntAttention, to="c")
class Attention(Rows):
    """Reads each head's keys and values where they lie."""

    head: Node[ops.IntAttention]
    streams = False

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        q, k, v = self.head.inputs[:3]
        self.keys, heads = k.shape[-2], self.head.op.heads
        self.depth, self.width = q.type.channels // heads, v.type.channels // heads
        self.scratch_bytes = 4 * (self.keys + self.width)

    def compute(self, code: Code, tile: Tile) -> None:
        v, channel = self.head.inputs[2], linear(("h", self.width), ("j", 1))
        # Hidden keys have no weight, so a causal row ends at its own token. With a mask too, all
        # of a row can be hidden, and then every key counts.
        ends_early = self.head.op.causal and len(self.head.inputs) == 3
        keys = f"(x < {self.keys} ? x + 1 : {self.keys})" if ends_early else str(self.keys)
        code.line(f"int32_t *const row = (void *)scratch, *const sums = row + {self.keys};")
        with code.loop("h", self.head.op.heads):
            softmax = RowSoftmax(self, self.head, "x", keys)
            reciprocal = softmax.write(code, lambda: self._product(code), "row")
            code.line(f"const int32_t reciprocal = {reciprocal};")
            code.line(f"for (int j = 0; j < {self.width}; j++) sums[j] = {1 << 13};")
            with code.loop("s", keys):
                code.line("const int16_t weight = (int16_t)row[s];")
                value = self.value(code, v, Position(v.shape, "y", "s", channel))
                with code.loop("j", self.width):
                    code.line(f"sums[j] += (int32_t)weight * (int16_t){value};")
            with code.loop("j", self.width):
                mean = f"((sums[j] >> 14) * reciprocal + {1 << 15}) >> 16"
                self.finish(code, replace(self.at, c=channel), mean)

    def _product(self, code: Code) -> str:
        (q, k), channel = self.head.inputs[:2], linear(("h", self.depth), ("j", 1))
        total = code.variable("int32_t", "0")
        with code.loop("j", self.depth):
            a = self.value(code, q, Position(q.shape, "y", "x", channel))
            b = self.value(code, k, Position(k.shape, "y", "s", channel))
            code.line(f"{total} += (int32_t)(int16_t){a} * (int16_t){b};")
        return total
