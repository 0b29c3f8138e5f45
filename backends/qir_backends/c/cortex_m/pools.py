"""Pools and reductions of bytes, four channels to a word."""

from __future__ import annotations

from dataclasses import replace

from qir import Op, ops
from qir_backends.c.code import Code
from qir_backends.c.cortex_m.assembly import NEEDS_DSP
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.pooling import Accumulating, Pooling, Reduction
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer

_WIDTH = 4
_MOST_SUMMED = 257  # bytes whose sum fits 16 bits
_GREATER = (
    '__asm__("{sign}sub8 %0, %1, %2\\nsel %0, %1, %2" : "=&r"(even) : "r"(last), "r"(word) : "cc");'
)


class _WordWide(Accumulating):
    """Keeps four maxima in the bytes of `even`, or four sums in the halves of `even` and `odd`."""

    tile = Tile(1, 1, _WIDTH)
    packs = False
    heads: tuple[type[Op], ...]  # the ops that it computes

    def __init__(self, layer: Layer) -> None:
        demand(layer.head and isinstance(layer.head.op, self.heads))
        super().__init__(layer)
        type = self.source.type
        demand(4 < type.dtype.bits <= 8 and type.channels % _WIDTH == 0 and type.zero.ndim <= 1)
        demand(self.head.type.channels == type.channels and layer.result.type.dtype.bits > 4)
        self.signed = type.dtype.signed

    def start(self, code: Code, count: int) -> None:
        code.helper(NEEDS_DSP)
        least = 0x80808080 * (self._selects and self.signed)
        code.line(f"uint32_t even = {least:#x}u{'' if self._selects else ', odd = 0'}, word;")

    def fold(self, code: Code, source: Position, count: int) -> None:
        pointer = self.layer.buffers[self.source].pointer(replace(source, c="c"))
        code.line(f"memcpy(&word, {pointer}, {_WIDTH});")
        if self._selects:
            code.line("const uint32_t last = even;")
            code.line(_GREATER.format(sign="s" if self.signed else "u"))
            return
        if self.signed:
            code.line("word ^= 0x80808080u;")
        code.line('__asm__("uxtab16 %0, %0, %1" : "+r"(even) : "r"(word));')
        code.line('__asm__("uxtab16 %0, %0, %1, ror #8" : "+r"(odd) : "r"(word));')

    def compute(self, code: Code, tile: Tile) -> None:
        self.accumulate(code, self.at, _WIDTH)
        if self._selects and not self.layer.chain:
            code.line(f"memcpy({self.layer.output.pointer(self.at)}, &even, {_WIDTH});")
            return
        zero, at = self.source.type.zero, replace(self.at, c="(c + j)")
        with code.loop("j", _WIDTH):
            if self._selects:
                stored, offset = f"({'' if self.signed else 'u'}int8_t)(even >> 8 * j)", zero
            else:
                stored = "(int32_t)((j & 1 ? odd : even) >> 8 * (j & 2) & 0xffff)"
                offset = self.source.type.size // self.head.type.size * (zero + 128 * self.signed)
            self.finish(code, at, code.plus(stored, -offset, at))


class WordMaxPool(_WordWide, Pooling):
    heads = (ops.MaxPool,)


class WordReduction(_WordWide, Reduction):
    heads = (ops.Max, ops.Sum)

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        demand(self.source.type.size <= _MOST_SUMMED * self.head.type.size)
