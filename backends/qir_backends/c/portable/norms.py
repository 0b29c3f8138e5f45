"""Norms, a few rows at a time. `IntNormalize` explains the arithmetic."""

from __future__ import annotations

from dataclasses import replace

from qir import lowers, ops
from qir.ir import Node
from qir_backends.c.code import Code, literal
from qir_backends.c.kernel import Kernel, Tile
from qir_backends.c.portable.transformers import Rows
from qir_backends.c.schedule import Layer

_ROWS = 8  # whose roots are found together: each alone is a long chain of dependent steps


def write_statistics(kernel: Kernel, code: Code, rows: int) -> None:
    """Fill the arrays `means` and `reciprocals` for so many rows from `x` on. No loop over
    channels or over rows has a branch, so compilers vectorise them."""
    head: Node[ops.IntNormalize] = kernel.layer.head  # type: ignore[assignment]
    op, (source,), count = head.op, head.inputs, head.type.channels
    size, least = source.bounds.magnitude, source.bounds.least
    most = max(count * op.deviation(head) ** 2 + op.epsilon, op.floor)
    code.line(f"int32_t means[{rows}];")
    code.line(f"int64_t rests[{rows}], roots[{rows}] = {{0}};")
    with code.loop("r", rows):
        wide = "int32_t" if 2 * count * (size + 1) < 2**31 else "int64_t"
        total, squares = code.variable(wide, "0"), code.variable("uint64_t", "0")
        with code.loop("c", count):
            at = replace(kernel.at, x="(x + r)")
            x = code.variable("const int32_t", f"(int32_t){kernel.value(code, source, at)}")
            code.line(f"{total} += {x};")
            square = f"(uint32_t)({x} * {x})" if size**2 < 2**31 else f"(int64_t){x} * {x}"
            code.line(f"{squares} += {square};")
        # Counted from the least value, the sum is not negative, so that `/` rounds it down.
        lifted = f"(u{wide})({total} + {literal(count // 2 - count * least)})"
        mean = f"(int32_t)({lifted} / {count}) + {literal(least)}" if op.centered else "0"
        code.line(f"const int64_t mean = means[r] = {mean};")
        about_mean = f"(int64_t){squares} + mean * (mean * {count} - 2 * (int64_t){total})"
        code.line(f"const int64_t power = {about_mean} + {op.epsilon};")
        code.line(f"rests[r] = (power < {op.floor} ? {op.floor} : power) - 1;")
    # The roots of one less, rounded down, a bit at a time.
    first = 4 ** ((most.bit_length() - 1) // 2)
    with code.block(f"for (int64_t bit = {first}; bit; bit >>= 2)"), code.loop("r", rows):
        code.line("const int64_t trial = roots[r] + bit, fits = -(int64_t)(rests[r] >= trial);")
        code.line("rests[r] -= trial & fits;")
        code.line("roots[r] = (int64_t)((uint64_t)roots[r] >> 1) + (bit & fits);")
    type = product_type(head)
    code.line(f"{type} reciprocals[{rows}];")
    with code.loop("r", rows):
        code.line(f"reciprocals[r] = {1 << op.bits + op.SHIFT} / (({type})roots[r] + 1);")


def product_type(head: Node[ops.IntNormalize]) -> str:
    op = head.op
    most = max(head.type.channels * op.deviation(head) ** 2 + op.epsilon, op.floor)
    return "int32_t" if op.bits + op.SHIFT <= 30 and most < 2**61 else "int64_t"


@lowers(ops.IntNormalize, to="c")
class Normalization(Rows):
    head: Node[ops.IntNormalize]

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.tile = self.tile._replace(x=min(_ROWS, self.extent.x))

    def compute(self, code: Code, tile: Tile) -> None:
        write_statistics(self, code, tile.x)
        at, shift = replace(self.at, x="(x + r)"), self.head.op.SHIFT
        with code.loop("r", tile.x), code.loop("c", tile.c):
            d = f"((int32_t){self.value(code, self.head.inputs[0], at)} - means[r])"
            self.finish(
                code, at, f"(int32_t)(({d} * reciprocals[r] + {1 << shift - 1}) >> {shift})"
            )
