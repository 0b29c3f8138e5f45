"""Figures and names as text, for the terminal, the report and notebooks."""

from collections import Counter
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


def short_names(names: Iterable[str], width: int) -> dict[str, str]:
    """Each name in at most about `width` characters, and unlike the others.

    Converters write names of hundreds of characters. A star stands for what is left out, so that a
    short name still picks its layer in a pipeline file.
    """
    head = width // 4  # names differ more at their ends
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        short = name if len(name) <= width else f"{name[:head]}*{name[head - width :]}"
        alike.setdefault(short, []).append(name)
    shorts = {}
    for short, group in alike.items():
        group.sort()
        for i, name in enumerate(group):
            # In sorted order, a name is most like one of its neighbours.
            neighbours = (*group[max(i - 1, 0) : i], *group[i + 1 : i + 2])
            shared = max((_common_length(name, other) for other in neighbours), default=0)
            start = max(min(shared + 4, len(name)) - width + 2, 0)
            end = start + width - 2
            part = f"{'*' * (start > 0)}{name[start:end]}{'*' * (end < len(name))}"
            shorts[name] = part if neighbours and len(name) > width else short
    # Two windows can still look the same, and those names are given whole.
    counts = Counter(shorts.values())
    return {name: short if counts[short] == 1 else name for name, short in shorts.items()}


def _common_length(a: str, b: str) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
