"""The report's charts along the network, as inline SVG. Each mark links to its layer's row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from qir.display import cell

_WIDTH, _HEIGHT = 1200, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 10, 10, 40  # margins, for the axes
_HIGHEST_DB = 80

Row = dict[str, Any]


@dataclass(frozen=True)
class _Frame:
    """Layers across, by their numbers in the table, and a quantity up from zero."""

    layers: int
    most: float
    title: str  # of the quantity

    @property
    def pitch(self) -> float:
        return (_WIDTH - _LEFT - _RIGHT) / self.layers

    def x(self, index: float) -> float:
        return round(_LEFT + self.pitch * (index + 0.5), 1)

    def y(self, value: float) -> float:
        share = min(max(value, 0) / _ticks(self.most, 5)[-1], 1)
        return round(_TOP + (_HEIGHT - _TOP - _BOTTOM) * (1 - share), 1)

    def around(self, marks: Sequence[str]) -> str:
        parts, floor = [], _HEIGHT - _BOTTOM
        for tick in _ticks(self.most, 5):
            parts.append(f'<path class="grid" d="M{_LEFT} {self.y(tick)}H{_WIDTH - _RIGHT}"/>')
            parts.append(f'<text class="up" x="{_LEFT - 6}" y="{self.y(tick) + 4}">{tick:,}</text>')
        for tick in (tick for tick in _ticks(self.layers, 16)[1:] if tick <= self.layers):
            parts.append(f'<text x="{self.x(tick - 1)}" y="{floor + 15}">{tick:,}</text>')
        parts += (
            f'<text x="{(_LEFT + _WIDTH) // 2}" y="{_HEIGHT - 6}">layer, as they run</text>',
            f'<text transform="rotate(-90)" x="{-floor // 2}" y="12">{self.title}</text>',
        )
        label = f'role="img" aria-label="{self.title}, by layer"'
        body = "".join([*parts, *marks])
        return f'<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{body}</svg>'


def _ticks(most: float, count: int) -> range:
    """About `count` round numbers, from zero to `most` or just past it."""
    least = max(most / count, 1)
    decade = 10 ** int(math.log10(least))
    gap = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
    return range(0, math.ceil(max(most, 1) / gap) * gap + 1, gap)


def _linked(index: int, row: Row, figure: str, tag: str, attributes: str) -> str:
    tip = f"<title>{escape(cell(row['name']))}: {figure}</title>"
    return f'<a href="#layer-{index}"><{tag} {attributes}>{tip}</{tag}></a>'


def error_chart(rows: Sequence[Row]) -> str:
    """Each layer's own SQNR, and that with all earlier errors."""
    points = [(i, row) for i, row in enumerate(rows) if row.get("own_sqnr") is not None]
    if not points:
        return ""
    levels = [row[key] for _, row in points for key in ("own_sqnr", "cumulative_sqnr")]
    frame = _Frame(len(rows), min(max(*levels, 10), _HIGHEST_DB), "SQNR, dB")
    line = " ".join(f"{frame.x(i)},{frame.y(row['cumulative_sqnr'])}" for i, row in points)
    dots = (
        _linked(i, row, f"{cell(own)} dB", "circle", f'cx="{frame.x(i)}" cy="{frame.y(own)}" r="4"')
        for i, row in points
        for own in [row["own_sqnr"]]
    )
    return frame.around([f'<polyline points="{line}"/>', *dots])


def memory_chart(rows: Sequence[Row]) -> str:
    """The arena in use while each layer runs. A bar spans the layers that run as one."""
    starts = [i for i, row in enumerate(rows) if row["arena_bytes"]]
    if not starts:
        return ""
    frame, bars = _Frame(len(rows), max(row["arena_bytes"] for row in rows), "RAM in use, B"), []
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        used = rows[start]["arena_bytes"]
        place = f'x="{frame.x(start - 0.45)}" y="{frame.y(used)}"'
        width, height = frame.pitch * (end - start - 0.1), frame.y(0) - frame.y(used)
        size = f'width="{width:.2f}" height="{height:.1f}"'
        kind = 'class="peak" ' * (used == frame.most)
        bars.append(_linked(start, rows[start], f"{used:,} B", "rect", f"{kind}{place} {size}"))
    return frame.around(bars)
