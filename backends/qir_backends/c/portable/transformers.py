"""Matrix products, embeddings and rankings.

Each inner loop runs along channels with no branch, in 32 bits wherever the ranges allow,
which is what compilers vectorise.
"""

from __future__ import annotations

from contextlib import ExitStack

from qir import lowers, ops
from qir.ir import Node, constant_values
from qir_backends.c.code import Code, arithmetic_type, literal
from qir_backends.c.kernel import Tile
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.portable.pooling import Accumulating
from qir_backends.c.portable.statements import Tensor
from qir_backends.c.portable.weights import Coding
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer


class Rows(ScalarKernel):
    """Computes all the channels of one position at a time."""

    order = "yx"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert layer.head
        self.head: Node = layer.head
        self.tile = Tile(1, 1, self.extent.c)
        self.split = "y" if self.extent.y > 1 else "x"


@lowers(ops.MatMul, to="c")
class MatrixProduct(Accumulating):
    streams = False

    def accumulate(self, code: Code, at: Position, count: int) -> None:
        (a, b), (*leading, row, column) = self.head.inputs, at.coordinates
        left = Position.of(a.shape, [*leading, row, "i"][-len(a.shape) :])
        right = Position.of(b.shape, [*leading, "i", column][-len(b.shape) :])
        type = arithmetic_type(self.head.bounds, a.bounds, b.bounds)
        code.line(f"for (int j = 0; j < {count}; j++) acc[j] = 0;")
        with code.loop("i", a.type.channels):
            factor = code.variable(f"const {type}", self.value(code, a, left))
            with code.loop("j", count):
                code.line(f"acc[j] += {factor} * {self.value(code, b, right)};")


@lowers(ops.Embedding, to="c")
class Lookup(Rows):
    streams = False

    def compute(self, code: Code, tile: Tile) -> None:
        indices, table = self.head.inputs
        at = Position.of(indices.shape, self.at.coordinates[:-1])
        last, type = table.shape[0] - 1, arithmetic_type(indices.bounds)
        index = code.variable(type, self.value(code, indices, at))
        row = code.variable(
            "const int32_t", f"{index} < 0 ? 0 : {index} > {last} ? {last} : {index}"
        )
        with code.loop("c", tile.c):
            place = linear((row, tile.c), ("c", 1))
            self.finish(
                code, self.at, Coding.of(table).element(code, constant_values(table), place)
            )


@lowers(ops.Ranking, to="c")
def _ranking(node: Node[ops.Ranking], out: Tensor, x: Tensor) -> None:
    """Each of `k` rounds finds the first greatest element that ranks after the last one found."""
    code, axis, (source,) = out.code, node.op.axis, node.inputs
    type = arithmetic_type(source.bounds)
    with ExitStack() as loops:
        at = [f"i{i}" for i in range(len(node.shape))]
        for i in range(len(at)):
            if i != axis:
                loops.enter_context(code.loop(at[i], node.shape[i]))
        code.line(f"{type} last = {literal(source.bounds.greatest)};")
        code.line("int last_place = -1;")
        with code.loop("rank", node.op.k):
            code.line(f"{type} best = 0;")
            code.line("int place = -1;")
            with code.loop(at[axis], source.shape[axis]):
                value = code.variable(f"const {type}", x.load(*at))
                later = f"{value} < last || ({value} == last && {at[axis]} > last_place)"
                with code.block(f"if (({later}) && (place < 0 || {value} > best))"):
                    code.line(f"best = {value}, place = {at[axis]};")
            code.line("last = best, last_place = place;")
            at[axis] = "rank"
            out.store("best" if isinstance(node.op, ops.TopK) else "place", *at)
