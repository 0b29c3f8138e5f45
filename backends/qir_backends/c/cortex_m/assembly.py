"""Thumb-2 routines, written as C functions that hold one statement of assembly.

A tile needs all fourteen registers, more than a compiler can grant beside a frame pointer. So the
statement saves and restores r4 to r11 and lr itself, and declares the others. The function is not
naked: compilers then may add stack guards or profiling calls to it, and know what it clobbers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qir_backends.c.code import content_name

MAX_OFFSET = 4095  # of a load or store with an immediate offset

NEEDS_DSP = """\
#if !defined(__ARM_FEATURE_DSP) || !defined(__thumb2__) || defined(__ARM_BIG_ENDIAN)
#error "Build this for a Cortex-M4, M7 or M33, or generate it again with --target portable"
#endif"""
_ARGUMENTS = ("r0", "r1", "r2", "r3", "r12")  # where a routine finds its own

Lines = list[str]


@dataclass(frozen=True)
class Routine:
    """A function of pointers. It is named after its text, so equal ones are shared."""

    stem: str
    parameters: tuple[str, ...]
    body: tuple[str, ...]
    spoils: tuple[str, ...] = ()  # vector registers

    @property
    def name(self) -> str:
        return content_name(self.stem, self.body)

    @property
    def source(self) -> str:
        names = [parameter.rpartition("*")[2] for parameter in self.parameters]
        passed = _ARGUMENTS[: len(names)]
        lines = [
            f'register const void *{register} __asm__("{register}") = {name};'
            for register, name in zip(passed, names, strict=True)
        ]
        lines += ["__asm__ volatile(", *(f'    "{line}\\n"' for line in self.body)]
        changed = ", ".join(f'"+r"({register})' for register in passed)
        others = *_ARGUMENTS[len(names) :], *self.spoils, "cc", "memory"
        spoiled = ", ".join(f'"{x}"' for x in others)
        lines.append(f"    : {changed} : : {spoiled});")
        body = "".join(f"    {line}\n" for line in lines)
        return f"QIR_LAYER {self.name}({', '.join(self.parameters)})\n{{\n{body}}}"


def routine(stem: str, parameters: Sequence[str], slots: int, body: Iterable[str]) -> Routine:
    """Wrap `body`, which may use every register and `slots` words from `sp` up."""
    enter, leave = ([f"{op} sp, #{4 * slots}"] if slots else [] for op in ("sub", "add"))
    lines = ("push {r4-r11, lr}", *enter, *body, *leave, "pop {r4-r11, lr}")
    return Routine(stem, tuple(parameters), lines)


def slot(index: int) -> str:
    return f"[sp, #{4 * index}]"


def transfer(direction: str, pointer: str, registers: Sequence[str]) -> str:
    """Load (`ld`) or store (`st`) words at `pointer`, and move it on. Registers must rise."""
    if len(registers) == 1:
        return f"{direction}r {registers[0]}, [{pointer}], #4"
    return f"{direction}m {pointer}!, {{{', '.join(registers)}}}"


def add(result: str, source: str, amount: int) -> Lines:
    """`result = source + amount`, for any amount, with no spare register and no change of flags."""
    op, rest = ("add", amount) if amount >= 0 else ("sub", -amount)
    lines = []
    while rest > MAX_OFFSET:
        shift = rest.bit_length() - 8
        lines.append(f"{op} {result}, {source}, #{rest >> shift << shift}")
        source, rest = result, rest & ((1 << shift) - 1)
    if rest or source != result:
        lines.append(f"{op}w {result}, {source}, #{rest}")
    return lines


def until(pointer: str, end: int, spare: str, label: int) -> Lines:
    """Branch back to `label` until `pointer` reaches the address in stack slot `end`."""
    return [f"ldr {spare}, {slot(end)}", f"cmp {pointer}, {spare}", f"bne {label}b"]


def split(count: int, most: int, unit: int = 1) -> tuple[int, int]:
    """Unroll `count` steps into a head, and a loop over a block that is a multiple of `unit`.

    The two together hold about `most` steps at most. The block is zero if no loop is needed.
    """
    if count <= max(most, 2 * unit - 1):
        return count, 0
    blocks = range(unit, max(most, unit) + 1, unit)
    block = max((size for size in blocks if size + count % size <= most), default=unit)
    return count % block, block


@dataclass(frozen=True)
class Element:
    """How one element lies in memory."""

    size: int
    signed: bool

    @property
    def load(self) -> str:
        return {1: "ldr{}b", 2: "ldr{}h", 4: "ldr"}[self.size].format("s" * self.signed)

    @property
    def store(self) -> str:
        return {1: "strb", 2: "strh", 4: "str"}[min(self.size, 4)]
