"""Tables, looked up in registers where they are short, and otherwise in memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Node
from qir_backends.c.code import round_up, wrapped
from qir_backends.c.kernel import demand
from qir_backends.c.position import Position
from qir_backends.c.vector.emitters import Emitter, clamp, in_turn, plus, with_constant
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.pairs import Pair, PairEmitter, Step, clamp_steps, each, in_steps
from qir_backends.c.vector.simd import Simd, byte_planes


def shuffled_table(isa: Isa, op: ops.Table, known: Bounds, offset: Array) -> PairEmitter:
    """In 16-bit lanes. A rounded high multiply takes a fraction of the rise to the next entry."""
    demand(op.entries.ndim == 1 and op.shift <= 15)
    last, shift = op.span, op.shift
    is_beyond = not op.mirrored and op.start + last > known.greatest
    if shift and last and (is_beyond or not np.ptp(op.along(np.array([last - 1, last])))):
        last -= 1  # no result changes, and that saves looking up the last entry
    ends, count = Bounds(np.asarray(op.start), np.asarray(op.start + last)), (last >> shift) + 1
    demand(count <= 256 and ends.signed_bits <= 16)
    demand(known.signed_bits <= 16 or not offset.any())
    entries, rises = op.entries[:count], op.rises[:count]
    # Small rises can be scaled up to multiply the whole place, and not just its fraction. What
    # the rest of the place then adds is a whole number, which the entry makes up for.
    by_place = not op.is_bowed and abs(rises).max() < 2**shift and last < 2**15
    if not shift:
        columns = [entries]
    elif by_place:
        columns = [entries - rises * np.arange(count), rises << 15 - shift]
    else:
        bows = np.resize(op.bows, count)
        demand((abs(rises) + abs(bows)).max() < 2**15)
        columns = [entries, rises + bows, -bows][: 2 + op.is_bowed]
    varied = sum(bool(np.ptp(plane)) for column in columns for plane in byte_planes(column))
    demand(varied * round_up(count, 16) <= isa.looked_up_bytes)
    centred = in_steps([Step("add", -offset)])
    clamps = [Step("min_unsigned", ends.hi)] if op.mirrored else clamp_steps(known, ends)
    placed = in_steps([*clamps, Step("add", -ends.lo)])
    masked = in_steps([Step("and", np.asarray(2**shift - 1))])

    def emitter(simd: Simd, pairs: list[Pair], values: list[str]) -> list[str]:
        values = centred(simd, pairs, values)
        places = placed(simd, pairs, [*map(simd.magnitude, values)] if op.mirrored else values)
        indices = [simd.shift("shift_right_unsigned", x, shift, 16) for x in places if shift]
        found = simd.look_up_words(columns[::-1], indices or places)
        results = next(found)
        if shift and not by_place:
            places = masked(simd, pairs, places)
            places = [simd.shift("shift_left", x, 15 - shift, 16) for x in places]
        for _ in columns[1:]:  # by Horner's rule
            results = each(simd, "mul_high_rounded", results, places)
            results = each(simd, "add", results, next(found))
        return results

    return emitter


def gathered_table(node: Node, op: ops.Table, offset: Array) -> Emitter:
    """In 32-bit lanes, for an operand that is held plus `offset`."""
    entries, slopes, known = np.atleast_2d(op.entries), op.rises + op.bows, node.inputs[0].bounds
    demand(op.interpolates_in_32_bits and op.domain.greatest < 2**31)
    position = in_turn(
        with_constant("sub", offset, offset), clamp(known, op.domain), plus(np.array(-op.start))
    )
    rows = np.arange(len(entries)) * entries.shape[1]
    # Lanes past the last channel hold anything, so every index is forced into the table.
    index = in_turn(plus(rows), with_constant("min_unsigned", np.array(entries.size - 1)))
    columns = [entries, slopes, -op.bows][: 1 + bool(op.shift) + op.is_bowed]

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        position_of, index_of = position(simd, at), index(simd, at)

        def apply(x: str) -> str:
            place = position_of(x)
            if op.mirrored:
                place = simd.op("max", place, simd.op("sub", simd.splat(0), place))
            whole = simd.shift("shift_right_unsigned", place, op.shift) if op.shift else place
            *others, result = _fetched(simd, columns, index_of(whole))
            fraction = simd.op("and", place, simd.splat((1 << op.shift) - 1)) if others else ""
            for other in reversed(others):  # by Horner's rule
                part = simd.plus_product(simd.splat(1 << op.shift >> 1), result, fraction)
                result = simd.op("add", other, simd.shift("shift_right", part, op.shift))
            return result

        return apply

    return emitter


def _fetched(simd: Simd, columns: list[Array], index: str) -> list[str]:
    """Columns whose bits fit a lane together share one gather."""
    found: list[str] = []
    while columns:
        widths = [Bounds.spanning(column).signed_bits for column in columns]
        tops = [int(top) for top in np.cumsum(widths) if top <= 32]
        tops = tops if tops[1:] else [32]
        fields = list(zip(columns, [0, *tops], tops, strict=False))
        packed = sum(column % 2 ** (top - low) << 32 - top for column, low, top in fields)
        lanes = simd.gather(simd.code.constant(wrapped(packed)), index)
        for _, low, top in fields:
            field = simd.shift("shift_left", lanes, low) if low else lanes
            found.append(simd.shift("shift_right", field, n) if (n := 32 - top + low) else field)
        columns = columns[len(fields) :]
    return found
