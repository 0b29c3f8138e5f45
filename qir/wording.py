"""A message names an option as its reader would give it.

Messages are written once, with the command line's flags. For a caller in Python, each flag becomes
the keyword of the same name: `--dims height=96` reads `dims={"height": 96}`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_on_command_line = ContextVar("on_command_line", default=False)

# Each keyword, and what its value looks like where a message gives one.
_PAIRS, _WORD = r"[^\s=,]+=[^\s,`]+(?:,[^\s=,]+=[^\s,`]+)*", r"[\w-]+(?:,[\w-]+)*"
_VALUES = {
    **dict.fromkeys(("constants", "dims", "state"), _PAIRS),
    **dict.fromkeys(("decimal", "letterbox", "pipeline", "target"), _WORD),
    **dict.fromkeys(("against", "calib", "eval", "metric", "report"), "[A-Z]{2,}"),
    **dict.fromkeys(("fill", "goal", "hop", "sample-rate", "threads"), r"\d+"),
    **dict.fromkeys(("classes", "columns", "outputs"), r"'[^\n]*'"),
    **dict.fromkeys(
        ("bgr", "input-range", "label-column", "format", "mean", "scale", "std"), "(?!)"
    ),
}
_FLAG = re.compile(
    r"(?<![^\s`(])(?:"
    + "|".join(rf"--{name}\b(?![-/]|\.\w)(?: {value})?" for name, value in _VALUES.items())
    + rf"|-p {_WORD})"
)


@contextmanager
def command_line() -> Iterator[None]:
    """Leave flags as they are in this block."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def for_reader(message: str) -> str:
    return message if _on_command_line.get() else _FLAG.sub(_as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    flag, _, value = found[0].partition(" ")
    name = "pipeline" if flag == "-p" else flag[2:]
    if value and _VALUES[name] == _PAIRS:
        pairs = (pair.partition("=") for pair in value.split(","))
        value = "{" + ", ".join(f'"{key}": {_literal(x)}' for key, _, x in pairs) + "}"
    elif value.startswith("'"):  # a list, quoted for the shell
        value = "[" + ", ".join(f'"{item}"' for item in value[1:-1].split(",")) + "]"
    elif value:
        value = _literal(value)
    return f"{name.replace('-', '_')}={value}"


def _literal(value: str) -> str:
    """Numbers and placeholders, such as SIZE, stay bare."""
    return value if value.isdigit() or value in ("DATA", "MODEL", "SIZE") else f'"{value}"'
