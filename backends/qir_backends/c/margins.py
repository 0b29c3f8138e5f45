"""Filling a buffer's margins with its zero point, so that kernels can read padding as pixels."""

from __future__ import annotations

import numpy as np

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, round_up
from qir_backends.c.kernel import Kernel

_PIECE_BYTES = 128  # compilers turn copies of up to this into a few vector moves


def write_margins(code: Code, kernel: Kernel) -> None:
    """Write what goes before a kernel whose result has margins."""
    buffer = kernel.layer.output
    if any(buffer.margins):
        with code.block("if (begin == 0)"):
            _write_borders(code, buffer)
    _, columns, _ = buffer.grid
    if columns % buffer.interleave and not kernel.fills_groups:
        with (
            kernel.own_part(code, "yc"),
            code.loop("x", round_up(columns, buffer.interleave), columns),
        ):
            zero = code.element(buffer.node.type.zero, kernel.at)
            code.line(buffer.store(kernel.at, zero))


def _write_borders(code: Code, buffer: Buffer) -> None:
    """Here a group of interleaved pixels counts as one."""
    rows, columns, channels = buffer.grid
    top, left, bottom, right = buffer.margins
    left, columns, right = (-(-n // buffer.interleave) for n in (left, columns, right))
    zero = np.broadcast_to(buffer.node.type.zero, channels).astype(buffer.dtype)
    pixel = np.resize(zero, buffer.pitch).repeat(buffer.interleave)
    raw = pixel.view(np.uint8)
    pitch = left + columns + right
    together = max(_PIECE_BYTES // pixel.nbytes, 1)
    is_uniform = bool((raw == raw[0]).all())

    def fill(first: str, pixels: int) -> None:
        pieces, rest = divmod(pixels, together)
        at = f"arena + {buffer.offset} + ({first} + i * {together}) * {pixel.nbytes}"
        for start, stop, count in ((0, pieces, together), (pieces, pieces + 1, rest)):
            if not count or start == stop:
                continue
            with code.loop("i", stop, start):
                if is_uniform:
                    code.line(f"memset({at}, {raw[0]}, {count * pixel.nbytes});")
                else:
                    source = code.constant(np.tile(pixel, together))
                    code.line(f"memcpy({at}, {source}, {count * pixel.nbytes});")

    fill("0", top * pitch + left)
    if left + right:  # a row's right margin runs into the next one's left
        with code.loop("y", top + rows - 1, top):
            fill(f"y * {pitch} + {left + columns}", right + left)
    fill(str((top + rows) * pitch - right), right + bottom * pitch)
