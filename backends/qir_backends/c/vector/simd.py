"""The operations that kernels are written in. Each instruction set spells them in a subclass.

An operation is a statement of inline assembly, with registers left to the compiler. Unlike
intrinsics, that keeps accumulators in place under GCC, and builds fast. Values are C expressions
of the type `V`, whatever the width of their lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from qir.ir import Array, collapsed
from qir_backends.c.code import Code, literal, wrapped
from qir_backends.c.position import Position
from qir_backends.c.vector.isa import Isa

# Arithmetic wraps, and is signed unless its name says otherwise. A comparison gives -1 or 0. The
# shifts take a count for each lane. `mul_halves` multiplies the low halves of 64-bit lanes.
# `mul_high` takes the high half of twice the product, as for fractions between -1 and 1.
Operation: TypeAlias = Literal[
    "add",
    "sub",
    "mul",
    "mul_halves",
    "mul_high",
    "mul_high_rounded",
    "max",
    "max_unsigned",
    "min",
    "min_unsigned",
    "greater",
    "and",
    "or",
    "xor",
    "shift_left",
    "shift_right",
    "shift_right_unsigned",
]
Shift: TypeAlias = Literal["shift_left", "shift_right", "shift_right_unsigned"]


class Memory(NamedTuple):
    """An operand that is still to be loaded, which x86 does within the instruction."""

    pointer: str
    size: int  # a whole vector, or 4 bytes that every lane gets


Operand: TypeAlias = str | Memory


class Wide(NamedTuple):
    """Values of 64 bits: those of the even lanes, and those of the odd ones."""

    even: str
    odd: str


Vector: TypeAlias = str | Wide


def byte_planes(words: Array) -> list[Array]:
    """The low bytes of 16-bit integers, and their high ones."""
    return [wrapped(words >> bits, 8) for bits in (0, 8)]


class Simd:
    def __init__(self, code: Code, isa: Isa) -> None:
        self.code, self.isa = code, isa

    # What every instruction set spells.

    def instruction(self, text: str, a: str, b: Operand | None = None) -> str:
        """An instruction in the set's own notation, for its own products."""
        raise NotImplementedError

    def instruction_into(self, text: str, result: str, a: str, b: Operand) -> None:
        """Likewise, but it overwrites `result`, and stays where it is written."""
        raise NotImplementedError

    def spelling(self, operation: Operation, bits: int) -> str:
        """The text for `instruction` of an operation on lanes of so many `bits`."""
        raise NotImplementedError

    def shift(self, operation: Shift, a: str, count: int, bits: int = 32) -> str:
        """Shift every lane by the same `count`."""
        raise NotImplementedError

    def load(self, pointer: str, size: int = 0) -> str:
        """Load a vector, or its first `size` bytes. A load stays where it is written: if the
        compiler could hoist it, it would only spill it again."""
        raise NotImplementedError

    def broadcast(self, pointer: str, bits: int = 32) -> str:
        """Load one element into every lane."""
        raise NotImplementedError

    def widened(self, pointer: str, dtype: np.dtype[Any], bits: int = 32) -> str:
        """Load elements of `dtype` into lanes that are at least as wide."""
        raise NotImplementedError

    def store(self, pointer: str, value: str) -> None:
        raise NotImplementedError

    def store_part(self, pointer: str, value: str, start: int, size: int) -> None:
        """Store `size` bytes of `value`, from byte `start` on."""
        raise NotImplementedError

    def select(self, a: str, b: str, mask: Array) -> str:
        """The lanes of `b` where `mask`, repeated, is -1, and those of `a` where it is 0."""
        raise NotImplementedError

    def narrow(
        self, vectors: Sequence[str], dtype: np.dtype[Any], *, interleaved: bool, bits: int = 32
    ) -> str:
        """Saturate the lanes of up to 2 or 4 vectors to `dtype`. The result holds one vector after
        another or, if `interleaved`, in each lane an element of each vector. The values are
        known to fit so many signed `bits`."""
        raise NotImplementedError

    def gather(self, table: str, index: str) -> str:
        """The elements of an array of 32-bit integers that the lanes of `index` name."""
        raise NotImplementedError

    def load_table(self, pointer: str) -> str:
        """Load the `Isa.table_bytes` that `shuffle` looks in."""
        raise NotImplementedError

    def shuffle(self, table: str, indices: str) -> str:
        """For each byte of `indices`, the byte of `table` that it names."""
        raise NotImplementedError

    def add_weighted_bytes(self, total: str, values: str, weights: str) -> None:
        """Add to each lane its four bytes times theirs. No product may reach 256."""
        raise NotImplementedError

    # What an instruction set spells if its `Isa` says so.

    def funnel_shift(self, low: str, high: str, count: int) -> str:
        """In each lane, the 32 bits from bit `count` on of `high` above `low`."""
        raise NotImplementedError

    def pack_words(self, a: str, b: str) -> str:
        """Saturate to 16 bits. Each 128 bits get four lanes of `a`, and then four of `b`."""
        raise NotImplementedError

    def unpack_words(self, words: str) -> tuple[str, str]:
        raise NotImplementedError

    def pack_bytes(self, words: Sequence[str], dtype: np.dtype[Any]) -> str:
        """Likewise, from one or two vectors of 16-bit lanes to bytes."""
        raise NotImplementedError

    def zip_bytes(self, low: str, high: str, half: int) -> str:
        """Join bytes into 16-bit lanes, in the places of one of the vectors that were packed."""
        raise NotImplementedError

    def put_in_order(self, packed: str, size: int, *, interleaved: bool) -> str:
        """From packed elements of `size` bytes to what `narrow` gives."""
        raise NotImplementedError

    def magnitude(self, words: str) -> str:
        raise NotImplementedError

    def look_up(self, table: Array, indices: Sequence[str]) -> list[str]:
        """Of a table of up to 256 bytes, those that each vector of `indices` names."""
        raise NotImplementedError

    def narrow_top_bytes(self, vectors: Sequence[str], *, interleaved: bool) -> str:
        """As `narrow` to bytes, but it takes the top byte of each lane."""
        raise NotImplementedError

    def picked(self, a: str, b: str, places: Array) -> str:
        """The bytes at `places` among those of `a` and then `b`."""
        raise NotImplementedError

    def join_halves(self, a: str, b: str) -> str:
        """The first half of `a`, and the second half of `b`."""
        raise NotImplementedError

    def repeat_half(self, a: str, half: int) -> str:
        raise NotImplementedError

    def load_half_twice(self, pointer: str) -> str:
        raise NotImplementedError

    def load_halves_widened(self, low: str, high: str) -> str:
        """Load bytes from each of two places into half a vector of 16-bit lanes."""
        raise NotImplementedError

    # What is made of the above.

    def op(self, operation: Operation, a: str, b: Operand, bits: int = 32) -> str:
        return self.instruction(self.spelling(operation, bits), a, b)

    def loaded(self, operand: Operand) -> str:
        return self.load(operand.pointer) if isinstance(operand, Memory) else operand

    def look_up_words(self, tables: Sequence[Array], indices: Sequence[str]) -> Iterator[list[str]]:
        """As `look_up`, in 16-bit lanes. Each table is looked up only when its turn comes, which
        spares registers. Two vectors of indices are packed into one."""
        twos = (indices[i : i + 2] for i in range(0, len(indices), 2))
        packed = [self.pack_bytes(two, np.dtype(np.uint8)) for two in twos]
        for table in tables:
            low, high = (
                self.look_up(plane, packed)
                if np.ptp(plane)
                else [self.pattern(plane[:1])] * len(packed)
                for plane in byte_planes(table)
            )
            yield [self.zip_bytes(low[i // 2], high[i // 2], i % 2) for i in range(len(indices))]

    def update(self, operation: Operation, total: str, b: Operand, bits: int = 32) -> None:
        """As `op`, with the result in the variable `total`."""
        self.instruction_into(self.spelling(operation, bits), total, total, b)

    def plus_product(self, total: str, a: str, b: str) -> str:
        return self.op("add", total, self.op("mul", a, b))

    def add_to_memory(self, pointer: str, value: str, bits: int = 32) -> None:
        self.store(pointer, self.op("add", value, Memory(pointer, self.isa.bytes), bits))

    def count_down_if_greater(self, total: str, a: str, b: str, bits: int = 32) -> None:
        self.update("add", total, self.op("greater", a, b, bits), bits)

    def maximum(self, a: Vector, b: Vector) -> Vector:
        if isinstance(a, Wide):
            return Wide(*(self._wide_maximum(p, q) for p, q in zip(a, b, strict=True)))
        return self.op("max", a, str(b))

    def _wide_maximum(self, a: str, b: str) -> str:
        gain = self.op("and", self.op("greater", b, a, 64), self.op("sub", b, a, 64))
        return self.op("add", a, gain, 64)

    def odd_from(self, even: str, odd: str) -> str:
        """The even lanes of one vector and the odd lanes of another."""
        return self.select(even, odd, np.array([0, -1], np.int32))

    def lanes_of(self, value: Wide, first: int) -> str:
        """The 32 bits of each value from bit `first` on, which is at most 32."""
        even = self.shift("shift_right_unsigned", value.even, first, 64) if first else value.even
        odd = self.shift("shift_left", value.odd, 32 - first, 64) if first < 32 else value.odd
        return self.odd_from(even, odd)

    def load_groups(self, pointer: str, size: int) -> str:
        """Load `size` neighbouring bytes into the low end of each lane."""
        return self.widened(pointer, np.dtype(f"u{size}"))

    def opaque(self, value: str, type: str = "const uint8_t *") -> str:
        """A variable that the compiler knows nothing of. It then reaches memory at fixed distances
        from it, rather than keep a pointer for each place."""
        name = self.code.variable(type, value)
        self.code.line(f'__asm__ volatile("" : "+r"({name}));')
        return name

    def copy(self, value: str) -> str:
        return self.code.variable("V", value)

    def splat(self, value: int) -> str:
        return f"((V){{0}} + {literal(int(wrapped(np.asarray(value, object))))})"

    def pattern(self, array: Array) -> str:
        """A constant vector that repeats the bytes of `array`."""
        return f"AT({self.code.constant(np.resize(array, self.isa.bytes // array.itemsize))})"

    def elements(self, array: ArrayLike, at: Position, bits: int = 32, first: int = 0) -> str:
        """The elements from `at` on of integers that broadcast to its shape, modulo `2**bits`.

        Of 64 bits, they are every other one, from the `first`: a half of a `Wide`.
        """
        values = collapsed(wrapped(array, bits))
        if values.size == 1:
            return self.splat(int(values.item())) if bits == 32 else self.pattern(values.ravel())
        index = at.c if values.ndim == 1 else at.within(values.shape).flat
        if values.shape[-1] == 1:
            return self.broadcast(f"{self.code.constant(values)} + {index}", bits)
        flat = np.append(values, np.zeros(self.isa.lanes + values.size % 2, values.dtype))
        if bits == 32:
            return self.load(f"{self.code.constant(flat)} + {index}")
        halves = self.code.constant(np.concatenate([flat[::2], flat[1::2]]))
        index = f"({index} + {first})"
        return self.load(f"{halves} + ({index} & 1) * {flat.size // 2} + ({index} >> 1)")
