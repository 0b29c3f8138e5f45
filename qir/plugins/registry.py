"""Finds plugins, and the classes that they provide."""

from collections.abc import Mapping
from typing import Any

import pluggy

from qir.errors import PipelineError, unknown
from qir.ops import BUILT_IN
from qir.plugins import hookspecs

HOOKS = {
    "pass": "qir_passes",
    "op": "qir_ops",
    "frontend": "qir_frontends",
    "backend": "qir_backends",
    "target": "qir_targets",
    "calibrator": "qir_calibrators",
    "strategy": "qir_strategies",
}


class Registry:
    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("qir")
        self._manager.add_hookspecs(hookspecs)
        self._manager.load_setuptools_entrypoints("qir")

    def classes(self, kind: str) -> Mapping[str, Any]:
        """Every class of a kind in `HOOKS`, by name."""
        answers = [*getattr(self._manager.hook, HOOKS[kind])(), BUILT_IN if kind == "op" else ()]
        return {cls.name: cls for answer in answers for cls in answer}

    def create(self, kind: str, text: str) -> Any:
        """The component that `text`, as `name` or `name(option=value)`, stands for."""
        classes = self.classes(kind)
        if text not in classes:
            raise PipelineError(unknown(kind, text, classes))
        return classes[text]()
