"""Filling a buffer's margins with its zero point, so that kernels can read padding as pixels."""

from __future__ import annotations

import numpy as np

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code

_PIECE_BYTES = 128  # compilers turn copies of up to this into a few vector moves


def write_margins(code: Code, buffer: Buffer) -> None:
    rows, columns, channels = buffer.grid
    top, left, bottom, right = buffer.margins
    pixel = np.broadcast_to(buffer.node.type.zero, channels).astype(buffer.dtype)
    pixel = np.resize(pixel, buffer.pitch)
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
