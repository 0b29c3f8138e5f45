"""qir compiles trained neural networks into integer-only programs.

Everything public is here or in one of `SUBMODULES`. See docs/api.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qir.api import (
        build,
        compile,
        evaluate,
        layer_errors,
        load,
        parse,
        save,
        show,
        to_text,
        trainable,
    )
    from qir.data import Dataset
    from qir.errors import QirError
    from qir.ir import Bounds, DType, Form, Graph, Node, Op, Role, Stage, TensorType, Trait, lowers
    from qir.patterns import Layer, Match, Rule, rewrite, rule
    from qir.pipeline.components import (
        Backend,
        Component,
        Cost,
        Frontend,
        LayerCost,
        LoadOptions,
        Metric,
        Pass,
        SourceOp,
        Target,
        WeightLimit,
    )
    from qir.pipeline.context import Context, Override, Reporter
    from qir.plugins.hookspecs import hookimpl
    from qir.quantization import Calibrator, Refinement
    from qir.runner import Runner
    from qir.strategy import Ranking, Search, Strategy

    __version__: str

# The same names, to be imported on first use so that `qir --help` need not wait for NumPy.
_HOMES = {
    "api": "build compile evaluate layer_errors load parse save show to_text trainable",
    "data": "Dataset",
    "errors": "QirError",
    "ir": "Bounds DType Form Graph Node Op Role Stage TensorType Trait lowers",
    "patterns": "Layer Match Rule rewrite rule",
    "pipeline.context": "Context Override Reporter",
    "pipeline.components": "Backend Component Cost Frontend LayerCost LoadOptions Pass SourceOp "
    "Metric Target WeightLimit",
    "plugins.hookspecs": "hookimpl",
    "quantization": "Calibrator Refinement",
    "runner": "Runner",
    "strategy": "Ranking Search Strategy",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

SUBMODULES = (
    "accuracy",
    "data",
    "differentiable",
    "errors",
    "integer_forms",
    "ir",
    "ops",
    "patterns",
    "pipeline",
    "preprocessing",
    "quantization",
    "state",
    "testing",
    "text",
    "tflite_schema",
)

if not TYPE_CHECKING:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("qir")
        if name in SUBMODULES:
            return import_module(f"qir.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'qir' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"qir.{_HOME_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, *SUBMODULES]
