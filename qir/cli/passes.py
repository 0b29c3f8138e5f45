"""`qir passes`."""

import inspect
import textwrap
from argparse import Namespace
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from qir.cli.session import registry_of
from qir.errors import PipelineError, unknown
from qir.ir import Op
from qir.options import Option, describe, options_of
from qir.pipeline.components import Pass
from qir.pipeline.config import read_config
from qir.pipeline.syntax import spell
from qir.plugins.registry import HOOKS, Registry

_WIDTH = 100


def run(args: Namespace) -> None:
    registry = registry_of(args)
    print("\n\n".join(_describe(args.name, registry) if args.name else _overview(registry)))


def _overview(registry: Registry) -> list[str]:
    sections = {}
    for kind, (hook, _) in HOOKS.items():
        sections[hook.removeprefix("qir_").replace("_", " ").capitalize()] = [
            _entry(f"{_signature(cls)}  [{registry.provider(cls)}]", _doc(cls).split("\n\n")[0])
            for cls in registry.classes(kind).values()
            if kind != "op" or registry.outside_provider(cls)
        ]
    shown = ["\n".join([title, *entries]) for title, entries in sections.items() if entries]
    return [*shown, "`qir passes NAME` describes any of these, or an op, with its options."]


def _describe(name: str, registry: Registry) -> list[str]:
    known = [each for kind in HOOKS for each in registry.classes(kind)]
    found = [
        _component(kind, registry.classes(kind)[name], registry)
        for kind in HOOKS
        if name in registry.classes(kind)
    ]
    if not found:
        raise PipelineError(unknown("pass", name, known))
    return found


def _component(kind: str, cls: Any, registry: Registry) -> str:
    if isinstance(cls, Path):
        return f"# preset {cls.stem}\n{cls.read_text('utf-8-sig').strip()}"
    lines = [f"{kind} {cls.name}  [{registry.provider(cls)}]", "", _doc(cls)]
    if issubclass(cls, Op):
        lines += ["", f"Written {cls.name}({cls.operands}), with any options after the operands."]
    if issubclass(cls, Pass):
        leaves = f", and leaves it {cls.leaves}" if cls.leaves else ""
        lines += ["", f"Takes a graph at the {' or '.join(cls.needs)} stage{leaves}."]
    if options := options_of(cls).values():
        lines += ["", "Options"]
        lines += [_entry(f"{_option(o)}  ({describe(o.hint)})", o.help) for o in options]
    return "\n".join(lines)


def _signature(cls: Any) -> str:
    if isinstance(cls, Path):
        return cls.stem
    options = ", ".join(map(_option, options_of(cls).values()))
    return f"{cls.name}({options})" if options else str(cls.name)


def _option(option: Option) -> str:
    return f"{option.name}={'...' if option.default is MISSING else spell(option.default)}"


def _doc(cls: type | Path) -> str:
    if isinstance(cls, Path):
        return read_config(cls).description
    doc = inspect.cleandoc(cls.__doc__ or "")
    return "" if doc.startswith(f"{cls.__name__}(") else doc  # `dataclass` makes one up


def _entry(title: str, text: str) -> str:
    head = textwrap.wrap(title, _WIDTH, initial_indent="  ", subsequent_indent="    ")
    body = textwrap.wrap(" ".join(text.split()), _WIDTH - 6)
    return "\n".join([*head, *(f"      {line}" for line in body)])
