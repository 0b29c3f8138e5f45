"""The vector operations in AVX2 and in AVX-512. Methods take operands in Intel's order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qir.ir import Array
from qir_backends.c.code import wrapped
from qir_backends.c.vector.simd import Memory, Operand, Operation, Shift, Simd, Wide

MACROS = """\
#ifdef __clang__ /* given the choice, it would put every operand in memory */
#define RM R
#else
#define RM R "m"
#endif
#define OP1(m, r, a) V r; __asm__(m " %1, %0" : "=" R(r) : R(a))
#define OP2(m, r, a, b) V r; __asm__(m " %2, %1, %0" : "=" R(r) : R(a), RM(b))
#define OP2M(m, r, a, p, n) V r; __asm__ volatile(m : "=" R(r) : R(a), "m"(BYTES(p, n)))
#define INTOM(m, r, a, p, n) __asm__ volatile(m : "+" R(r) : R(a), "m"(BYTES(p, n)))
#define INTO(m, r, a, b) __asm__ volatile(m " %2, %1, %0" : "+" R(r) : R(a), R(b))
#define LOAD(m, r, p, n) V r; __asm__ volatile(m " %1, %0" : "=" R(r) : "m"(BYTES(p, n)))
#define STORE(m, p, n, a) __asm__ volatile(m ", %0" : "=m"(BYTES(p, n)) : R(a))"""

_SUFFIXES = {8: "b", 16: "w", 32: "d", 64: "q"}
_SHIFTS = {"shift_left": "vpsll", "shift_right": "vpsra", "shift_right_unsigned": "vpsrl"}
_MNEMONICS = {  # with a place for the lanes' suffix
    "add": "vpadd{}",
    "sub": "vpsub{}",
    "mul": "vpmull{}",
    "mul_halves": "vpmuldq",
    "mul_high_rounded": "vpmulhrsw",
    "max": "vpmaxs{}",
    "max_unsigned": "vpmaxu{}",
    "min": "vpmins{}",
    "min_unsigned": "vpminu{}",
    "greater": "vpcmpgt{}",
    "and": "vpand",
    "or": "vpor",
    "xor": "vpxor",
    **{name: mnemonic + "v{}" for name, mnemonic in _SHIFTS.items()},
}


