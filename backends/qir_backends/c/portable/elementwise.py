"""A layer's chain of elementwise nodes, one element at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qir import lowers, ops
from qir.ir import BIPOLAR, Array, Bounds, Node
from qir_backends.c.code import Code, arithmetic_type, literal, narrowed, string, wrapped
from qir_backends.c.kernel import Kernel, Tile
from qir_backends.c.position import Position, linear
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.schedule import Copy

_FEW_THRESHOLDS = 7  # up to here, comparing with each is faster than searching
_NO_OFFSET = np.zeros((), np.int64)
_FORMULAS: dict[type, str] = {
    ops.Add: "{0} + {1}",
    ops.Sub: "{0} - {1}",
    ops.Mul: "{0} * {1}",
    ops.Div: "{1} ? {0} / {1} : 0",
    ops.Maximum: "{0} > {1} ? {0} : {1}",
    ops.Minimum: "{0} < {1} ? {0} : {1}",
}


class Element(NamedTuple):
    """What the C of an elementwise op is given as `out`: the function so far, and the place."""

    code: Code
    at: Position


class ScalarKernel(Kernel):
    """A layer with no head. Subclasses compute a head, and hand its elements to `finish`."""

    fuses = streams = packs = True

    def compute(self, code: Code, tile: Tile) -> None:
        self.finish(code, self.at)

    def finish(self, code: Code, at: Position, head: str | None = None) -> None:
        """Run the chain on the value `head` (after the pool, if there is one), and store it."""
        layer = self.layer
        values: dict[Node, str] = {}
        if head is not None:
            first = layer.pool or layer.head
            assert first
            values[first] = code.variable(arithmetic_type(first.bounds), head)
        for node in layer.chain:
            for x in node.inputs:
                if x not in values:
                    value = self.value(code, x, at.within(x.shape))
                    values[x] = code.variable(arithmetic_type(x.bounds), value)
            lowering = node.op.lowering("c")
            assert lowering
            value = lowering(node, Element(code, at), *(values[x] for x in node.inputs))
            values[node] = code.variable(arithmetic_type(node.bounds), value)
        for node in layer.nodes[bool(layer.pool) : -1]:
            tap(code, node, at, values[node])
        result = layer.result
        wide = "(int64_t)" * (result.type.dtype.bits > 31 and bool(result.type.zero.any()))
        code.line(layer.output.store(at, code.plus(wide + values[result], result.type.zero, at)))


@lowers(*_FORMULAS, to="c")
def _binary(node: Node, out: Element, *operands: str) -> str:
    type = arithmetic_type(node.bounds, *(x.bounds for x in node.inputs))
    return _FORMULAS[node.op.__class__].format(*(f"({type}){x}" for x in operands))


lowers(Copy, to="c")(lambda node, out, x: x)


def tap(code: Code, node: Node, at: Position, value: str, offset: Array = _NO_OFFSET) -> None:
    """Show a value, which is `offset` too high, to the macro `QIR_TAP` if the user defines it."""
    zero = node.type.zero - offset
    if zero.size > 1:  # an array that only taps use must not take flash without them
        flat = ", ".join(map(str, zero.ravel().tolist()))
        value = f"{value} + ((const int64_t[]){{{flat}}})[{at.within(zero.shape).flat}]"
    elif zero:
        value = f"{value} + {literal(int(zero))}"
    code.line(f"QIR_TAP({string(node.name)}, {at.flat}, (int64_t){value});")


def clamp(code: Code, value: str, known: Bounds, limits: Bounds, at: Position) -> None:
    for needed, beyond, limit in (
        (known.lo < limits.lo, "<", limits.lo),
        (known.hi > limits.hi, ">", limits.hi),
    ):
        if np.any(needed):
            end = code.variable(arithmetic_type(Bounds(limit, limit)), code.element(limit, at))
            code.line(f"{value} = {value} {beyond} {end} ? {end} : {value};")


@lowers(ops.Rescale, to="c")
def _rescale(node: Node[ops.Rescale], out: Element, *values: str) -> str:
    (code, at), op, operands = out, node.op, list(values)
    rule = Rescaling.of(node, [_NO_OFFSET] * len(operands), _NO_OFFSET)
    minds_ties = op.rounding in ("half_even", "half_away")
    narrow = None if minds_ties else rule.in_32_bits()
    if narrow:
        rule = narrow
        if (i := rule.clamped) is not None:
            operands[i] = code.variable("int32_t", operands[i])
            clamp(code, operands[i], node.inputs[i].bounds, rule.operands[i], at)
    bits = 32 if narrow else 64
    type, cast = f"int{bits}_t", "(uint32_t)" if narrow else "(int64_t)"
    terms = [
        f"{cast}{x} * {cast}{code.element(wrapped(m, bits), at)}"
        for x, m in zip(operands, rule.multipliers, strict=True)
    ]
    terms.append(cast + code.element(wrapped(rule.bias, bits), at))
    total = code.variable(type, f"({type})({' + '.join(terms)})")
    shift = code.element(rule.shift, at)
    shifted = rule.shifted
    if minds_ties:
        # The total holds the rounding term, so a tie leaves its low bits zero.
        tie = f"{shift} > 0 && ({total} & (((int64_t)1 << {shift}) - 1)) == 0"
        down = f"{total} <= 0" if op.rounding == "half_away" else f"({total} >> {shift} & 1)"
        code.line(f"{total} -= {tie} && {down};")
        shifted = replace(shifted, lo=shifted.lo - 1)
    code.line(f"{total} >>= {shift};")
    clamp(code, total, shifted, rule.limits, at)
    return total


def _channel_row(array: Array, at: Position) -> str:
    """Where the channel's row starts in an array of one row, or of one for each channel."""
    return linear((at.c, array.shape[-1] * (array.size > array.shape[-1])))


