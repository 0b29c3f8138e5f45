"""CSV files as samples. Each is read once, a chunk at a time, into a temporary array on disk."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from qir.data.dataset import Batch
from qir.data.fitting import labels
from qir.data.folders import class_number, position_of
from qir.data.reading import Reading
from qir.data.stored import Spool
from qir.data.table_layout import Layout, cells_of
from qir.data.windows import Window, WindowedDataset
from qir.errors import DataError
from qir.ir import Array, Ints, Node
from qir.source import brief

_CHUNK_CHARACTERS = 1 << 20
_HEAD_LINES = 200  # within which the numbers must begin
_FOOT_LINES = 10  # within which a spreadsheet's totals lie
_TOTAL = re.compile(r"[\W]*(grand )?(totals?|sum|mean|average)\b", re.I)
_LABEL_NAMES = ("label", "class")
_LARGEST = float(np.finfo(np.float32).max)
_DECIMAL = r"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?"


class TableDataset(WindowedDataset):
    """Each row is a sample or, if the input is a sequence, a step in time. A window takes the label
    of its last row."""

    def __init__(self, files: Sequence[Path], y: Ints | None, node: Node, reading: Reading) -> None:
        lengths = []
        for number, path in enumerate(files):
            lines = _chunks(path)
            head = next(lines, [])
            table = _Table(Layout.of(path, head[:_HEAD_LINES], reading), reading)
            if number == 0:
                first, window = table, table.window(node)
                self._rows, self._labels = Spool((len(table.columns),)), Spool(())
                # The other files then give the same columns, in whatever order they hold them.
                self.reading = reading = replace(reading, columns=table.names)
            elif (len(table.columns), table.has_labels) != (len(first.columns), first.has_labels):
                raise DataError(f"{path} has other columns than {files[0]}")
            before = len(self._rows)
            for rows in table.rows(head, lines):
                self._rows.append(np.ascontiguousarray(rows[:, : len(table.columns)]))
                if table.has_labels:
                    self._labels.append(np.ascontiguousarray(rows[:, -1]))
            lengths.append(len(self._rows) - before)
            if lengths[-1] < window.length:
                raise DataError(
                    f"{path} has {lengths[-1]} rows, but input {node.name!r} takes {window.length}"
                )
        super().__init__(node, window, reading.hop, lengths, y)
        self._offsets = np.cumsum(lengths) - lengths
        self.labelled |= first.has_labels

    def windows(self, recording: int, starts: Ints) -> Array:
        rows = self._offsets[recording] + starts[:, None] + np.arange(self.window.length)
        return np.asarray(self._rows.view()[rows])

    def read(self, indices: Ints) -> Batch:
        batch = super().read(indices)
        if not len(self._labels):
            return batch
        recordings, starts = self.locate(indices)
        y = self._labels.view()[self._offsets[recordings] + starts + self.window.length - 1]
        return Batch(batch.x, labels(y, len(y), "the table"))


class _Table:
    """The chosen columns of one file."""

    def __init__(self, layout: Layout, reading: Reading) -> None:
        self._layout, self._reading = layout, reading
        usual = (name for name in _LABEL_NAMES if position_of(name, layout.names) is not None)
        label = reading.label_column or next(usual, None)
        self._label = [layout.column(label)] if label else []
        # A column with no name in a header is the index that a data frame adds.
        named = [i for i, name in enumerate(layout.names) if name and i not in self._label]
        self.columns = [layout.column(name) for name in reading.columns] or named
        self.has_labels = bool(self._label)
        self._number = re.compile(_DECIMAL.format(mark=layout.decimal))

    @property
    def names(self) -> tuple[str, ...]:
        """What to ask of another file, to get the same columns."""
        names = tuple(self._layout.names[i] for i in self.columns)
        telling = self._layout.has_header and len(set(names)) == len(names)
        return self._reading.columns or (names if telling else ())

    def window(self, node: Node) -> Window:
        if self.columns and (window := Window.fitting(node, len(self.columns), self._reading.hop)):
            return window
        names = brief(", ".join(self._layout.names[i] for i in self.columns))
        raise DataError(
            f"{self._layout.path} has {len(self.columns)} columns, {names}, which do not fit input "
            f"{node.name!r}, {node.type}; pick them with --columns"
        )

    def rows(self, head: list[str], rest: Iterator[list[str]]) -> Iterator[Array]:
        """Float32 chunks of the chosen columns, followed by any labels."""
        line = self._layout.first_row + 1
        chunk: list[str] | None = head[self._layout.first_row :]
        while chunk is not None:
            rows = self._read_quickly(chunk)
            yield self._read_carefully(chunk, line) if rows is None else rows
            line, last, chunk = line + len(chunk), chunk, next(rest, None)
        for number, text in list(enumerate(last, line - len(last)))[-_FOOT_LINES:]:
            if _TOTAL.match(text):
                raise DataError(f"{self._layout.path}, line {number} is a total; remove it")

    def _read_quickly(self, lines: list[str]) -> Array | None:
        """NumPy's reader, for regular lines of finite numbers. It cannot say where a fault lies."""
        layout, text = self._layout, "".join(lines)
        lines = [line for line in lines if line[0] != "\n"] if "\n\n" in f"\n{text}" else lines
        # NumPy does not notice surplus cells, as a decimal comma makes in a file of commas.
        delimiters = len(cells := lines[0].split(layout.delimiter)) - 1 if lines else 0
        if not lines or "".join(cells[layout.width :]).strip():
            return None
        if text.count(layout.delimiter) != delimiters * len(lines):
            return None
        if layout.decimal == ",":
            if layout.delimiter == ",":
                return None
            lines = "".join(lines).replace(".", "?").replace(",", ".").splitlines()
        with suppress(ValueError), np.errstate(over="ignore"):
            rows = np.loadtxt(
                lines,
                np.float32,
                comments=None,
                delimiter=layout.delimiter,
                usecols=self.columns + self._label,
                ndmin=2,
                quotechar='"',
            )
            return rows if len(rows) == len(lines) and np.isfinite(rows).all() else None
        return None

    def _read_carefully(self, lines: list[str], first_line: int) -> Array:
        layout, rows = self._layout, []
        for number, line in enumerate(lines, first_line):
            if not (cells := cells_of(line, layout.delimiter)):
                continue
            where = f"{layout.path}, line {number}"
            if line.count('"') % 2:
                raise DataError(f"{where} leaves a quotation open, but a cell cannot span lines")
            if len(cells) > layout.width:
                raise DataError(f"{where} has {len(cells)} cells, where others have {layout.width}")
            cells += [""] * (layout.width - len(cells))
            rows.append([self._value(cells[i], i, where) for i in self.columns + self._label])
        return np.array(rows, np.float32).reshape(-1, len(self.columns + self._label))

    def _value(self, cell: str, column: int, where: str) -> float:
        is_label = column in self._label
        if is_label and self._reading.classes and cell:
            return class_number(cell, self._reading.classes, where)
        if self._number.fullmatch(cell) and abs(value := float(cell.replace(",", "."))) <= _LARGEST:
            return value
        where += f", column {brief(self._layout.names[column])}"
        if not cell:
            raise DataError(f"{where} is empty; fill the gap or remove the row")
        mark = "point" if self._layout.decimal == "." else "comma"
        remedy = (
            "name the classes in order with --classes"
            if is_label
            else "mend it, or leave the column out with --columns"
        )
        raise DataError(f"{where}: {brief(cell)} is no number with a decimal {mark}; {remedy}")


def _chunks(path: Path) -> Iterator[list[str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while lines := file.readlines(_CHUNK_CHARACTERS):
                yield lines
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error}") from None
