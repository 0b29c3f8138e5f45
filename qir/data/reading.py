"""How files become a model's samples. The model records it, so that it need be said only once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from qir.errors import DataError, unknown
from qir.ir import Graph
from qir.options import Word, coerce, options_of
from qir.source import Mistake


@dataclass(frozen=True)
class Reading:
    """The options for reading pictures, tables and sound. See docs/data.md."""

    hop: int | None = None  # rows or frames from one window to the next; by default, its length
    columns: tuple[str, ...] = ()  # of a table, in the order that the model takes them
    label_column: str | None = None
    decimal: Literal["point", "comma"] | None = None
    sample_rate: int | None = None
    letterbox: Literal["center", "corner"] | None = None
    fill: int = 114  # the grey around a letterboxed picture, as the YOLO family is trained with
    bgr: bool = False
    classes: tuple[str, ...] = ()  # their names, in the order of the model's scores

    def __post_init__(self) -> None:
        for name in ("hop", "sample_rate"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise DataError(f"{name} must be 1 or more, not {value}")
        if not 0 <= self.fill <= 255:
            raise DataError(f"fill must be 0 to 255, not {self.fill}")

    @staticmethod
    def recorded(graph: Graph) -> Reading:
        return Reading().updated({name: graph.meta.get(name) for name in options_of(Reading)})

    def updated(self, given: Mapping[str, Any]) -> Reading:
        """These options with others on top, which may be text as a command line gives it."""
        options, changes = options_of(Reading), {}
        for name, value in given.items():
            if name not in options:
                raise DataError(unknown("option", name, options))
            if isinstance(value, str) and options[name].default == ():
                value = [item.strip() for item in value.split(",")]
            elif isinstance(value, str):
                value = Word(value)
            try:
                if value is not None:
                    changes[name] = coerce(value, options[name].hint, name)
            except Mistake as mistake:
                raise DataError(str(mistake)) from None
        return replace(self, **changes)

    def record(self, graph: Graph) -> None:
        for name, option in options_of(Reading).items():
            graph.meta.pop(name, None)
            if (value := getattr(self, name)) != option.default:
                graph.meta[name] = value
