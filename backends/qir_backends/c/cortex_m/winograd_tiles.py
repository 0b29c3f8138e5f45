"""The transforms of Winograd's F(4, 3), in exact integers.

Six inputs and three weights each become six terms, whose six products give four outputs. The
weights' terms are 24 times the textbook's, which makes them integers. Multiplying by the inverse of
3 modulo 2**32 then leaves eight times each output.
"""

from __future__ import annotations

import numpy as np

from qir_backends.c.cortex_m.assembly import Element, Lines, Routine, add, routine, transfer
from qir_backends.c.cortex_m.scaling import Scaling

OUTPUTS, TERMS, SCALE = 4, 6, 3
WEIGHT_TERMS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])

# From two channels of the inputs in r4 to r9 to the terms, which `r3` bytes apart start at `r0`.
# The inputs are unsigned, so plain shifts and additions cannot carry from one half to the other.
_INPUT_TERMS = """\
add r4, r8, r4, lsl #2; add r10, r6, r6, lsl #2; ssub16 r4, r4, r10; str r4, [r0]
add r9, r9, r5, lsl #2; add r10, r7, r7, lsl #2; ssub16 r9, r9, r10; str r9, [r12, r3, lsl #2]
lsl r4, r6, #2; ssub16 r4, r8, r4; lsl r9, r5, #2; ssub16 r9, r7, r9
sadd16 r10, r4, r9; str r10, [r12]; ssub16 r10, r4, r9; str r10, [r12, r3]
ssub16 r4, r8, r6; ssub16 r9, r7, r5; sadd16 r9, r9, r9
sadd16 r10, r4, r9; str r10, [r12, r3, lsl #1]; ssub16 r10, r4, r9; str r10, [r0, r3, lsl #2]"""

# From the products' sums in r4, r8 to r11 and r7, to the outputs in r4 to r7.
_OUTPUT_TERMS = """\
sub r5, r8, r9; add r6, r8, r9; add r8, r10, r11; sub r9, r10, r11
add r4, r6; add r4, r8; add r7, r5; add r7, r7, r9, lsl #3
add r5, r5, r9, lsl #1; add r6, r6, r8, lsl #2
mov r8, #0xaaaaaaaa; add r8, #1; mul r4, r4, r8; mul r5, r5, r8; mul r6, r6, r8; mul r7, r7, r8"""


def _lines(text: str) -> Lines:
    return text.replace("\n", "; ").split("; ")


def input_transform(channels: int, signed: bool, quads: int, plane_bytes: int) -> Routine:
    """Fill one window row of each term's panel, for one of the `quads` that the panels hold.

    Signed bytes are raised by 128. The last word of channels may overlap the one before it.
    """
    word: Lines = []
    for rotation in (0, 8):
        for column in range(TERMS):
            x = f"r{4 + column}"
            word += [f"ldr {x}, [r1, #{column * channels}]"]
            word += [f"eor {x}, {x}, #0x80808080"] * signed + [f"uxtb16 {x}, {x}, ror #{rotation}"]
        word += ["add r12, r0, r3", *_lines(_INPUT_TERMS), f"adds r0, #{4 * quads}"]
    lines = [f"movw r3, #{plane_bytes}", f"movw r2, #{channels // 4}", "1:", *word]
    lines += ["adds r1, #4", "subs r2, #1", "bne 1b"]
    if channels % 4:
        lines += [*add("r1", "r1", channels % 4 - 4), *word]
    return routine("spread", ("void *panel", "const void *row"), 0, lines)


def output_transform(
    filters: int, plane_bytes: int, scaling: Scaling, out: Element, other: Element | None
) -> Routine:
    """Finish the four pixels of one quad."""
    record = ["r8", "r9", "r10", "r11", "r12"][: scaling.records.shape[1]]
    sums = enumerate(("r4", "r8", "r9", "r10", "r11", "r7"))
    lines = [f"movw lr, #{filters}", "1:"]
    lines += [f"ldr {register}, [r0, #{term * plane_bytes}]" for term, register in sums]
    lines += _lines(_OUTPUT_TERMS)
    for pixel, total in enumerate(("r4", "r5", "r6", "r7")):
        if pixel:
            lines.append(f"ldrd r8, r9, [r1, #-{4 * len(record)}]")
        else:
            lines.append(transfer("ld", "r1", record))
        lines += scaling.accumulate(0, total, record, record[2])
        if other:
            lines.append(f"{other.load} {total}, [r3, #{pixel * filters * other.size}]")
            lines += scaling.accumulate(1, total, record, record[3])
        lines += scaling.finish("r9", record[-1])
        lines.append(f"{out.store} r9, [r2, #{pixel * filters * out.size}]")
    lines += [
        "adds r0, #4",
        f"adds r2, #{out.size}",
        *([f"adds r3, #{other.size}"] if other else []),
    ]
    parameters = ("const void *sums", "const void *records", "void *out", "const void *other")
    return routine("gather", parameters, 0, [*lines, "subs lr, #1", "bne 1b"])
