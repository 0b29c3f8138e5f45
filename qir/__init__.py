"""qir compiles trained neural networks into integer-only programs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qir.errors import QirError

if TYPE_CHECKING:
    from qir.api import build, compile, evaluate, load, parse, save, show, to_text
    from qir.ir import Graph, Op, Stage
    from qir.pipeline.context import Context
    from qir.plugins.components import Backend, Frontend, Pass, Target
    from qir.plugins.hookspecs import hookimpl
    from qir.runner import Runner

__all__ = [
    "Backend",
    "Context",
    "Frontend",
    "Graph",
    "Op",
    "Pass",
    "QirError",
    "Runner",
    "Stage",
    "Target",
    "build",
    "compile",
    "evaluate",
    "hookimpl",
    "load",
    "parse",
    "save",
    "show",
    "to_text",
]

# Names are imported on first use, so that `qir --help` does not wait for NumPy.
_HOMES = {
    "ir": ("Graph", "Op", "Stage"),
    "pipeline.context": ("Context",),
    "plugins.components": ("Backend", "Frontend", "Pass", "Target"),
    "plugins.hookspecs": ("hookimpl",),
    "runner": ("Runner",),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("qir")
    if name not in __all__:
        raise AttributeError(f"module 'qir' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), "api")
    globals()[name] = value = getattr(import_module(f"qir.{home}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
