"""The tables of a flatbuffer, read by the names of their fields.

`qir.tflite_schema` declares them. Generated readers skip the fields that they do not know; this one
can list them.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import flatbuffers
import numpy as np

from qir.errors import ModelError
from qir.tflite_schema import fields


@contextmanager
def reading() -> Iterator[None]:
    """A flatbuffer has no checks of its own: damage shows as a read outside the file."""
    try:
        yield
    except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise ModelError("it is damaged or cut short; convert or copy it again") from None


class Table:
    def __init__(self, content: bytes, link: int, declaration: str) -> None:
        """The table that the offset at position `link` points to."""
        self._content, self._declaration = content, declaration
        self._table = flatbuffers.Table(content, flatbuffers.Table(content, 0).Indirect(link))

    def _offset(self, slot: int) -> int:
        return int(self._table.Offset(4 + 2 * slot))

    def __getitem__(self, name: str) -> Any:
        """A scalar, a text or a vector of numbers. One that is absent is the default, or empty."""
        slot, kind, default = fields(self._declaration)[name]
        offset, dtype = self._offset(slot), "<" + kind.strip("[]")
        if kind == "text":
            text = self._table.String(self._table.Pos + offset) if offset else b""
            return text.decode(errors="replace")
        if kind.startswith("["):
            start, length = self._vector(offset)
            return np.frombuffer(self._content, dtype, length, start)
        if not offset:
            return default
        return np.frombuffer(self._content, dtype, 1, self._table.Pos + offset).item()

    def _vector(self, offset: int) -> tuple[int, int]:
        return (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)

    def table(self, name: str, declaration: str) -> "Table | None":
        offset = self._offset(fields(self._declaration)[name].slot)
        return Table(self._content, self._table.Pos + offset, declaration) if offset else None

    def tables(self, name: str, declaration: str) -> list["Table"]:
        start, length = self._vector(self._offset(fields(self._declaration)[name].slot))
        return [Table(self._content, start + 4 * i, declaration) for i in range(length)]

    def unknown_slots(self) -> list[int]:
        """The slots that hold something, though the declaration has no field for them."""
        numbers, position = flatbuffers.number_types, self._table.Pos
        vtable = position - self._table.Get(numbers.SOffsetTFlags, position)
        count = self._table.Get(numbers.VOffsetTFlags, vtable) // 2 - 2
        known = {field.slot for field in fields(self._declaration).values()}
        return [slot for slot in range(count) if slot not in known and self._offset(slot)]
