"""Write docs/api.md from the docstrings: `python -m tools.api_reference`."""

import dataclasses
import enum
import inspect
import re
import textwrap
from functools import cached_property
from importlib import import_module
from pathlib import Path

import qir

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
MODULES = ["qir", *(f"qir.{name}" for name in qir.SUBMODULES), "qir_backends.c"]


def public_names(module):
    """The classes and functions that `module` offers. Ops have a page of their own."""
    is_package = hasattr(module, "__path__")
    for name in getattr(module, "__all__", None) or sorted(vars(module)):
        thing = getattr(module, name)
        if name.startswith("_") or not (inspect.isclass(thing) or inspect.isfunction(thing)):
            continue
        is_own = thing.__module__ == module.__name__
        is_offered = is_own or (is_package and thing.__module__.startswith("qir"))
        if is_offered and thing not in qir.ops.BUILT_IN:
            yield name, thing


def own_doc(thing):
    doc = inspect.cleandoc(thing.__doc__ or "")
    return "" if doc.startswith(f"{getattr(thing, '__name__', '')}(") else doc  # `dataclass`'s


def summary(thing):
    return " ".join(own_doc(thing).split("\n\n")[0].split())


def call(name, function):
    """How `function` is called, without types, and with only the defaults that are plain values."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = str(inspect.Signature(parameters))
    return name + re.sub(r"=(<.*?>(?=[,)])|\w+\(.*?\))", "=...", text)


def members(cls):
    if issubclass(cls, enum.Enum):
        yield ", ".join(f"`{member.name}`" for member in cls)
    elif dataclasses.is_dataclass(cls) and (fields := dataclasses.fields(cls)):
        yield "Fields: " + ", ".join(f"`{x.name}`" for x in fields if not x.name.startswith("_"))
    public = {name: member for name, member in vars(cls).items() if not name.startswith("_")}
    if plain := [
        k for k, x in public.items() if isinstance(x, property | cached_property) and not x.__doc__
    ]:
        yield "Properties: " + ", ".join(f"`{name}`" for name in plain)
    for name, member in public.items():
        if isinstance(member, property | cached_property):
            yield from [f"`{name}` {summary(member)}"] if member.__doc__ else ()
        elif inspect.isroutine(member):
            yield f"`{call(name, getattr(cls, name))}` {summary(getattr(cls, name))}"


def entry(name, thing):
    if inspect.isfunction(thing):
        return bullet(f"`{call(name, thing)}` {' '.join(own_doc(thing).split())}", 0)
    lines = [bullet(f"**`{name}`** {' '.join(own_doc(thing).split())}", 0)]
    return "\n".join([*lines, *(bullet(text, 2) for text in members(thing))])


def bullet(text, indent):
    margin = " " * indent
    return textwrap.fill(
        text.strip(),
        100,
        initial_indent=f"{margin}- ",
        subsequent_indent=f"{margin}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def page():
    parts = [
        "# API reference",
        "`python -m tools.api_reference` writes this page from the docstrings. A name stands once, "
        "under the\nfirst module that offers it. The ops are in [Ops](ops.md).",
    ]
    seen = set()
    for module in map(import_module, MODULES):
        fresh = [(name, thing) for name, thing in public_names(module) if thing not in seen]
        seen.update(thing for _, thing in fresh)
        parts += [f"## `{module.__name__}`", summary(module).split(" See docs/")[0]]
        parts.append("\n".join(entry(name, thing) for name, thing in fresh))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
