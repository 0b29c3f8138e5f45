"""Vector instructions, one to a statement.

Each is inline assembly, with registers left to the compiler. Unlike intrinsics, that keeps
accumulators in place under GCC, builds fast, and is spelled alike for both instruction sets.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from qir.ir import Array
from qir.ir.arrays import collapsed
from qir_backends.c.code import Code, literal, wrapped
from qir_backends.c.position import Position


@dataclass(frozen=True)
class Isa:
    bytes: int  # of a vector
    registers: int
    features: str  # as compilers name them

    @property
    def lanes(self) -> int:
        """Of 32 bits, the width in which every result is computed."""
        return self.bytes // 4

    @property
    def is_512(self) -> bool:
        """Whether it has mask registers, byte permutes and dot products that accumulate."""
        return self.bytes == 64

    @property
    def prelude(self) -> str:
        return _PRELUDE.format(isa=self, register="v" if self.is_512 else "x")


AVX2 = Isa(32, 16, "avx2")
AVX512 = Isa(64, 32, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512vbmi2")

_PRELUDE = """\
#undef QIR_LAYER
#define QIR_LAYER static QIR_SEPARATE __attribute__((target("{isa.features}"))) QIR_FUNCTION void

typedef int32_t V __attribute__((vector_size({isa.bytes})));
typedef int32_t UnalignedV __attribute__((vector_size({isa.bytes}), aligned(1), may_alias));
typedef uint32_t UnsignedV __attribute__((vector_size({isa.bytes})));
typedef uint16_t WordV __attribute__((vector_size({isa.bytes})));
typedef uint32_t Key __attribute__((may_alias));
#define KEY(p) (*(const Key *)(p))
#define AT(p) (*(UnalignedV *)(p))
#define BYTES(p, n) (*(uint8_t (*)[n])(p))
#define R "{register}"
#define OP1(m, r, a) V r; __asm__(m " %1, %0" : "=" R(r) : R(a))
#define OP2(m, r, a, b) V r; __asm__(m " %2, %1, %0" : "=" R(r) : R(a), R(b))
#define OP2M(m, r, a, p, n) V r; __asm__ volatile(m : "=" R(r) : R(a), "m"(BYTES(p, n)))
#define INTOM(m, r, a, p, n) __asm__ volatile(m : "+" R(r) : R(a), "m"(BYTES(p, n)))
#define INTO(m, r, a, b) __asm__ volatile(m " %2, %1, %0" : "+" R(r) : R(a), R(b))
#define LOAD(m, r, p, n) V r; __asm__ volatile(m " %1, %0" : "=" R(r) : "m"(BYTES(p, n)))
#define STORE(m, p, n, a) __asm__ volatile(m ", %0" : "=m"(BYTES(p, n)) : R(a))"""

_SUFFIXES = {1: "b", 2: "w", 4: "d", 8: "q"}


class Memory(NamedTuple):
    """A last operand that its instruction loads. With AVX-512, 4 bytes are broadcast."""

    pointer: str
    size: int


Operand: TypeAlias = str | Memory


