"""Tables, figures and progress, as the commands print them."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from qir.evaluation import Scores
from qir.pipeline.context import Reporter
from qir.report.rows import cell, printable
from qir.summary import Summary

T = TypeVar("T")


class TerminalReporter(Reporter):
    """Notes go to standard error, and so do progress bars if that is a terminal."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._bars: Any = None

    def progress(
        self, items: Iterable[T], description: str, total: int | None = None
    ) -> Iterable[T]:
        return self._tracked(items, description, total) if sys.stderr.isatty() else items

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            print(f"note: {printable(text)}", file=sys.stderr)

    def _tracked(self, items: Iterable[T], description: str, total: int | None) -> Iterable[T]:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        # Bars nest when a search runs a pipeline, so they share one display.
        self._bars = self._bars or Progress(console=Console(stderr=True), transient=True)
        task = self._bars.add_task(escape(description))
        self._bars.start()
        try:
            yield from self._bars.track(items, total, task_id=task)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns, with numbers to the right. Columns that hold nothing are left out.

    rich would cut names to the terminal's width, and takes seconds over 10,000 rows.
    """
    columns = []
    for heading, *values in zip(headings, *rows, strict=True):
        if any(value is not None for value in values):
            cells = [heading, *map(cell, values)]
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


def describe_scores(scores: Scores, other: str) -> list[str]:
    lines = []
    if scores.top1 is not None:
        theirs = "" if scores.against_top1 is None else f" ({other}: {scores.against_top1:.2f}%)"
        lines.append(f"top-1 {scores.top1:.2f}%{theirs}")
    if scores.agreement is not None:
        lines.append(f"agreement {scores.agreement:.2f}%")
    if scores.sqnr is not None:
        lines.append(
            "identical outputs" if scores.sqnr == math.inf else f"SQNR {scores.sqnr:.1f} dB"
        )
    return lines


def describe_size(summary: Summary) -> str:
    size = f"weights {summary.weight_bytes:,} B"
    if not summary.target:
        return size
    return (
        f"{size}, flash {summary.flash_bytes:,} B, RAM {summary.arena_bytes:,} B ({summary.target})"
    )
