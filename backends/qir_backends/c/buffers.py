"""Where a tensor lies in memory. Kernels reach tensors only through this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from qir.ir import BIPOLAR, Node
from qir_backends.c.code import c_type, literal, promoted, round_up
from qir_backends.c.position import Position, grid, linear


@dataclass(eq=False)
class Buffer:
    """The stored integers (value plus zero point) of a node: rows of columns of channels.

    Targets set `margins`, `spare` and `interleave` when they choose kernels. The planner sets
    `offset`, and may set `ring` and `packed` if the buffer is not `plain` and each kernel that
    touches it allows them.
    """

    node: Node
    owner: Buffer | None = None  # the buffer whose bytes this one views under another type
    plain: bool = False  # it must stay one dense array: an input, an output, or a view's bytes
    memory: str = "arena"  # or "state", which lasts between calls, or a window's moving origin
    offset: int = 0  # of its first byte in that memory or, for a view, in its owner
    margins: tuple[int, ...] = (0, 0, 0, 0)  # pixels of value 0: top, left, bottom, right
    spare: int = 0  # channels that follow each pixel's own, and may hold anything
    interleave: int = 1  # so many pixels form a group, channel by channel; margins are whole groups
    ring: int = 0  # if not 0, only so many rows exist, and row y is at y % ring
    packed: bool = False  # `bits` an element, low bits first; each row starts on a byte
    # A delay line has its row 0 in a slot that moves; the state holds that number at this offset.
    phase: int | None = None
    mirrored: bool = False  # its slots all lie there twice, so that its rows follow each other

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.type.dtype.storage

    @property
    def grid(self) -> tuple[int, int, int]:
        return grid(self.node.shape)

    @property
    def bits(self) -> int:
        """The bits of an element. Packed, it is its stored integer less its type's least, and for
        a bipolar one 0 or 1; the type must have at most 4 bits."""
        if self.packed:
            return next(bits for bits in (1, 2, 4) if self.node.type.dtype.bits <= bits)
        return 8 * self.dtype.itemsize

    @property
    def pitch(self) -> int:
        """Elements from one pixel to the next."""
        return self.grid[2] + self.spare

    @property
    def row_elements(self) -> int:
        columns = round_up(self.grid[1], self.interleave)
        return (self.margins[1] + columns + self.margins[3]) * self.pitch

    @property
    def row_bytes(self) -> int:
        return -(-self.row_elements * self.bits // 8)

    @property
    def bytes(self) -> int:
        return (self.ring or self.margins[0] + self.grid[0] + self.margins[2]) * self.row_bytes

    @property
    def start(self) -> int:
        """Of its first byte in its memory, even for a view."""
        return self.offset + (self.owner.offset if self.owner else 0)

    @property
    def phase_name(self) -> str:
        """The C variable that holds the phase, in each function that touches the buffer."""
        return f"phase{self.phase}"

    def row(self, y: str) -> str:
        """A pointer to column 0 of row `y`: to its element type or, if packed, to bytes."""
        top, left = self.margins[:2]
        start = self.start + top * self.row_bytes + left * self.pitch * self.dtype.itemsize
        owner, terms = self.owner or self, []
        if owner.mirrored and owner.phase is not None:
            terms.append((owner.phase_name, owner.row_bytes))
        elif owner.phase is not None:
            slot, rows = linear((y, 1), (owner.phase_name, 1)), self.grid[0]
            y = f"({slot} < {rows} ? {slot} : {slot} - {rows})"
        elif self.ring:
            y = f"(int)((unsigned){y} % {self.ring})"
        terms.append((y, self.row_bytes))
        type = "uint8_t" if self.packed else c_type(self.dtype)
        return f"(({type} *)(void *)({owner.memory} + {linear(*terms, offset=start)}))"

    def index(self, at: Position) -> str:
        if (n := self.interleave) > 1:
            return linear((f"({at.x} & -{n})", self.pitch), (at.c, n), (f"({at.x} & {n - 1})", 1))
        return linear((at.x, self.pitch), (at.c, 1))

    def pointer(self, at: Position) -> str:
        """The address of an element that is not packed."""
        return f"({self.row(at.y)} + {self.index(at)})"

    def load(self, at: Position) -> str:
        """The stored integer at `at`."""
        if not self.packed:
            return promoted(f"{self.row(at.y)}[{self.index(at)}]", self.dtype)
        byte, shift = self._bit_field(at)
        code = f"({byte} >> {shift} & {2**self.bits - 1})"
        dtype = self.node.type.dtype
        return linear((code, 2 if dtype == BIPOLAR else 1), offset=dtype.lo)

    def store(self, at: Position, stored: str) -> str:
        """The statement that puts the operand `stored` at `at`."""
        if not self.packed:
            return f"{self.row(at.y)}[{self.index(at)}] = ({c_type(self.dtype)}){stored};"
        byte, shift = self._bit_field(at)
        dtype = self.node.type.dtype
        code = f"({stored} > 0)" if dtype == BIPOLAR else f"({stored} - {literal(dtype.lo)})"
        kept = f"({byte} & ~({2**self.bits - 1} << {shift}))"
        return f"{byte} = (uint8_t)({kept} | {code} << {shift});"

    def _bit_field(self, at: Position) -> tuple[str, str]:
        bit = linear((self.index(at), self.bits))
        return f"{self.row(at.y)}[{bit} >> 3]", f"({bit} & 7)"
