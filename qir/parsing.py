"""Lark, as both of qir's small languages use it."""

from collections.abc import Iterator, Mapping
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from qir.source import Mistake, brief

MAX_NESTING = 32
_UNCLOSED = {
    '"': "is never closed",
    "[": "is never closed, nests too deep, or holds something other than numbers",
}


class _NestingLimit(PostLex):
    """Refuses deep nesting as soon as it opens. Grammars name their brackets as below."""

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth, changes = 0, {"OPEN": 1, "LEFT": 1, "CLOSE": -1, "RIGHT": -1}
        for token in stream:
            if (depth := depth + changes.get(token.type, 0)) > MAX_NESTING:
                raise Mistake(f"brackets may nest {MAX_NESTING} deep at most", offset_of(token))
            yield token


class Language:
    """A grammar whose rules are the methods of `builder`. `terms` describes its terminals."""

    def __init__(self, grammar: str, builder: Transformer[Any, Any], terms: Mapping[str, str]):
        self._lark = Lark(
            grammar, parser="lalr", lexer="basic", transformer=builder, postlex=_NestingLimit()
        )
        self._terms = {t.name: repr(t.pattern.value) for t in self._lark.terminals}
        self._terms |= {"$END": "the end", **terms}

    def parse(self, text: str) -> Any:
        try:
            return self._lark.parse(text)
        except UnexpectedCharacters as error:
            found = error.char
            problem = _UNCLOSED.get(found, "is out of place")
            raise Mistake(f"this {brief(found)} {problem}", error.pos_in_stream) from None
        except UnexpectedToken as error:
            expected = " or ".join(sorted({self._terms[name] for name in error.expected}))
            if error.token.type == "$END":
                end = len(text.rstrip())
                raise Mistake(f"the text ends early: expected {expected}", end) from None
            message = f"expected {expected}, not {brief(error.token)}"
            raise Mistake(message, offset_of(error.token)) from None


def offset_of(token: Token) -> int:
    return token.start_pos or 0
