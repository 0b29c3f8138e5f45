"""The only float in native code: from reals to the inputs' integers, and back at the outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, Array, Node
from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, c_type, round_up
from qir_backends.c.position import linear
from qir_backends.c.program import Program

_RUN = 384  # the fewest elements in an inner loop that is worth vectorising
_VECTOR = 64  # elements that the widest vectors take at once
_ROUNDINGS = {
    "half_even": "rint(q)",
    "half_up": "floor(q) + (q - floor(q) >= 0.5)",
    "half_away": "copysign(floor(fabs(q)) + (fabs(q) - floor(fabs(q)) >= 0.5), q)",
    "half_zero": "copysign(floor(fabs(q)) + (fabs(q) - floor(fabs(q)) > 0.5), q)",
    "floor": "floor(q)",
    "ceil": "ceil(q)",
    "zero": "trunc(q)",
    "away": "copysign(ceil(fabs(q)), q)",
}


class _Elements:
    """The loops over a tensor: `o` over runs, and `i` within one."""

    def __init__(self, code: Code, node: Node) -> None:
        self.code, self.shape = code, node.shape
        # Steps and zero points change along a run in the same way for every run, or not at all.
        size, tails = (
            node.type.size,
            [math.prod(self.shape[i:]) for i in range(len(self.shape) + 1)],
        )
        varied = [a.shape for a in (node.type.step, node.type.zero) if a.size > 1]
        period = max((tails[-1 - len(shape)] for shape in varied), default=1)
        steady = min((tails[-1 - len(shape)] // math.prod(shape) for shape in varied), default=size)
        lengths = (n for n in range(_RUN, 4 * _RUN, _VECTOR) if size % n == 0)
        inner = max(n for n in tails if n < _RUN)
        outer = min((n for n in tails if n >= _RUN), default=size)
        fallback = next(
            (n for n in range(round_up(_RUN, inner), outer, inner) if outer % n == 0), outer
        )
        self.run = next((n for n in lengths if n % period == 0 or steady % n == 0), fallback)
        self.runs = node.type.size // self.run

    def of(self, array: Array, dtype: type[np.generic]) -> str:
        """The current element of an array that broadcasts to the tensor."""
        table = np.broadcast_to(array, self.shape).reshape(self.runs, self.run)
        table = table[:1] if (table == table[:1]).all() else table
        table = table[:, :1] if (table == table[:, :1]).all() else table
        rows, columns = table.shape
        row = "o"
        if rows > 1 and columns > 1:  # as after a concatenation, where few runs differ
            table, numbers = np.unique(table, axis=0, return_inverse=True)
            row = f"{self.code.constant(numbers.astype(np.int32))}[o]"
        index = linear((row, columns * (rows > 1)), ("i", int(columns > 1)))
        return f"{self.code.constant(table.astype(dtype))}[{index}]"

    @contextmanager
    def each_run(self, source: str, source_type: str, target: str, type: str) -> Iterator[None]:
        with self.code.loop("o", self.runs):
            self.code.line(f"const {source_type} *restrict from = {source} + o * {self.run};")
            self.code.line(f"{type} *restrict to = {target} + o * {self.run};")
            yield


def take_inputs(program: Program) -> str:
    """The function that fills the inputs from a sample of float32 batches, and says whether any
    was NaN or infinite."""
    code = Code(program.unit)
    code.line("int refused = 0;")
    for port, buffer in enumerate(program.schedule.inputs.values()):
        reals = f"(const float *)arrays[{port}] + sample * {buffer.node.type.size}"
        elements = _Elements(code, buffer.node)
        with elements.each_run(reals, "float", buffer.row("0"), c_type(buffer.dtype)):
            if _estimate(code, buffer, elements):
                code.line("if (!doubtful) continue;")
            with code.loop("i", elements.run):
                code.line("refused |= !(fabsf(from[i]) < INFINITY);")
                code.line(f"to[i] = {_admitted(code, buffer.node, elements)};")
    code.line("return refused;")
    return code.function(
        "static QIR_SEPARATE int take_inputs(uint8_t *arena, void *const *arrays, long sample)"
    )


def _admitted(code: Code, node: Node, elements: _Elements) -> str:
    """`Input.admit`, and the zero point."""
    assert isinstance(node.op, ops.Input)
    dtype = node.type.dtype
    if dtype == BIPOLAR:
        return "from[i] >= 0 ? 1 : -1"
    code.line(f"double q = from[i] / {elements.of(node.type.step, np.float64)};")
    code.line(f"q = {_ROUNDINGS[node.op.rounding]};")
    if dtype.bits < 32 + dtype.signed:
        code.line(f"q += {elements.of(node.type.zero, np.float64)};")
        code.line(f"q = q > {dtype.lo} ? q : {dtype.lo};")
        return f"(int32_t)(q < {dtype.hi} ? q : {dtype.hi})"
    code.line("const __int128 whole = (int64_t)(q > -0x1p62 ? q < 0x1p62 ? q : 0x1p62 : -0x1p62);")
    code.line(f"const __int128 sum = whole + {elements.of(node.type.zero, np.int64)};")
    return f"sum > {dtype.hi} ? {dtype.hi} : sum > {dtype.lo + 1} - 1 ? sum : {dtype.lo + 1} - 1"


def _estimate(code: Code, buffer: Buffer, elements: _Elements) -> bool:
    """Try a run in float32, without division. It stands unless something comes near a tie."""
    node, type = buffer.node, buffer.node.type
    assert isinstance(node.op, ops.Input)
    reach = node.bounds.magnitude + 1
    ordinary = (abs(np.log2(type.step)) < 100).all() and node.op.rounding.startswith("half")
    if type.dtype == BIPOLAR or reach > 2**10 or not ordinary:
        return False
    code.line("uint32_t furthest = 0;")
    with code.loop("i", elements.run):
        code.line(f"const float q = from[i] * {elements.of(1 / type.step, np.float32)};")
        # Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits.
        magic = np.float32(1.5 * 2**23)
        code.line(f"const float magic = {elements.of(magic + type.zero, np.float32)};")
        code.line("const union { float real; int32_t bits; } sum = {q + magic};")
        code.line("const float nearest = sum.real - magic;")
        code.line("const union { float real; uint32_t bits; } far = {fabsf(q - nearest)};")
        code.line("furthest = far.bits > furthest ? far.bits : furthest;")
        lo, hi = (int(magic.view(np.int32)) + end for end in (type.dtype.lo, type.dtype.hi))
        code.line(f"int32_t whole = sum.bits > {lo} ? sum.bits : {lo};")
        code.line(f"whole = whole < {hi} ? whole : {hi};")
        code.line(f"to[i] = ({c_type(buffer.dtype)})whole;")
    # Two roundings of float32 move a quotient by less than this. NaN has the highest bits of all.
    limit = np.float32(0.5 - reach * 1.25 * 2.0**-23 - 2.0**-24).view(np.uint32)
    code.line(f"const int doubtful = furthest >= {limit}u;")
    return True


def give_outputs(program: Program, *, stored: bool) -> str:
    """The function that copies the outputs to a sample of batches: as reals, or as `stored`."""
    code = Code(program.unit)
    for port, buffer in enumerate(program.schedule.outputs.values()):
        type, kept = buffer.node.type, c_type(buffer.dtype)
        given = kept if stored else "float"
        target = f"({given} *)arrays[{port}] + sample * {type.size}"
        if stored:
            code.line(f"memcpy({target}, {buffer.row('0')}, {buffer.bytes});")
            continue
        elements = _Elements(code, buffer.node)
        with elements.each_run(buffer.row("0"), kept, target, given), code.loop("i", elements.run):
            wide = max(buffer.node.bounds.signed_bits, type.dtype.bits + 1) > 31
            zero = elements.of(type.zero, np.int64 if wide else np.int32)
            code.line(f"to[i] = (float)(from[i] - {zero}) * {elements.of(type.step, np.float32)};")
    signature = "QIR_LAYER give_outputs(uint8_t *arena, void *const *arrays, long sample)"
    return code.function(signature)
