"""Text that people write, and errors that point into it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from qir.errors import QirError

E = TypeVar("E", bound=QirError)

_EXCERPT = 40  # characters shown on each side of a mistake


@dataclass(frozen=True)
class Source:
    text: str
    origin: str  # a file's path, or what else the text is

    @classmethod
    def read(cls, path: Path, error: type[QirError]) -> Self:
        try:
            return cls(path.read_text("utf-8-sig"), str(path))
        except OSError as failure:
            raise error(f"{path}: {failure.strerror}") from None
        except UnicodeDecodeError:
            raise error(f"{path} is not UTF-8 text; save it as UTF-8") from None

    def error(self, kind: type[E], message: str, offset: int) -> E:
        """An error that gives the line and column of `offset`, and underlines it."""
        start = self.text.rfind("\n", 0, offset) + 1
        line, column = self.text.count("\n", 0, start) + 1, offset - start + 1
        before = self.text[max(start, offset - _EXCERPT) : offset].lstrip()
        after = self.text[offset : offset + _EXCERPT].partition("\n")[0]
        excerpt = "".join(c if c.isprintable() else " " for c in before + after)
        return kind(
            f"{self.origin}, line {line}, column {column}: {message}\n"
            f"    {excerpt}\n    {' ' * len(before)}^"
        )


class Mistake(Exception):
    """Something wrong in a text. Whoever holds the `Source` turns it into a `QirError`."""

    def __init__(self, message: str, offset: int | None = None) -> None:
        super().__init__(message)
        self.offset = offset


def brief(text: object) -> str:
    """`text` in quotes, cut short enough for a message."""
    text = str(text)
    return repr(text if len(text) <= _EXCERPT else text[:_EXCERPT] + "...")
