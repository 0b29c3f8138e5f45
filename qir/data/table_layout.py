"""What the top of a CSV file says of the rest: its dialect, its header, and where numbers begin."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import clevercsv

from qir.data.folders import position_of
from qir.data.reading import Reading
from qir.errors import DataError, unknown
from qir.source import brief

# Anything that some country writes as a number. The decimal mark then decides if it is read.
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)[\d.,]+([eE][+-]?\d+)?")
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SNIFFED_LINES = 20


@dataclass(frozen=True)
class Layout:
    path: Path
    delimiter: str
    decimal: str
    width: int  # cells in a row, less the empty ones at its end
    first_row: int  # how many lines lie above the numbers
    names: tuple[str, ...]  # of the columns; their numbers from 1 if there is no header
    has_header: bool

    @staticmethod
    def of(path: Path, lines: Sequence[str], reading: Reading) -> Layout:
        """The layout that the first `lines` of a file show."""
        delimiter = _delimiter(lines)
        rows = [cells_of(line, delimiter) for line in lines]
        numeric = [i for i, row in enumerate(rows) if any(map(_NUMBER.fullmatch, row))]
        if not numeric:
            raise DataError(f"{path}: its first {len(lines)} lines hold no row of numbers")
        widths = Counter(len(rows[i]) for i in reversed(numeric))
        width = widths.most_common(1)[0][0]
        # Titles and notes such as `rate;100` start with a word, and are narrower than the table.
        first = next(i for i in numeric if len(rows[i]) >= width or not rows[i][0][:1].isalpha())
        # A header has a name for every column, but perhaps for an index. Units may follow it.
        above = [i for i in range(first) if len(rows[i]) >= width and i not in numeric]
        wanted = [
            i for i in above if all(position_of(x, rows[i]) is not None for x in reading.columns)
        ]
        header = rows[(wanted or above)[0 if width > 1 else -1]] if above else None
        if header is None and _is_header(rows[first], rows[numeric[-1]]):
            header, first = rows[first], first + 1
        width = max(width, len(header or ()))
        names = header or [str(i + 1) for i in range(width)]
        decimal = _decimal(path, rows, first, delimiter, reading)
        return Layout(path, delimiter, decimal, width, first, tuple(names), bool(header))

    def column(self, name: str) -> int:
        """The index of the column with this name, or else with this number."""
        index = position_of(name, self.names)
        if index is not None and self.names.count(self.names[index]) > 1:
            raise DataError(f"{self.path} has two columns named {name!r}; pick them by number")
        if index is None and name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        if index is None:
            reason = "" if self.has_header else " has no header, so its columns go by number"
            raise DataError(f"{self.path}{reason}: {unknown('column', name, self.names)}")
        return index


def cells_of(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without the spaces around them or the empty ones at its end."""
    reader = csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True)
    try:
        cells = [
            cell.strip(" \t\0\xa0").replace("\N{MINUS SIGN}", "-") for cell in next(reader, [])
        ]
    except csv.Error as error:
        raise DataError(f"the line {brief(line)} is no CSV: {error}") from None
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _delimiter(lines: Sequence[str]) -> str:
    filled = [line for line in lines if re.search(r"\w", line)][-_SNIFFED_LINES:]
    sample = "".join(filled).replace("\0", "")
    # A comma may be a decimal mark and a space may be padding, so neither competes with the others.
    for delimiters in (";\t|", ",", " "):
        used = [
            x for x in delimiters if sum(x in line.strip(" ") for line in filled) * 2 > len(filled)
        ]
        if used and (dialect := clevercsv.Sniffer().sniff(sample, used)) and dialect.delimiter:
            return str(dialect.delimiter)
    return ","


def _is_header(row: Sequence[str], data: Sequence[str]) -> bool:
    """Whether a row that holds numbers names the columns all the same, given a row of `data`."""
    above_numbers = [a for a, b in zip(row, data, strict=False) if _NUMBER.fullmatch(b)]
    words = [cell for cell in above_numbers if cell and not _NUMBER.fullmatch(cell)]
    # pandas numbers the columns that have no names.
    names = [cell for cell in row if cell]
    counts_up = len(names) > 1 and names == [str(i) for i in range(len(names))]
    has_fractions = not all(cell.lstrip("+-").isdecimal() for cell in data)
    return 2 * len(words) > len(above_numbers) or (counts_up and (has_fractions or not row[0]))


def _decimal(
    path: Path, rows: Sequence[Sequence[str]], first: int, delimiter: str, reading: Reading
) -> str:
    if reading.decimal:
        return "." if reading.decimal == "point" else ","
    marked = [
        (line, cell)
        for line, row in enumerate(rows[first:], first + 1)
        for cell in row
        if _NUMBER.fullmatch(cell) and cell.count(".") + cell.count(",") == 1
    ]
    usual = "," if delimiter == ";" else "."
    for _, cell in marked:
        if not _COULD_BE_THOUSANDS.fullmatch(cell):
            return "," if "," in cell else "."
    for line, cell in marked:
        if usual not in cell:
            raise DataError(
                f"{path}, line {line}: {cell} could be about {cell[:-4]} or a thousand times that; "
                "say which with --decimal point or --decimal comma"
            )
    return usual if marked else "."