class Simd:
    """Writes instructions. Operands are C expressions of type `V`, in Intel's order."""

    def __init__(self, code: Code, isa: Isa) -> None:
        self.code, self.isa = code, isa

    def op(
        self, mnemonic: str, a: str, b: Operand | None = None, immediate: int | None = None
    ) -> str:
        text = mnemonic if immediate is None else f"{mnemonic} ${immediate},"
        result = self.code.name()
        if b is None:
            self.code.line(f'OP1("{text}", {result}, {a});')
        else:
            self._write("OP2", text, result, a, b)
        return result

    def into(self, mnemonic: str, result: str, a: str, b: Operand) -> None:
        """An instruction that overwrites `result`, and stays where it is written."""
        self._write("INTO", mnemonic, result, a, b)

    def _write(self, macro: str, text: str, result: str, a: str, b: Operand) -> None:
        if isinstance(b, Memory):
            text += f" %2{'%{1to16%}' * (b.size == 4)}, %1, %0"
            macro, b = f"{macro}M", f"{b.pointer}, {b.size}"
        self.code.line(f'{macro}("{text}", {result}, {a}, {b});')

    def opaque(self, value: str, type: str = "const uint8_t *") -> str:
        """A variable that the compiler knows nothing of. It then reaches memory at fixed distances
        from it, rather than keep a pointer for each place."""
        name = self.code.variable(type, value)
        self.code.line(f'__asm__ volatile("" : "+r"({name}));')
        return name

    def copy(self, value: str) -> str:
        return self.code.variable("V", value)

    def load(self, pointer: str, mnemonic: str = "vmovups", size: int = 0) -> str:
        """A load that stays where it is written: hoisted, it would only be spilled."""
        result = self.code.name()
        self.code.line(f'LOAD("{mnemonic}", {result}, {pointer}, {size or self.isa.bytes});')
        return result

    def widened(self, pointer: str, dtype: np.dtype[np.generic], lane_bytes: int = 4) -> str:
        """Load elements of `dtype` into wider lanes."""
        if dtype.itemsize == lane_bytes:
            return self.load(pointer)
        kind = "s" if dtype.kind == "i" else "z"
        mnemonic = f"vpmov{kind}x{_SUFFIXES[dtype.itemsize]}{_SUFFIXES[lane_bytes]}"
        return self.load(pointer, mnemonic, self.isa.bytes * dtype.itemsize // lane_bytes)

    def paired(self, low: str, high: str) -> str:
        """Load 16 unsigned bytes from each of two places, as words. It needs AVX-512."""
        result = self.code.name()
        text = "vmovups %1, %x0; vinserti32x4 $1, %2, %t0, %t0; vpmovzxbw %t0, %0"
        operands = f'"=" R({result}) : "m"(BYTES({low}, 16)), "m"(BYTES({high}, 16))'
        self.code.line(f'V {result}; __asm__ volatile("{text}" : {operands});')
        return result

    def store(self, pointer: str, value: str) -> None:
        self.code.line(f'STORE("vmovups %1", {pointer}, {self.isa.bytes}, {value});')

    def add_to_memory(self, mnemonic: str, pointer: str, value: str) -> None:
        self.store(pointer, self.op(mnemonic, value, Memory(pointer, self.isa.bytes)))

    def store_part(self, pointer: str, value: str, start: int, size: int) -> None:
        """Store `size` bytes of `value`, from byte `start` on."""
        code = self.code
        if size == self.isa.bytes:
            self.store(pointer, value)
        elif size in (16, 32) and start % size == 0:
            shape = {16: "32x4", 32: "64x4"}[size] if self.isa.is_512 else "128"
            whole = f"vmovups %{'x' if size == 16 else 't'}1"
            text = f"vextracti{shape} ${start // size}, %1" if start else whole
            code.line(f'STORE("{text}", {pointer}, {size}, {value});')
        elif self.isa.is_512:
            mask = f'"Yk"((uint64_t){(2**size - 1) << start}u)'
            base = f'"r"((uintptr_t){pointer} - {start})'
            stored = f'"=m"(BYTES({pointer}, {size}))'
            text = "vmovdqu8 %1, (%2)%{%3%}"
            code.line(f'__asm__ volatile("{text}" : {stored} : R({value}), {base}, {mask});')
        elif size == 8 and start % 8 == 0:
            half = value if start < 16 else self.op("vperm2i128", value, value, immediate=1)
            code.line(f'STORE("vmov{"h" if start % 16 else "l"}ps %x1", {pointer}, 8, {half});')
        else:
            code.line(f"memcpy({pointer}, (const uint8_t *)&{self.copy(value)} + {start}, {size});")

    def splat(self, value: int) -> str:
        return f"((V){{0}} + {literal(int(wrapped(np.asarray(value, object))))})"

    def pattern(self, array: Array) -> str:
        """A constant vector that repeats the bytes of `array`."""
        return f"AT({self.code.constant(np.resize(array, self.isa.bytes // array.itemsize))})"

    def elements(self, array: ArrayLike, at: Position, bits: int = 32, first: int = 0) -> str:
        """The elements from `at` on of integers that broadcast to its shape, modulo `2**bits`.

        Of 64 bits, they are every other one, from the `first`.
        """
        values = collapsed(wrapped(array, bits))
        if values.size == 1:
            return self.splat(int(values.item())) if bits == 32 else self.pattern(values.ravel())
        index = at.within(values.shape).flat
        if values.shape[-1] == 1:
            pointer = f"{self.code.constant(values)} + {index}"
            return self.load(pointer, f"vpbroadcast{_SUFFIXES[bits // 8]}", bits // 8)
        flat = np.append(values, np.zeros(self.isa.lanes + values.size % 2, values.dtype))
        if bits == 32:
            return self.load(f"{self.code.constant(flat)} + {index}")
        halves = self.code.constant(np.concatenate([flat[::2], flat[1::2]]))
        index = f"({index} + {first})"
        return self.load(f"{halves} + ({index} & 1) * {flat.size // 2} + ({index} >> 1)")

    def bitwise(self, name: str, a: str, b: str) -> str:
        return self.op(f"vp{name}{'d' * self.isa.is_512}", a, b)

    def select(self, a: str, b: str, mask: Array) -> str:
        """The lanes of `b` where `mask`, repeated, is -1, and those of `a` where it is 0."""
        if not self.isa.is_512:
            bits = np.packbits(np.resize(mask, 8) < 0, bitorder="little")
            return self.op("vpblendd", a, b, immediate=int(bits[0]))
        result = self.copy(a)
        self.into("vpternlogd $0xd8,", result, b, self.pattern(mask))
        return result

    def odd_from(self, even: str, odd: str) -> str:
        """The even lanes of one vector and the odd lanes of another."""
        return self.select(even, odd, np.array([0, -1], np.int32))

    def count_down_if_greater(self, total: str, a: str, b: str, lane: str) -> None:
        if not self.isa.is_512:
            self.into(f"vpadd{lane}", total, total, self.op(f"vpcmpgt{lane}", a, b))
            return
        mask = self.code.name()
        text = f"vpcmpgt{lane} %3, %2, %1; vpadd{lane} %4, %0, %0%{{%1%}}"
        operands = f'"+" R({total}), "=Yk"({mask}) : R({a}), R({b}), R({self.splat(-1)})'
        self.code.line(f'uint32_t {mask}; __asm__("{text}" : {operands});')

    def gather(self, table: str, index: str) -> str:
        result = self.copy("{0}")
        if self.isa.is_512:
            mask, operand, text = (
                self.code.variable("uint16_t", "0xffff"),
                '"Yk"',
                "(%2,%3,4), %0%{%1%}",
            )
        else:
            mask, operand, text = self.copy(self.splat(-1)), "R", "%1, (%2,%3,4), %0"
        outputs = f'"+&" R({result}), "+&" {operand}({mask})'
        self.code.line(f'__asm__("vpgatherdd {text}" : {outputs} : "r"({table}), R({index}));')
        return result
