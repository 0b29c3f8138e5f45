"""The grammar of the text form, and the statements that it gives."""

from __future__ import annotations

import json
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from lark import Token, Transformer

from qir.ir.types import MAX_RANK
from qir.options import Word
from qir.parsing import Language, offset_of
from qir.source import Mistake
from qir.text.literals import read_array

# No word is reserved, so a value can be called `output`. An array is one token, for speed.
_GRAMMAR = r"""
start: (definition | directive | block)*
block: text text LEFT start RIGHT
definition: text "=" text OPEN pairs CLOSE [":" type]
directive: text text ["=" value]
type: text [array] [LEFT pairs RIGHT]
pairs: (_argument ("," _argument)* ","?)?
_argument: value | pair
pair: text "=" value
?value: text | array | reference | group
group: OPEN (value ("," value)* ","?)? CLOSE
reference: "@" text [":" text]
text: WORD | STRING
array: ARRAY
OPEN: "("
CLOSE: ")"
LEFT: "{"
RIGHT: "}"
WORD: /[\w.+\-\/]+/
STRING: /"(?>(?:[^"\\\n]+|\\.)*)"/
%ignore /(?>(?:\s+|#[^\n]*)+)/
"""
# Balanced brackets, as deep as an array can be. The groups are atomic, so nothing backtracks.
_OPENING, _CLOSING = r"\[(?>(?:[^\[\]#=:()]+|#.*", r")*)\]"
_GRAMMAR += f"ARRAY: /{'|'.join([_OPENING] * MAX_RANK)}{_CLOSING * MAX_RANK}/"


class Value(NamedTuple):
    """A `Word`, quoted text, an array, a `Reference` or a list of values, with its offset."""

    content: Any
    at: int


class Reference(NamedTuple):
    key: str
    checksum: str | None


class Arguments(NamedTuple):
    positional: list[Value]
    named: dict[str, tuple[Value, Value]]  # the name as written, and the value


class Type(NamedTuple):
    dtype: Value
    shape: Value | None
    meaning: Arguments | None


class Definition(NamedTuple):
    name: Value
    op: Value
    arguments: Arguments
    type: Type | None


class Directive(NamedTuple):
    keyword: Value
    subject: Value
    value: Value | None


class Block(NamedTuple):
    """A graph within the graph."""

    keyword: Value
    name: Value
    statements: list[Statement]


Statement: TypeAlias = Definition | Directive | Block


class _Builder(Transformer[Token, Any]):
    def start(self, statements: list[Any]) -> list[Any]:
        return statements

    def definition(self, parts: list[Any]) -> Definition:
        return Definition(parts[0], parts[1], parts[3], parts[5])

    def directive(self, parts: list[Any]) -> Directive:
        return Directive(*parts)

    def type(self, parts: list[Any]) -> Type:
        return Type(parts[0], parts[1], parts[3])

    def block(self, parts: list[Any]) -> Block:
        return Block(parts[0], parts[1], parts[3])

    def pairs(self, parts: list[Any]) -> Arguments:
        arguments = Arguments([], {})
        for part in parts:
            if isinstance(part, Value):
                arguments.positional.append(part)
            elif part[0].content in arguments.named:
                raise Mistake(f"{part[0].content} is given twice", part[0].at)
            else:
                arguments.named[part[0].content] = part
        return arguments

    def pair(self, parts: list[Value]) -> tuple[Value, ...]:
        return tuple(parts)

    def group(self, parts: list[Any]) -> Value:
        return Value(parts[1:-1], offset_of(parts[0]))

    def reference(self, parts: list[Any]) -> Value:
        key, checksum = parts
        return Value(Reference(str(key.content), checksum and checksum.content), key.at)

    def text(self, parts: list[Token]) -> Value:
        token, at = parts[0], offset_of(parts[0])
        if token.type == "WORD":
            return Value(Word(token), at)
        try:
            return Value(json.loads(token, strict=False), at)
        except json.JSONDecodeError as error:
            raise Mistake(
                "this is no JSON escape; write a backslash as \\\\", at + error.pos
            ) from None

    def array(self, parts: list[Token]) -> Value:
        at = offset_of(parts[0])
        return Value(read_array(parts[0].value, at), at)


@cache
def _language() -> Language:
    terms = {"WORD": "a name or number", "STRING": "a name or number", "ARRAY": "an array"}
    return Language(_GRAMMAR, _Builder(), terms)


def parse_statements(text: str) -> list[Statement]:
    statements: list[Statement] = _language().parse(text)
    return statements