class X86Simd(Simd):
    """What the two spell alike."""

    def instruction(self, text: str, a: str, b: Operand | None = None) -> str:
        result = self.code.name()
        if b is None:
            self.code.line(f'OP1("{text}", {result}, {a});')
        else:
            self._write("OP2", text, result, a, b)
        return result

    def instruction_into(self, text: str, result: str, a: str, b: Operand) -> None:
        self._write("INTO", text, result, a, b)

    def _write(self, macro: str, text: str, result: str, a: str, b: Operand) -> None:
        if isinstance(b, Memory):
            text += f" %2{'%{1to16%}' * (b.size == 4)}, %1, %0"
            macro, b = f"{macro}M", f"{b.pointer}, {b.size}"
        self.code.line(f'{macro}("{text}", {result}, {a}, {b});')

    def _load(self, mnemonic: str, pointer: str, size: int) -> str:
        result = self.code.name()
        self.code.line(f'LOAD("{mnemonic}", {result}, {pointer}, {size});')
        return result

    def _store(self, text: str, pointer: str, size: int, value: str) -> None:
        self.code.line(f'STORE("{text}", {pointer}, {size}, {value});')

    def spelling(self, operation: Operation, bits: int) -> str:
        return _MNEMONICS[operation].format(_SUFFIXES[bits])

    def shift(self, operation: Shift, a: str, count: int, bits: int = 32) -> str:
        return self.instruction(f"{_SHIFTS[operation]}{_SUFFIXES[bits]} ${count},", a)

    def load(self, pointer: str, size: int = 0) -> str:
        return self._load("vmovups", pointer, self.isa.bytes)

    def broadcast(self, pointer: str, bits: int = 32) -> str:
        return self._load(f"vpbroadcast{_SUFFIXES[bits]}", pointer, bits // 8)

    def widened(self, pointer: str, dtype: np.dtype[Any], bits: int = 32) -> str:
        if (own := 8 * dtype.itemsize) == bits:
            return self.load(pointer)
        mnemonic = f"vpmov{'s' if dtype.kind == 'i' else 'z'}x{_SUFFIXES[own]}{_SUFFIXES[bits]}"
        return self._load(mnemonic, pointer, self.isa.bytes * own // bits)

    def store(self, pointer: str, value: str) -> None:
        self._store("vmovups %1", pointer, self.isa.bytes, value)

    def narrow(
        self, vectors: Sequence[str], dtype: np.dtype[Any], *, interleaved: bool, bits: int = 32
    ) -> str:
        a, b, c, d = [*vectors, *[vectors[-1]] * 3][:4]
        if dtype.itemsize == 2:
            packed = self.instruction(f"vpack{'u' if dtype.kind == 'u' else 's'}sdw", a, b)
        else:
            pairs = [(a, b), (c, d)][: (len(vectors) + 1) // 2]
            packed = self.pack_bytes([self.pack_words(*pair) for pair in pairs], dtype)
        return self.put_in_order(packed, dtype.itemsize, interleaved=interleaved)

    def pack_words(self, a: str, b: str) -> str:
        return self.instruction("vpackssdw", a, b)

    def unpack_words(self, words: str) -> tuple[str, str]:
        doubled = (self.instruction(f"vpunpck{half}wd", words, words) for half in "lh")
        a, b = (self.shift("shift_right", x, 16) for x in doubled)
        return a, b

    def pack_bytes(self, words: Sequence[str], dtype: np.dtype[Any]) -> str:
        return self.instruction(f"vpack{'u' if dtype.kind == 'u' else 's'}swb", words[0], words[-1])

    def zip_bytes(self, low: str, high: str, half: int) -> str:
        return self.instruction(f"vpunpck{'lh'[half]}bw", low, high)

    def magnitude(self, words: str) -> str:
        return self.instruction("vpabsw", words)

    def put_in_order(self, packed: str, size: int, *, interleaved: bool) -> str:
        if interleaved:
            order = np.arange(16, dtype=np.uint8).reshape(-1, 4, size)
            return self.instruction("vpshufb", packed, self.pattern(order.swapaxes(0, 1).ravel()))
        lanes = np.arange(self.isa.lanes, dtype=np.int32).reshape(-1, 4 // size, size)
        return self.instruction("vpermd", self.pattern(lanes.swapaxes(0, 1).ravel()), packed)

    def _gather(self, text: str, result: str, mask: str, table: str, index: str) -> str:
        outputs = f'"+&" R({result}), "+&" {mask}'
        self.code.line(f'__asm__("vpgatherdd {text}" : {outputs} : "r"({table}), R({index}));')
        return result


class Avx2Simd(X86Simd):
    def store_part(self, pointer: str, value: str, start: int, size: int) -> None:
        if size == 32:
            self.store(pointer, value)
        elif size == 16 and start % 16 == 0:
            self._store("vextracti128 $1, %1" if start else "vmovups %x1", pointer, 16, value)
        elif size == 8 and start % 8 == 0:
            half = value if start < 16 else self.instruction("vperm2i128 $1,", value, value)
            self._store(f"vmov{'h' if start % 16 else 'l'}ps %x1", pointer, 8, half)
        else:
            source = f"(const uint8_t *)&{self.copy(value)} + {start}"
            self.code.line(f"memcpy({pointer}, {source}, {size});")

    def select(self, a: str, b: str, mask: Array) -> str:
        bits = np.packbits(np.resize(mask, 8) < 0, bitorder="little")
        return self.instruction(f"vpblendd ${bits[0]},", a, b)

    def gather(self, table: str, index: str) -> str:
        result, mask = self.copy("{0}"), self.copy(self.splat(-1))
        return self._gather("%1, (%2,%3,4), %0", result, f"R({mask})", table, index)

    def load_table(self, pointer: str) -> str:
        return self._load("vbroadcasti128", pointer, 16)

    def shuffle(self, table: str, indices: str) -> str:
        return self.instruction("vpshufb", table, indices)

    def look_up(self, table: Array, indices: Sequence[str]) -> list[str]:
        """A shuffle looks in 16 entries, and gives 0 for a negative index. So each 16 are stored as
        their XOR with the 16 before, and the index falls by 16 from one shuffle to the next."""
        parts = np.resize(table, (-(-len(table) // 16), 16))
        changes = parts ^ np.roll(parts, 1, 0) * (np.arange(len(parts))[:, None] % 8 > 0)
        stored, found = self.code.constant(changes), list[str]()
        for n in (n for n, entries in enumerate(changes) if entries.any() or not n):
            loaded = self.load_table(f"{stored} + {16 * n}")
            more = [self.instruction("vpshufb", loaded, self._lowered(x, n)) for x in indices]
            found = [self.op("xor", *both) for both in zip(found, more, strict=True)] if n else more
        return found

    def _lowered(self, indices: str, parts: int) -> str:
        """Less 16 for each part. A byte cannot count down from over 127, so from there on the chain
        starts again."""
        if parts >= 8:
            indices = self.op("xor", indices, self.splat(0x80808080))
        less = parts % 8 * 0x10101010
        return self.instruction("vpsubsb", indices, self.splat(less)) if less else indices

    def add_weighted_bytes(self, total: str, values: str, weights: str) -> None:
        self.update(
            "add", total, pairs_summed(self, self.instruction("vpmaddubsw", values, weights))
        )


def pairs_summed(simd: Simd, words: str) -> str:
    """In each 32-bit lane, the sum of its two halves."""
    return simd.instruction("vpmaddwd", words, simd.splat(0x10001))


class Avx512Simd(X86Simd):
    def spelling(self, operation: Operation, bits: int) -> str:
        return super().spelling(operation, bits) + "d" * (operation in ("and", "or", "xor"))

    def op(self, operation: Operation, a: str, b: Operand, bits: int = 32) -> str:
        if operation != "greater":
            return super().op(operation, a, b, bits)
        result = self.copy("{0}")  # a comparison gives only a mask
        self.count_down_if_greater(result, a, str(b), bits)
        return result

    def store_part(self, pointer: str, value: str, start: int, size: int) -> None:
        if size == 64:
            self.store(pointer, value)
        elif size in (16, 32) and start % size == 0:
            shape, register = ("32x4", "x") if size == 16 else ("64x4", "t")
            text = f"vextracti{shape} ${start // size}, %1" if start else f"vmovups %{register}1"
            self._store(text, pointer, size, value)
        else:
            mask = f'"Yk"((uint64_t){(2**size - 1) << start}u)'
            base = f'"r"((uintptr_t){pointer} - {start})'
            stored = f'"=m"(BYTES({pointer}, {size}))'
            text = "vmovdqu8 %1, (%2)%{%3%}"
            self.code.line(f'__asm__ volatile("{text}" : {stored} : R({value}), {base}, {mask});')

    def select(self, a: str, b: str, mask: Array) -> str:
        result = self.copy(a)
        self.instruction_into("vpternlogd $0xd8,", result, b, self.pattern(mask))
        return result

    def count_down_if_greater(self, total: str, a: str, b: str, bits: int = 32) -> None:
        mask, lane = self.code.name(), _SUFFIXES[bits]
        text = f"vpcmpgt{lane} %3, %2, %1; vpadd{lane} %4, %0, %0%{{%1%}}"
        operands = f'"+" R({total}), "=Yk"({mask}) : R({a}), R({b}), R({self.splat(-1)})'
        self.code.line(f'uint32_t {mask}; __asm__("{text}" : {operands});')

    def lanes_of(self, value: Wide, first: int) -> str:
        if first % 8:
            return super().lanes_of(value, first)
        places = np.arange(128, dtype=np.uint8).reshape(2, 8, 8)[..., first // 8 :][..., :4]
        return self.picked(*value, places.swapaxes(0, 1))

    def picked(self, a: str, b: str, places: Array) -> str:
        result = self.copy(a)
        self.instruction_into("vpermt2b", result, self.pattern(np.uint8(places).ravel()), b)
        return result

    def _wide_maximum(self, a: str, b: str) -> str:
        return self.op("max", a, b, 64)

    def gather(self, table: str, index: str) -> str:
        result, mask = self.copy("{0}"), self.code.variable("uint16_t", "0xffff")
        return self._gather("(%2,%3,4), %0%{%1%}", result, f'"Yk"({mask})', table, index)

    def load_table(self, pointer: str) -> str:
        return self.load(pointer)

    def shuffle(self, table: str, indices: str) -> str:
        return self.instruction("vpermb", indices, table)

    def look_up(self, table: Array, indices: Sequence[str]) -> list[str]:
        """One permutation looks in 64 or 128 entries, and an index's top bit picks among two."""
        parts = [
            self.code.constant(np.resize(x, 64)) for x in np.split(table, range(64, len(table), 64))
        ]
        found = []
        for index in indices:
            lower, *rest = (
                self._permuted(parts[i : i + 2], index) for i in range(0, len(parts), 2)
            )
            for upper in rest:
                mask, text = self.code.name(), "vpmovb2m %3, %1; vmovdqu8 %2, %0%{%1%}"
                operands = f'"+" R({lower}), "=Yk"({mask}) : R({upper}), R({index})'
                self.code.line(f'uint64_t {mask}; __asm__("{text}" : {operands});')
            found.append(lower)
        return found

    def look_up_words(self, tables: Sequence[Array], indices: Sequence[str]) -> Iterator[list[str]]:
        """One permutation looks in 32 entries."""
        if len(tables[0]) > 32:
            return super().look_up_words(tables, indices)
        loaded = (self.load(self.code.constant(np.resize(wrapped(x, 16), 32))) for x in tables)
        return ([self.instruction("vpermw", index, table) for index in indices] for table in loaded)

    def _permuted(self, parts: Sequence[str], indices: str) -> str:
        if len(parts) == 1:
            return self.instruction("vpermb", indices, Memory(parts[0], 64))
        result = self.load(parts[0])
        self.instruction_into("vpermt2b", result, indices, Memory(parts[1], 64))
        return result

    def add_weighted_bytes(self, total: str, values: str, weights: str) -> None:
        self.instruction_into("vpdpbusd", total, values, weights)

    def load_groups(self, pointer: str, size: int) -> str:
        if size != 3:
            return super().load_groups(pointer, size)
        spread = np.add.outer(np.arange(16) * 3, np.arange(4)).astype(np.uint8)
        return self.instruction("vpermb", self.pattern(spread.ravel()), self.load(pointer))

    def funnel_shift(self, low: str, high: str, count: int) -> str:
        return self.instruction(f"vpshrdd ${count},", low, high)

    def narrow_top_bytes(self, vectors: Sequence[str], *, interleaved: bool) -> str:
        a, b, c, d = [*vectors, *[vectors[-1]] * 3][:4]
        tops = np.tile(np.arange(3, 128, 4, dtype=np.uint8), 2).reshape(4, 16)
        from_second = np.repeat(np.array([0, 0, -1, -1], np.int8), 16).reshape(4, 16)
        if interleaved:
            tops, from_second = tops.T, from_second.T
        halves = [self.picked(*x, tops) for x in ((a, b), (c, d))[: (len(vectors) + 1) // 2]]
        return self.select(halves[0], halves[1], from_second.ravel()) if halves[1:] else halves[0]

    def join_halves(self, a: str, b: str) -> str:
        return self.select(a, b, np.repeat(np.array([0, -1], np.int32), 8))

    def repeat_half(self, a: str, half: int) -> str:
        return self.instruction(f"vshufi64x2 ${0xEE if half else 0x44},", a, a)

    def load_half_twice(self, pointer: str) -> str:
        return self._load("vbroadcasti64x4", pointer, 32)

    def load_halves_widened(self, low: str, high: str) -> str:
        result = self.code.name()
        text = "vmovups %1, %x0; vinserti32x4 $1, %2, %t0, %t0; vpmovzxbw %t0, %0"
        operands = f'"=" R({result}) : "m"(BYTES({low}, 16)), "m"(BYTES({high}, 16))'
        self.code.line(f'V {result}; __asm__ volatile("{text}" : {operands});')
        return result