@lowers(ops.Staircase, to="c")
def _staircase(node: Node[ops.Staircase], out: Element, x: str) -> str:
    (code, at), op = out, node.op
    reach = node.inputs[0].bounds.magnitude + 1
    type = "int32_t" if reach < 2**31 else "int64_t"
    x = code.variable(type, f"({type}){x} * {code.element(op.sign, at)}")
    count = op.thresholds().shape[-1]
    if isinstance(op, ops.SpacedThreshold):
        gamma, delta = code.element(op.gamma, at), code.element(op.delta, at)
        ratios = code.constant(narrowed(op.ratios))
        form = f"((int32_t){ratios}[{{}}] * (int32_t){gamma} + (int32_t){delta}) >> {op.shift}"
    else:
        reach = min(reach, 2**63 - 1)
        table = np.clip(op.thresholds(), -reach, reach)
        form = f"({type}){code.constant(narrowed(table))}[{_channel_row(table, at)} + {{}}]"
    if count <= _FEW_THRESHOLDS:
        reached = "(" + " + ".join(f"({x} >= {form.format(i)})" for i in range(count)) + ")"
    else:
        reached = code.variable("int", "0")
        with code.block(f"for (int leap = {1 << count.bit_length() - 1}; leap; leap >>= 1)"):
            further = code.variable("const int", f"{reached} + leap")
            code.line(f"const int next = {further} < {count} ? {further} : {count};")
            code.line(f"{reached} = {x} >= {form.format('next - 1')} ? next : {reached};")
    if node.type.dtype == BIPOLAR:
        return f"2 * {reached} - 1"
    return f"({arithmetic_type(node.bounds)}){reached} + {literal(op.base)}"


@lowers(ops.Table, to="c")
def _table(node: Node[ops.Table], out: Element, x: str) -> str:
    (code, at), op = out, node.op
    known = node.inputs[0].bounds
    x = code.variable(arithmetic_type(known, op.domain), x)
    clamp(code, x, known, op.domain, at)
    distance = f"{x} < 0 ? -{x} : {x}" if op.mirrored else f"{x} - {literal(op.start)}"
    position = code.variable("int32_t", f"(int32_t)({distance})")
    entries = f"(int32_t){code.constant(narrowed(op.entries))}[{_channel_row(op.entries, at)} + "
    below = f"{entries}({position} >> {op.shift})]"
    if not op.shift:
        return below
    mask, half = (1 << op.shift) - 1, 1 << op.shift >> 1
    above = f"{entries}(int32_t)(((uint32_t){position} + {mask}) >> {op.shift})]"
    type = "int32_t" if op.interpolates_in_32_bits else "int64_t"
    rise, fraction = f"({type}){above} - {below}", f"({position} & {mask})"
    if op.is_bowed:
        bow = f"({type}){code.constant(narrowed(op.bows))}[{position} >> {op.shift}]"
        rise += f" + (({bow} * ({mask + 1} - {fraction}) + {half}) >> {op.shift})"
    return f"{below} + ((({rise}) * {fraction} + {half}) >> {op.shift})"
