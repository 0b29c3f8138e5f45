"""The vector operations in NEON. In an instruction's text, `%0` is the result."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from qir.ir import Array
from qir_backends.c.vector.simd import Operand, Operation, Shift, Simd

MACROS = """\
#define OP1(m, r, a) V r; __asm__(m : "=w"(r) : "w"(a))
#define OP2(m, r, a, b) V r; __asm__(m : "=w"(r) : "w"(a), "w"(b))
#define START(m, r, a, b) V r; __asm__ volatile(m : "=w"(r) : "w"(a), "w"(b))
#define ONTO(m, r, a) __asm__(m : "+w"(r) : "w"(a))
#define INTO(m, r, a, b) __asm__ volatile(m : "+w"(r) : "w"(a), "w"(b))
#define LOAD(m, r, p) V r; __asm__ volatile(m : "=w"(r) : "r"(p) : "memory")
#define STORE(m, p, a) __asm__ volatile(m : : "w"(a), "r"(p) : "memory")"""

_LANES = {8: "16b", 16: "8h", 32: "4s", 64: "2d"}
_HALF_LANES = {8: "8b", 16: "4h", 32: "2s"}
_SIZES = {1: "b", 2: "h", 4: "s", 8: "d", 16: "q"}
_BITWISE = {"and": "and", "or": "orr", "xor": "eor"}
_SHIFTS = {"shift_left": "shl", "shift_right": "sshr", "shift_right_unsigned": "ushr"}
_MNEMONICS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "mul_high": "sqdmulh",
    "mul_high_rounded": "sqrdmulh",
    "max": "smax",
    "max_unsigned": "umax",
    "min": "smin",
    "min_unsigned": "umin",
    "greater": "cmgt",
    "shift_left": "ushl",
    "shift_right": "sshl",
    "shift_right_unsigned": "ushl",
    **_BITWISE,
}
# A variable of `Simd.opaque` and offsets in bytes; a constant, a variable and one in elements.
_BYTES_ON = re.compile(r"\(?(v\d+)((?: \+ -?\d+)*)\)?")
_ELEMENTS_ON = re.compile(r"(\w+) \+ \((v\d+) \+ (\d+)\)")
_IN_ROW = ("v28", "v29", "v30", "v31")  # one load can fill only neighbouring registers


