"""Tables, figures and progress, as the commands print them."""

import json
import logging
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from qir.display import cell, printable, short_names
from qir.progress import ProgressReporter
from qir.summary import Summary

_WIDEST_CELL = 65


class TerminalReporter(ProgressReporter):
    def tell(self, text: str, level: int) -> None:
        heading = "warning" if level == logging.WARNING else "note"
        print(f"{heading}: {printable(text)}", file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns, with numbers to the right. Columns that hold nothing are left out.

    rich would take seconds over 10,000 rows.
    """
    columns = []
    for heading, *values in zip(headings, *rows, strict=True):
        if any(value is not None for value in values):
            short = short_names(cells := [heading, *map(cell, values)], _WIDEST_CELL)
            cells = [short[text] for text in cells]
            align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
            width = max(map(len, cells))
            columns.append([align(text, width) for text in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no infinity, so the largest float stands in for it."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(sys.float_info.max, value)
    return value


def describe_size(summary: Summary) -> str:
    size = f"weights {summary.weight_bytes:,} B"
    if not summary.target:
        return size
    return (
        f"{size}, flash {summary.flash_bytes:,} B, RAM {summary.arena_bytes:,} B ({summary.target})"
    )
