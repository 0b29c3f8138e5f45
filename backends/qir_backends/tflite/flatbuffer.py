"""Writes the tables of a flatbuffer from their declarations in `qir.tflite_schema`."""

from typing import Any

import flatbuffers
import numpy as np

from qir.tflite_schema import fields

_ALIGNMENT = 16  # of weights, as the schema asks, so that kernels can load them as vectors


class Table:
    def __init__(self, declaration: str, /, **values: Any) -> None:
        self._fields, self._values = fields(declaration), values

    def serialized(self, identifier: bytes) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self._build(builder), identifier)
        return bytes(builder.Output())

    def _build(self, builder: flatbuffers.Builder) -> int:
        # What a table points to must be complete before the table starts.
        given = [(self._fields[name], x) for name, x in self._values.items() if x is not None]
        links = [self._link(builder, field.type, value) for field, value in given]
        builder.StartObject(max((field.slot + 1 for field, _ in given), default=0))
        for (field, value), link in zip(given, links, strict=True):
            if link is None:
                kind = np.dtype(field.type).name.capitalize()
                getattr(builder, f"Prepend{kind}Slot")(field.slot, value, field.default)
            else:
                builder.PrependUOffsetTRelativeSlot(field.slot, link, 0)
        return int(builder.EndObject())

    @staticmethod
    def _link(builder: flatbuffers.Builder, kind: str, value: Any) -> Any:
        """The offset of a text, a table or a vector. None for a scalar."""
        if kind == "text":
            return builder.CreateString(value)
        if kind == "table":
            return value._build(builder)
        if kind == "[table]":
            links = [table._build(builder) for table in value]
            builder.StartVector(4, len(links), 4)
            for link in reversed(links):
                builder.PrependUOffsetTRelative(link)
            return builder.EndVector()
        if kind.startswith("["):
            array = np.asarray(value, "<" + kind.strip("[]")).ravel()
            builder.Prep(_ALIGNMENT if kind == "[u1]" else 1, array.nbytes)
            return builder.CreateNumpyVector(array)
        return None