class NeonSimd(Simd):
    def instruction(self, text: str, a: str, b: Operand | None = None) -> str:
        operands = a if b is None else f"{a}, {self.loaded(b)}"
        result = self.code.name()
        self.code.line(f'OP{1 if b is None else 2}("{text}", {result}, {operands});')
        return result

    def instruction_into(self, text: str, result: str, a: str, b: Operand) -> None:
        self.code.line(f'INTO("{text}", {result}, {a}, {self.loaded(b)});')

    def _onto(self, text: str, result: str, a: str) -> str:
        """An instruction that changes a part of `result`."""
        self.code.line(f'ONTO("{text}", {result}, {a});')
        return result

    def spelling(self, operation: Operation, bits: int) -> str:
        lanes = _LANES[8 if operation in _BITWISE else bits]
        return f"{_MNEMONICS[operation]} %0.{lanes}, %1.{lanes}, %2.{lanes}"

    def op(self, operation: Operation, a: str, b: Operand, bits: int = 32) -> str:
        if operation == "mul_halves":
            halves = (self.instruction("xtn %0.2s, %1.2d", self.loaded(x)) for x in (a, b))
            return self.instruction("smull %0.2d, %1.2s, %2.2s", *halves)
        if operation.startswith("shift_right"):  # which is a shift by a negative count
            b = self.instruction(f"neg %0.{_LANES[bits]}, %1.{_LANES[bits]}", self.loaded(b))
        return super().op(operation, a, b, bits)

    def plus_product(self, total: str, a: str, b: str) -> str:
        result = self.copy(total)
        self.instruction_into("mla %0.4s, %1.4s, %2.4s", result, a, b)
        return result

    def shift(self, operation: Shift, a: str, count: int, bits: int = 32) -> str:
        text = f"{_SHIFTS[operation]} %0.{_LANES[bits]}, %1.{_LANES[bits]}, #{count}"
        return self.instruction(text, a) if count else a

    def _address(self, pointer: str, size: int) -> tuple[str, int]:
        """A base, and an offset that an access of `size` bytes can encode.

        Left to a memory operand, Clang would compute every address with an instruction of its own.
        """
        if match := _BYTES_ON.fullmatch(pointer):
            base, offset = match[1], sum(map(int, match[2].split("+")[1:]))
        elif (match := _ELEMENTS_ON.fullmatch(pointer)) and match[1] in self.code.unit.constants:
            base = f"(const uint8_t *)({match[1]} + {match[2]})"
            offset = int(match[3]) * self.code.unit.constants[match[1]].itemsize
        else:
            return pointer, 0
        is_scaled = offset % size == 0 and offset >= 0
        near = offset % (4096 * size) if is_scaled else (offset + 256) % 512 - 256
        return f"{base} + {offset - near}", near

    def _load(self, text: str, pointer: str) -> str:
        result = self.code.name()
        self.code.line(f'LOAD("{text}", {result}, {pointer});')
        return result

    def load(self, pointer: str, size: int = 0) -> str:
        size = next(n for n in _SIZES if n >= (size or 16))
        base, offset = self._address(pointer, size)
        return self._load(f"ldr %{_SIZES[size]}0, [%1, #{offset}]", base)

    def pinned(self, value: str, register: int) -> str:
        """A variable in a given register. Under a constraint that only narrows its choice, GCC
        moves the value there again for every use."""
        name = self.code.name()
        self.code.line(f'register V {name} __asm__("v{register}") = {value};')
        return name

    def load_onward(self, pointer: str, count: int) -> list[str]:
        """Load up to four vectors in one instruction, and move the variable `pointer` past them."""
        pinned = {self.code.name(): register for register in _IN_ROW[:count]}
        for name, register in pinned.items():
            self.code.line(f'register V {name} __asm__("{register}");')
        listed = ", ".join(f"{register}.16b" for register in pinned.values())
        outputs = ", ".join([f'"+r"({pointer})', *(f'"=w"({name})' for name in pinned)])
        self.code.line(f'__asm__ volatile("ld1 {{{listed}}}, [%0], #{16 * count}" : {outputs});')
        return list(pinned)

    def broadcast(self, pointer: str, bits: int = 32) -> str:
        return self._load(f"ld1r {{%0.{_LANES[bits]}}}, [%1]", pointer)

    def widened(self, pointer: str, dtype: np.dtype[Any], bits: int = 32) -> str:
        own, sign = 8 * dtype.itemsize, "s" if dtype.kind == "i" else "u"
        value = self.load(pointer, 16 * own // bits)
        while own < bits:
            text = f"{sign}xtl %0.{_LANES[2 * own]}, %1.{_HALF_LANES[own]}"
            value, own = self.instruction(text, value), 2 * own
        return value

    def store(self, pointer: str, value: str) -> None:
        self.store_part(pointer, value, 0, 16)

    def store_part(self, pointer: str, value: str, start: int, size: int) -> None:
        if size not in _SIZES or start % size:
            source = f"(const uint8_t *)&{self.copy(value)} + {start}"
            self.code.line(f"memcpy({pointer}, {source}, {size});")
        elif start:
            text = f"st1 {{%0.{_SIZES[size]}}}[{start // size}], [%1]"
            self.code.line(f'STORE("{text}", {pointer}, {value});')
        else:
            base, offset = self._address(pointer, size)
            self.code.line(f'STORE("str %{_SIZES[size]}0, [%1, #{offset}]", {base}, {value});')

    def select(self, a: str, b: str, mask: Array) -> str:
        result = self.copy(a)
        self.instruction_into("bit %0.16b, %1.16b, %2.16b", result, b, self.pattern(mask))
        return result

    def narrow(
        self, vectors: Sequence[str], dtype: np.dtype[Any], *, interleaved: bool, bits: int = 32
    ) -> str:
        pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
        if bits <= 16 and dtype != np.uint16:  # nothing saturates, so one instruction takes two
            words = [self.instruction("uzp1 %0.8h, %1.8h, %2.8h", x[0], x[-1]) for x in pairs]
        else:
            mnemonic = "sqxtun" if dtype == np.uint16 else "sqxtn"
            words = [self._saturated(mnemonic, pair, 16) for pair in pairs]
        packed = words[0] if dtype.itemsize == 2 else self.pack_bytes(words, dtype)
        return self.put_in_order(packed, dtype.itemsize, interleaved=interleaved)

    def pack_words(self, a: str, b: str) -> str:
        return self._saturated("sqxtn", (a, b), 16)

    def unpack_words(self, words: str) -> tuple[str, str]:
        low = self.instruction("sxtl %0.4s, %1.4h", words)
        return low, self.instruction("sxtl2 %0.4s, %1.8h", words)

    def pack_bytes(self, words: Sequence[str], dtype: np.dtype[Any]) -> str:
        return self._saturated("sqxtun" if dtype.kind == "u" else "sqxtn", words, 8)

    def zip_bytes(self, low: str, high: str, half: int) -> str:
        return self.instruction(f"zip{half + 1} %0.16b, %1.16b, %2.16b", low, high)

    def magnitude(self, words: str) -> str:
        return self.instruction("abs %0.8h, %1.8h", words)

    def put_in_order(self, packed: str, size: int, *, interleaved: bool) -> str:
        order = np.arange(16, dtype=np.uint8).reshape(-1, 4, size).swapaxes(0, 1)
        return self.shuffle(packed, self.pattern(order.ravel())) if interleaved else packed

    def look_up(self, table: Array, indices: Sequence[str]) -> list[str]:
        """One instruction looks in up to four registers, and skips an index that is past them."""
        found = [self.code.name() for _ in indices]
        for start in range(0, len(table), 64):
            used = _IN_ROW[: -(-len(table[start:]) // 16)]
            entries = self.code.constant(np.resize(table[start:], 16 * len(used)))
            listed = "{" + ", ".join(f"{register}.16b" for register in used) + "}"
            text = f"ld1 {listed}, [%2]\\n{'tbx' if start else 'tbl'} %0.16b, {listed}, %1.16b"
            clobbers = ", ".join(f'"{register}"' for register in used)
            for result, index in zip(found, indices, strict=True):
                index = self.op("sub", index, self.splat(start * 0x01010101), 8) if start else index
                operands = f'"{"+" if start else "="}w"({result}) : "w"({index}), "r"({entries})'
                statement = f'__asm__("{text}" : {operands} : {clobbers});'
                self.code.line(statement if start else f"V {result}; {statement}")
        return found

    def _saturated(self, mnemonic: str, vectors: Sequence[str], bits: int) -> str:
        """One or two vectors, narrowed to lanes of so many `bits`."""
        source = f"%1.{_LANES[2 * bits]}"
        low = self.instruction(f"{mnemonic} %0.{_HALF_LANES[bits]}, {source}", vectors[0])
        for high in vectors[1:]:
            self._onto(f"{mnemonic}2 %0.{_LANES[bits]}, {source}", low, high)
        return low

    def gather(self, table: str, index: str) -> str:
        lanes = self.code.variable("UnsignedV", f"(UnsignedV){index}")
        return self.copy("{" + ", ".join(f"{table}[{lanes}[{i}]]" for i in range(4)) + "}")

    def load_table(self, pointer: str) -> str:
        return self.load(pointer)

    def shuffle(self, table: str, indices: str) -> str:
        return self.instruction("tbl %0.16b, {%1.16b}, %2.16b", table, indices)

    def add_weighted_bytes(self, total: str, values: str, weights: str) -> None:
        pairs = self.instruction("uaddlp %0.8h, %1.16b", self.op("mul", values, weights, 8))
        self._onto("uadalp %0.4s, %1.8h", total, pairs)

    def funnel_shift(self, low: str, high: str, count: int) -> str:
        result = self.shift("shift_right_unsigned", low, count)
        return self._onto(f"sli %0.4s, %1.4s, #{32 - count}", result, high)
