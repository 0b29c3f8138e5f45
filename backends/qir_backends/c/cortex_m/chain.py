"""Layers of elementwise nodes, such as hard-swish and tables, on the DSP instructions.

A row is computed a channel at a time, so that the channel's constants stay in registers. Each
variable holds a node's value plus an offset, which the next rescale takes off in its bias.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Node, constant_values
from qir_backends.c.code import Code, wrapped
from qir_backends.c.cortex_m.assembly import NEEDS_DSP
from qir_backends.c.cortex_m.scaling import Operand, Saturation, fit_scaling
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.elementwise import Element, ScalarKernel, clamp, tap
from qir_backends.c.position import Position, linear
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.schedule import Layer

_ZERO = np.zeros((), np.int64)
_FEWEST_COLUMNS = 4  # that repay loading a channel's constants once for all of them


class Held(NamedTuple):
    """A variable that holds a value plus `offset`."""

    name: str
    offset: Array

    def value(self, code: Code, at: Position) -> str:
        return code.variable("const int32_t", code.plus(self.name, -self.offset, at))


class DspKernel(ScalarKernel):
    """Finishes elements with the DSP instructions, if all of its chain fits 32 bits."""

    @cached_property
    def fits_registers(self) -> bool:
        tensors = {x for node in self.layer.chain for x in (node, *node.inputs)}
        widths = (b.signed_bits for x in tensors for b in (x.bounds, _stored_bounds(x)))
        return bool(tensors) and max(widths) <= 32 and all(x.type.zero.ndim <= 1 for x in tensors)

    def finish(self, code: Code, at: Position, head: str | None = None) -> None:
        if not self.fits_registers:
            super().finish(code, at, head)
            return
        code.helper(NEEDS_DSP)
        layer, held = self.layer, dict[Node, Held]()
        if head and (first := layer.pool or layer.head):
            held[first] = Held(code.variable("int32_t", head), _ZERO)
        for node in layer.chain:
            held |= {x: self._load(code, x, at) for x in node.inputs if x not in held}
            held[node] = _apply(code, node, [held[x] for x in node.inputs], at)
        for node in layer.nodes[bool(layer.pool) : -1]:
            tap(code, node, at, *held[node])
        name, offset = held[layer.result]
        code.line(layer.output.store(at, code.plus(name, layer.result.type.zero - offset, at)))

    def _load(self, code: Code, node: Node, at: Position) -> Held:
        at = at.within(node.shape)
        if node.is_constant:
            return Held(code.variable("int32_t", code.element(constant_values(node), at)), _ZERO)
        return Held(code.variable("int32_t", self.stored(code, node, at)), node.type.zero)


class Chain(DspKernel):
    """A layer with no head."""

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer)
        demand(not layer.head and self.fits_registers)
        demand(any(isinstance(x.op, ops.Rescale | ops.Table) for x in layer.chain))
        if self.extent.x >= _FEWEST_COLUMNS:
            self.order, self.tile = "ycx", Tile(1, min(unroll // 6, _FEWEST_COLUMNS), 1)

    def compute(self, code: Code, tile: Tile) -> None:
        for column in range(tile.x):
            self.finish(code, self.at.moved(columns=column))


def _stored_bounds(node: Node, offset: Array | None = None) -> Bounds:
    offset = node.type.zero if offset is None else offset
    return node.bounds.exact() + Bounds(offset, offset)


def _apply(code: Code, node: Node, operands: list[Held], at: Position) -> Held:
    op = node.op
    if isinstance(op, ops.Rescale) and op.rounding != "half_even":
        if held := _narrow_rescale(code, node, operands, at) or _rescale(code, node, operands, at):
            return held
    elif isinstance(op, ops.Table) and (held := _table(code, node, op, operands[0], at)):
        return held
    lowering = op.lowering("c")
    assert lowering
    values = (x.value(code, at.within(y.shape)) for x, y in zip(operands, node.inputs, strict=True))
    return Held(code.variable("int32_t", lowering(node, Element(code, at), *values)), _ZERO)


def _narrow_rescale(code: Code, node: Node, operands: list[Held], at: Position) -> Held | None:
    """One MLA for each operand, if the total fits 32 bits at a shift that all channels share."""
    assert isinstance(node.op, ops.Rescale)
    saturation, zero = Saturation(*node.op.stored_limits(node)), node.type.zero
    rule = Rescaling.of(node, [x.offset for x in operands], zero - saturation.origin)
    shift = int(rule.shift.max())
    rule = rule.raised(np.asarray(shift, object))
    if not saturation.fits or rule.in_32_bits() is not rule:
        return None
    terms = [
        f"(uint32_t){x.name} * (uint32_t){code.element(wrapped(m), at)}"
        for x, m in zip(operands, rule.multipliers, strict=True)
    ]
    terms.append(f"(uint32_t){code.element(wrapped(rule.bias), at)}")
    total = code.variable("int32_t", f"(int32_t)({' + '.join(terms)})")
    if rule.negative is not None:
        code.line(f"{total} -= {total} < {code.element(wrapped(rule.negative), at)};")
    shifted, limits = rule.shifted, rule.limits
    if (shifted.lo >= limits.lo).all() and (shifted.hi <= limits.hi).all():
        code.line(f"{total} >>= {shift};")
        return Held(total, zero - saturation.origin)
    _saturate(code, saturation, total, shift)
    return Held(total, zero)


def _rescale(code: Code, node: Node, operands: list[Held], at: Position) -> Held | None:
    """One SMLAL for each operand, as at the end of a tile."""
    terms = []
    for position, (x, held) in enumerate(zip(node.inputs, operands, strict=True)):
        bounds = _stored_bounds(x, held.offset)
        terms.append(Operand(position, held.offset, np.maximum(-bounds.lo, bounds.hi)))
    if not (scaling := fit_scaling(node, terms, np.arange(node.type.channels))):
        return None
    words = scaling.records.view(np.int32).T
    low, high = (code.variable("int32_t", code.element(word, at)) for word in words[:2])
    for held, lift, multiplier in zip(operands, scaling.lifts, words[2:], strict=False):
        factors = f'"r"({linear((held.name, 1 << lift))}), "r"({code.element(multiplier, at)})'
        code.line(f'__asm__("smlal %0, %1, %2, %3" : "+r"({low}), "+r"({high}) : {factors});')
    if scaling.shift is None:
        code.line(f"{high} >>= {code.element(words[-1], at)};")
    _saturate(code, scaling.saturation, high, scaling.shift or 0)
    return Held(high, node.type.zero)


def _saturate(code: Code, saturation: Saturation, variable: str, shift: int) -> None:
    text = "\\n".join(saturation.lines("%0", shift))
    code.line(f'__asm__("{text}" : "+r"({variable}));')


def _table(code: Code, node: Node, op: ops.Table, x: Held, at: Position) -> Held | None:
    """One word holds two neighbouring entries, and SMLAD takes their weighted mean."""
    entries = np.atleast_2d(op.entries)
    offset = np.asarray(-(2**15) - entries.min() if entries.max() >= 2**15 else 0)
    position = _stored_bounds(node.inputs[0], np.asarray(-op.start))
    if not 0 < op.shift <= 14 or position.signed_bits + op.mirrored > 32:
        return None
    if max(Bounds.spanning(x).signed_bits for x in (entries + offset, 2 * op.bows)) > 16:
        return None
    place = code.variable("int32_t", code.plus(x.name, -op.start - x.offset, at))
    if op.mirrored:
        code.line(f"{place} = {place} < 0 ? -{place} : {place};")
        position = Bounds(_ZERO, np.asarray(position.magnitude))
    clamp(code, place, position, Bounds(_ZERO, np.asarray(op.span)), at)
    table = code.constant(np.pad(entries + offset, [(0, 0), (0, 1)]).astype(np.int16))
    row = linear((at.c, (entries.shape[1] + 1) * (len(entries) > 1)))
    pair = code.variable("int32_t", "0")
    code.line(f"memcpy(&{pair}, {table} + {row} + ({place} >> {op.shift}), 4);")
    fraction, whole = f"({place} & {(1 << op.shift) - 1})", 1 << op.shift
    added = str(whole // 2)
    if op.is_bowed:
        bow = f"{code.constant(op.bows.astype(np.int16))}[{place} >> {op.shift}]"
        added += f" + (({bow} * ({whole} - {fraction}) + {added}) >> {op.shift}) * {fraction}"
    # The halves of the weights are `whole - fraction` and `fraction`.
    operands = f'"+r"({pair}) : "r"({fraction} * 65535 + {whole}), "r"({added})'
    code.line(f'__asm__("smlad %0, %0, %1, %2" : {operands});')
    return Held(code.variable("int32_t", f"{pair} >> {op.shift}"), offset)
