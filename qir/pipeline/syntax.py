"""The text of a pipeline: `name` or `name(option=value, ...)`, separated by commas."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from lark import Token, Transformer

from qir.errors import PipelineError
from qir.options import Word
from qir.parsing import Language, offset_of
from qir.source import Mistake, Source

MAX_LENGTH = 100_000
_WORD = r"[^\s,()\[\]='\"]+"
_GRAMMAR = rf"""
start: _items
_items: (_item ("," _item)* ","?)?
_item: call | quoted | group
call: WORD (OPEN (option ("," option)* ","?)? CLOSE)?
option: WORD "=" _item
quoted: STRING
group: OPEN _items CLOSE | LEFT _items RIGHT
OPEN: "("
CLOSE: ")"
LEFT: "["
RIGHT: "]"
WORD: /{_WORD}/
STRING: /"[^"]*"|'[^']*'/
%ignore /\s+/
"""


@dataclass(frozen=True)
class Span:
    """A stretch of a source, to read further or to blame."""

    source: Source
    start: int
    end: int

    @staticmethod
    def of(text: str, origin: str) -> Span:
        return Span(Source(text, origin), 0, len(text))

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def error(self, message: object) -> PipelineError:
        return self.source.error(PipelineError, str(message), self.start)


@dataclass(frozen=True)
class Argument:
    key: Span
    value: Any  # a `Word`, quoted text, or a list of values
    inside: Span  # the value as written, without its quotes or outer brackets


@dataclass(frozen=True)
class Call:
    name: str
    at: Span
    arguments: dict[str, Argument] = field(default_factory=dict)
    folder: Path = Path()  # where its relative paths start


@dataclass(frozen=True)
class _Item:
    start: int
    end: int
    name: Token | None = None
    options: tuple[tuple[Token, _Item], ...] = ()
    items: tuple[_Item, ...] | None = None


class _Builder(Transformer[Token, Any]):
    def start(self, items: list[_Item]) -> list[_Item]:
        return items

    def option(self, parts: list[Any]) -> tuple[Any, ...]:
        return tuple(parts)

    def call(self, parts: list[Any]) -> _Item:
        return _Item(parts[0].start_pos, parts[-1].end_pos, parts[0], tuple(parts[2:-1]))

    def quoted(self, parts: list[Any]) -> _Item:
        return _Item(parts[0].start_pos + 1, parts[0].end_pos - 1)

    def group(self, parts: list[Any]) -> _Item:
        return _Item(parts[0].end_pos, parts[-1].start_pos, items=tuple(parts[1:-1]))


@cache
def _language() -> Language:
    return Language(_GRAMMAR, _Builder(), {"WORD": "a name", "STRING": "quoted text"})


def parse_calls(span: Span, folder: Path = Path()) -> list[Call]:
    def part(start: int, end: int) -> Span:
        return Span(span.source, span.start + start, span.start + end)

    def value_of(item: _Item) -> Any:
        if item.items is not None:
            return [value_of(each) for each in item.items]
        text = span.text[item.start : item.end]
        return Word(text) if item.name else text

    def call_of(item: _Item) -> Call:
        if item.name is None:
            raise Mistake("expected a name, with no quotes or brackets around it", item.start - 1)
        arguments: dict[str, Argument] = {}
        for key, value in item.options:
            at, name = part(offset_of(key), offset_of(key) + len(key)), key.replace("-", "_")
            if name in arguments:
                raise at.error(f"{name} is given twice")
            arguments[name] = Argument(at, value_of(value), part(value.start, value.end))
        return Call(str(item.name), part(item.start, item.end), arguments, folder)

    try:
        if len(span.text) > MAX_LENGTH:
            raise Mistake(f"a pipeline may have {MAX_LENGTH} characters at most")
        if re.fullmatch(f"({_WORD}(,{_WORD})*)?", span.text):  # the usual case needs no parser
            return [Call(w[0], part(*w.span()), {}, folder) for w in re.finditer(_WORD, span.text)]
        return [call_of(item) for item in _language().parse(span.text)]
    except Mistake as mistake:
        raise part(mistake.offset or 0, 0).error(mistake) from None


def spell(value: Any) -> str:
    """`value` as an option is written."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spell, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = str(value)
    if re.fullmatch(_WORD, text):
        return text
    return f'"{text}"' if "'" in text else f"'{text}'"
