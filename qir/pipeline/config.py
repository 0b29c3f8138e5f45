"""The TOML form of a pipeline, which is also the form of the presets."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qir.data import Reading
from qir.errors import PipelineError, unknown
from qir.options import coerce, options_of
from qir.pipeline.context import Override
from qir.pipeline.syntax import Argument, Call, Span, parse_calls
from qir.source import Mistake, Source

VERSION = 1
MAX_BYTES = 1 << 22

# Keys that stand in for the keyword arguments of `qir.compile` with the same names.
_SETTINGS: dict[str, Any] = {
    "calib": tuple[Path, ...],
    "eval": tuple[Path, ...],
    "target": str,
    "scale": float | str | tuple[float, ...],
    "mean": tuple[float, ...],
    "std": tuple[float, ...],
    "input_range": tuple[float, float],
    "outputs": tuple[str, ...],
    "constants": str,
    "state": tuple[str, ...],
    "goal": float,
    **{name: option.hint for name, option in options_of(Reading).items()},
}
_KEYS: dict[str, Any] = {"version": int, "description": str, "passes": Any, "layers": Any}


@dataclass(frozen=True)
class LayerRule:
    """One `[[layers]]` table, before the passes have typed its options."""

    name: str | None
    pattern: str | None
    arguments: Mapping[str, Argument]
    at: Span


@dataclass(frozen=True)
class Config:
    calls: list[Call] | None = None  # None leaves the choice to the model's stage
    rules: list[LayerRule] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    description: str = ""


def read_config(path: Path) -> Config:
    source = Source.read(path, PipelineError)
    if len(source.text) > MAX_BYTES:
        raise PipelineError(f"{path}: a pipeline file may have {MAX_BYTES} characters at most")
    try:
        table = tomllib.loads(source.text)
    except RecursionError:
        raise PipelineError(f"{path}: its brackets nest too deeply") from None
    except ValueError as error:
        raise PipelineError(f"{path} is not valid TOML: {error}") from None
    return _Reader(source, path.parent).config(table)


class _Reader:
    """tomllib keeps no positions, so this finds each item again in the text, in order."""

    def __init__(self, source: Source, folder: Path) -> None:
        self._source, self._folder = source, folder
        self._code = re.sub(r"(?m)^[ \t]*#.*", lambda found: " " * len(found[0]), source.text)
        self._cursor = 0

    def config(self, table: dict[str, Any]) -> Config:
        values: dict[str, Any] = {}
        for key, value in table.items():
            self._cursor = 0
            at = self._find(key)
            if (hint := (_KEYS | _SETTINGS).get(key)) is None:
                raise at.error(unknown("key", key, _KEYS | _SETTINGS))
            if key == "passes":
                items = value if isinstance(value, list) else [value]
                values[key] = [call for item in items for call in self._calls(item, at)]
            elif key == "layers":
                items = value if isinstance(value, list) else [value]
                values[key] = [self._rule(item, at) for item in items]
            else:
                values[key] = self._typed(value, hint, key, at)
            if key == "version" and value != VERSION:
                raise at.error(f"this qir reads pipeline files of version {VERSION}, not {value}")
        settings = {key: value for key, value in values.items() if key in _SETTINGS}
        description = values.get("description", "")
        return Config(values.get("passes"), values.get("layers", []), settings, description)

    def _typed(self, value: Any, hint: Any, key: str, at: Span) -> Any:
        if key == "state" and isinstance(value, dict):
            value = [f"{name}={output}" for name, output in value.items()]
        try:
            value = coerce(value, hint, key)
        except Mistake as mistake:
            raise at.error(mistake) from None
        if key in ("calib", "eval"):
            paths = [self._folder / path.expanduser() for path in value]
            return paths[0] if len(paths) == 1 else paths
        return value

    def _calls(self, item: Any, at: Span) -> list[Call]:
        if isinstance(item, str):
            return parse_calls(self._find(item), self._folder)
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise at.error('each of passes is text, or a table with name = "a pass"')
        arguments = self._arguments(item)
        name = arguments.pop("name")
        return [Call(name.value, name.inside, arguments, self._folder)]

    def _rule(self, item: Any, at: Span) -> LayerRule:
        if not isinstance(item, dict) or ("name" in item) == ("pattern" in item):
            raise at.error("each [[layers]] table needs either a name or a pattern")
        arguments = self._arguments(item)
        key = "name" if "name" in item else "pattern"
        chosen = arguments.pop(key)
        text = self._typed(chosen.value, str, key, chosen.key)
        name, pattern = (text, None) if key == "name" else (None, text)
        return LayerRule(name, pattern, arguments, chosen.inside)

    def _arguments(self, table: dict[str, Any]) -> dict[str, Argument]:
        arguments = {}
        for key, value in table.items():
            at = self._find(key)
            arguments[key] = Argument(at, value, self._find(value) if type(value) is str else at)
        return arguments

    def _find(self, text: str) -> Span:
        start = self._code.find(text, self._cursor)
        if start < 0:  # written with escapes
            return Span.of(text, f"a string in {self._source.origin}")
        self._cursor = start + len(text)
        return Span(self._source, start, self._cursor)


def format_config(
    passes: str, overrides: Iterable[Override] = (), comment: str = "", **settings: Any
) -> str:
    """The TOML file that runs the pipeline text `passes` with `overrides`.

    `settings` are further top-level keys, such as `target`.
    """
    calls = [call.at.text for call in parse_calls(Span.of(passes, "the pipeline"))]
    lines = [f"# {line}" for line in comment.splitlines()]
    lines += _assignments({"version": VERSION, "passes": calls, **settings})
    return "\n\n".join(["\n".join(lines), *map(format_override, overrides)]) + "\n"


def format_override(override: Override) -> str:
    table = {"name": override.name, "pattern": override.pattern, **override.options}
    return "\n".join(["[[layers]]", *_assignments(table)])


def _assignments(table: Mapping[str, Any]) -> list[str]:
    # JSON spells strings, numbers, booleans and lists as TOML does.
    return [
        f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in table.items()
        if value is not None
    ]
