"""Tables, looked up in memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Node
from qir_backends.c.code import wrapped
from qir_backends.c.kernel import demand
from qir_backends.c.position import Position
from qir_backends.c.vector.emitters import Emitter, clamp, in_turn, plus, with_constant
from qir_backends.c.vector.simd import Simd


def gathered_table(node: Node, op: ops.Table, offset: Array) -> Emitter:
    """For an operand that is held plus `offset`."""
    entries = np.atleast_2d(op.entries).astype(np.int64)
    rises = np.diff(entries, append=entries[:, -1:])
    demand((int(abs(rises).max()) + 1) << op.shift < 2**31 and op.start + op.span < 2**31)
    ends = Bounds(np.array(op.start), np.array(op.start + op.span))
    position = in_turn(
        with_constant("sub", offset, offset),
        clamp(node.inputs[0].bounds, ends),
        plus(np.array(-op.start)),
    )
    rows = np.arange(len(entries)) * entries.shape[1]
    # Lanes past the last channel hold anything, so every index is forced into the table.
    index = in_turn(plus(rows), with_constant("min_unsigned", np.array(entries.size - 1)))
    # If each takes 16 bits, one gather fetches an entry with its rise.
    both = op.shift and max(Bounds.spanning(x).signed_bits for x in (entries, rises)) <= 16

    def fetched(simd: Simd, entry: str) -> tuple[str, str]:
        if not both:
            below, rise = (
                simd.gather(simd.code.constant(wrapped(x)), entry) for x in (entries, rises)
            )
            return below, rise
        pair = simd.gather(simd.code.constant(wrapped(entries << 16 | rises & 0xFFFF)), entry)
        halves = pair, simd.shift("shift_left", pair, 16)
        below, rise = (simd.shift("shift_right", x, 16) for x in halves)
        return below, rise

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        position_of, index_of = position(simd, at), index(simd, at)

        def apply(x: str) -> str:
            place = position_of(x)
            whole = simd.shift("shift_right_unsigned", place, op.shift) if op.shift else place
            entry = index_of(whole)
            if not op.shift:
                return simd.gather(simd.code.constant(wrapped(entries)), entry)
            below, rise = fetched(simd, entry)
            rise = simd.op("mul", rise, simd.op("and", place, simd.splat((1 << op.shift) - 1)))
            rise = simd.op("add", rise, simd.splat(1 << op.shift >> 1))
            return simd.op("add", below, simd.shift("shift_right", rise, op.shift))

        return apply

    return emitter
