"""Filling a buffer's margins with its zero point, so that kernels can read padding as pixels."""

from __future__ import annotations

import numpy as np

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, in_pieces, round_up
from qir_backends.c.kernel import Kernel

_PIECE_BYTES = 64  # compilers turn copies of up to this into a few vector moves


def write_margins(code: Code, kernel: Kernel) -> None:
    """Write what goes before a kernel whose result has margins."""
    buffer = kernel.layer.output
    if any(buffer.margins):
        _write_borders(code, kernel, buffer)
    _, columns, _ = buffer.grid
    if columns % buffer.interleave and not kernel.fills_groups:
        with (
            kernel.own_part(code, "yc"),
            code.loop("x", round_up(columns, buffer.interleave), columns),
        ):
            zero = code.element(buffer.node.type.zero, kernel.at)
            code.line(buffer.store(kernel.at, zero))


def _write_borders(code: Code, kernel: Kernel, buffer: Buffer) -> None:
    """A call writes those beside its own rows. Here a group of interleaved pixels counts as one."""
    rows, columns, channels = buffer.grid
    top, left, bottom, right = buffer.margins
    left, columns, right = (-(-n // buffer.interleave) for n in (left, columns, right))
    zero = np.broadcast_to(buffer.node.type.zero, channels).astype(buffer.dtype)
    pixel = np.resize(zero, buffer.pitch).repeat(buffer.interleave).view(np.uint8)
    together = max(_PIECE_BYTES // pixel.size, 1)

    def fill(y: str, first: int, pixels: int) -> None:
        for count in in_pieces(code, "i", pixels, together):
            for size in in_pieces(code, "j", count * pixel.size, _PIECE_BYTES):
                target = f"(uint8_t *){buffer.row(y)} + ({first} + i) * {pixel.size} + j"
                code.line("QIR_SCALAR_LOOP;")  # or the pieces become one slow string instruction
                if np.ptp(pixel):
                    source = code.constant(np.tile(pixel, together))
                    code.line(f"memcpy({target}, {source} + j, {size});")
                else:
                    code.line(f"memset({target}, {pixel[0]}, {size});")

    with code.block("if (begin == 0)"):
        fill(f"({-top})", -left, top * (left + columns + right))
    with code.block("" if kernel.split == "y" else "if (begin == 0)"), kernel.own_part(code, "y"):
        fill("y", -left, left)
        fill("y", columns, right)
    with code.block(f"if (end == {kernel.parts})"):
        fill(str(rows), -left, bottom * (left + columns + right))
