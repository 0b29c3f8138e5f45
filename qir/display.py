"""Figures and names as text, for the terminal, the report and notebooks."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any


def cell(value: Any) -> str:
    """A figure or a name, as tables show it."""
    if isinstance(value, float):
        return "exact" if value == float("inf") else f"{value:,.{1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else f"{value:,}" if type(value) is int else printable(str(value))


def printable(text: str) -> str:
    """Names come from models, and must not steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def html_table(caption: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A plain table under a line of text. Columns that hold nothing are left out."""
    columns = [c for c in zip(headings, *rows, strict=True) if any(v is not None for v in c[1:])]
    lines = (
        "".join(_tagged(tag, value) for value in line)
        for number, line in enumerate(zip(*columns, strict=True))
        for tag in ["td" if number else "th"]
    )
    return f"<p>{escape(caption)}</p><table>{''.join(f'<tr>{x}</tr>' for x in lines)}</table>"


def _tagged(tag: str, value: Any) -> str:
    side = "left" if isinstance(value, str) else "right"
    return f'<{tag} style="text-align:{side}">{escape(cell(value))}</{tag}>'
