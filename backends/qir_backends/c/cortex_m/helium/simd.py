"""Helium, as the vector generator sees it: eight registers of four lanes, and no 64-bit lanes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qir.ir import Bounds
from qir_backends.c.code import Code
from qir_backends.c.kernel import demand
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.vector.emitters import Emitter, in_turn, with_constant
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.simd import Operand, Operation, Shift, Simd

_PRELUDE = """\
#if !defined(__ARM_FEATURE_MVE) || defined(__ARM_BIG_ENDIAN)
#error "Build this for a Cortex-M55 or M85, with -mfloat-abi=hard or softfp"
#endif
typedef int32_t V __attribute__((vector_size(16)));"""
_REACH = 126  # elements on either side of a pointer that an immediate offset gets to
_SUFFIXES = {1: "b", 2: "h", 4: "w"}
_MNEMONICS = {
    "add": "vadd.i32",
    "sub": "vsub.i32",
    "mul": "vmul.i32",
    "max": "vmax.s32",
    "min": "vmin.s32",
    "min_unsigned": "vmin.u32",
    "and": "vand",
    "or": "vorr",
    "xor": "veor",
    "shift_left": "vshl.s32",
}
_SHIFTS = {"shift_left": "vshl.i32", "shift_right": "vshr.s32", "shift_right_unsigned": "vshr.u32"}


@dataclass(frozen=True)
class Helium(Isa):
    bytes = 16
    registers = 8
    byte_type = np.int8

    @property
    def prelude(self) -> str:
        return _PRELUDE

    def simd(self, code: Code) -> HeliumSimd:
        return HeliumSimd(code, self)

    def rescale(self, rule: Rescaling, narrow: Rescaling | None) -> Emitter | None:
        """VMULH takes the high word of a product, which is all of a rescale that adds nothing."""
        is_one_product = len(rule.operands) == 1 and not rule.bias.any()
        raised = _at_shift_32(rule) if is_one_product or not narrow else None
        demand(raised or narrow)
        return raised and _high_word(*raised)


def _at_shift_32(rule: Rescaling) -> tuple[Rescaling, list[int]] | None:
    """The same rule with shifts of 32 or more, if it can have them. An operand whose multiplier
    would outgrow a lane is shifted left instead, by its entry in the list."""
    up = np.maximum(32 - rule.shift, 0)
    lifts = [max(Bounds.spanning(m << up).signed_bits - 32, 0) for m in rule.multipliers]
    rule = rule.raised(rule.shift + np.maximum(up, max(lifts)))
    multipliers = [m >> lift for m, lift in zip(rule.multipliers, lifts, strict=True)]
    operands = [Bounds(x.lo << n, x.hi << n) for x, n in zip(rule.operands, lifts, strict=True)]
    rule = replace(rule, operands=operands, multipliers=multipliers)
    widest = max(x.signed_bits for x in (*operands, *map(Bounds.spanning, multipliers)))
    fits = widest <= 32 and rule.total.signed_bits <= 64 and rule.shift.max() < 64
    return (rule, lifts) if fits else None


def _high_word(rule: Rescaling, lifts: list[int]) -> Emitter:
    """A 64-bit sum in two vectors. Half the sum of two low words has their carry as its top bit."""

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        def apply(*operands: str) -> str:
            low, high = (
                simd.elements(word, at) if rule.bias.any() else ""
                for word in (rule.bias, rule.bias >> 32)
            )
            for i, (x, lift) in enumerate(zip(operands, lifts, strict=True)):
                x = simd.shift("shift_left", x, lift) if lift else x
                factor, is_last = simd.elements(rule.multipliers[i], at), i + 1 == len(operands)
                upper = simd.instruction("vmulh.s32", x, factor)
                lower = simd.op("mul", x, factor) if low or not is_last else ""
                if low:
                    carry = simd.instruction("vhadd.u32", low, lower)
                    carry = simd.shift("shift_right_unsigned", carry, 31)
                    upper = simd.op("add", simd.op("add", upper, high), carry)
                    lower = lower if is_last else simd.op("add", lower, low)
                low, high = lower, upper
            return high

        return apply

    return in_turn(emitter, with_constant("shift_left", 32 - rule.shift, rule.shift > 32))


class HeliumSimd(Simd):
    """It loads each constant once, so it must not outlive the C block in which it is used."""

    def __init__(self, code: Code, isa: Isa) -> None:
        super().__init__(code, isa)
        self._constants: dict[object, str] = {}

    def spelling(self, operation: Operation, bits: int) -> str:
        return _MNEMONICS[operation]

    def instruction(self, text: str, a: str, b: Operand | None = None) -> str:
        return self._result(f"{text} %q0, %q1, %q2", f'"w"({a}), "w"({b})')

    def instruction_into(self, text: str, result: str, a: str, b: Operand) -> None:
        self.code.line(f"{result} = {self.instruction(text, a, b)};")

    def op(self, operation: Operation, a: str, b: Operand, bits: int = 32) -> str:
        if operation == "greater":  # half the difference cannot overflow
            return self.shift("shift_right", self.instruction("vhsub.s32", str(b), a), 31)
        if operation.startswith("shift_right"):  # is a shift left by a negative count
            counts = self._once(("negated", b), lambda: self.op("sub", self.splat(0), b))
            return self.instruction(f"vshl.{_SHIFTS[operation][-3:]}", a, counts)
        return super().op(operation, a, b)

    def shift(self, operation: Shift, a: str, count: int, bits: int = 32) -> str:
        return self._result(f"{_SHIFTS[operation]} %q0, %q1, #{count}", f'"w"({a})') if count else a

    def multiply_add(self, total: str, a: str, b: str) -> None:
        text = '"vmul.i32 %q1, %q2, %q3\\nvadd.i32 %q0, %q0, %q1"'
        operands = f'"+w"({total}), "=w"(product) : "w"({a}), "w"({b})'
        self.code.line(f"{{ V product; __asm__ volatile({text} : {operands}); }}")

    def elements(self, array: ArrayLike, at: Position, bits: int = 32, first: int = 0) -> str:
        values, load = np.asarray(array), super().elements
        key = repr(values.tolist()), at.within(values.shape).flat
        return self._once(key, lambda: load(values, at))

    def load(self, pointer: str, size: int = 0) -> str:
        return self.widened(pointer, np.dtype(np.int32))

    def broadcast(self, pointer: str, bits: int = 32) -> str:
        return self.copy(f"(V){{0}} + *({pointer})")

    def widened(self, pointer: str, dtype: np.dtype[Any], bits: int = 32, offset: int = 0) -> str:
        """`offset` is in bytes."""
        sign = "s" if dtype.kind == "i" and 8 * dtype.itemsize < bits else "u"
        address, base = _address(pointer, offset, dtype.itemsize, "%1")
        text = f"vldr{_SUFFIXES[dtype.itemsize]}.{sign}{bits} %q0, {address}"
        return self._result(text, f'{base} : "memory"')

    def store_lanes(self, pointer: str, value: str, size: int, bits: int, offset: int) -> None:
        """Store the low `size` bytes of each lane of so many `bits`, `offset` bytes further on."""
        address, base = _address(pointer, offset, size, "%1")
        text = f"vstr{_SUFFIXES[size]}.{bits} %q0, {address}"
        self.code.line(f'__asm__ volatile("{text}" : : "w"({value}), {base} : "memory");')

    def saturated(self, value: str, dtype: np.dtype[Any]) -> str:
        """Each lane clamped to `dtype`, in its low bytes."""
        last = "vqmovunb" if dtype.kind == "u" else "vqmovnb"
        steps = {4: [], 2: [f"{last}.s32"], 1: ["vqmovnb.s32", f"{last}.s16"]}[dtype.itemsize]
        for step in steps:
            value = self._result(f"{step} %q0, %q1", f'"w"({value})')
        return value

    def gather(self, table: str, index: str) -> str:
        operands = f'"r"({table}), "w"({index})'
        return self._result("vldrw.u32 %q0, [%1, %q2, uxtw #2]", operands, "=&w")

    def _result(self, text: str, operands: str, constraint: str = "=w") -> str:
        """Instructions stay in the order that they are written in, which needs fewest registers."""
        name = self.code.name()
        self.code.line(
            f'V {name}; __asm__ volatile("{text}" : "{constraint}"({name}) : {operands});'
        )
        return name

    def _once(self, key: object, make: Callable[[], str]) -> str:
        if key not in self._constants:
            self._constants[key] = make()
        return self._constants[key]


def _address(pointer: str, offset: int, size: int, operand: str) -> tuple[str, str]:
    """The address in the instruction, and the operand that it names. Neighbouring offsets share a
    base, which must be a low register for a load or store that widens or narrows."""
    reach = _REACH * size
    near = (offset + reach) % (2 * reach) - reach
    return f"[{operand}, #{near}]", f'"l"((uintptr_t)({pointer}) + {offset - near})'
