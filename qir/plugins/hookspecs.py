"""The hooks. Every plugin's answer counts: none stops the others from being called.

They are called through pluggy, so `tryfirst`, `trylast` and `wrapper` work. Where the order of
answers matters, as for two frontends that read one suffix, the first wins, and qir's own come
before all but a plugin's `tryfirst`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from pathlib import Path

    from qir.ir import Graph, Op
    from qir.pipeline.components import Backend, Component, Frontend, Pass, SourceOp, Target
    from qir.pipeline.context import Context

hookspec = pluggy.HookspecMarker("qir")
hookimpl = pluggy.HookimplMarker("qir")


@hookspec
def qir_passes() -> Iterable[type[Pass]] | None:
    """Passes that pipelines can name."""


@hookspec
def qir_presets() -> Iterable[Path] | None:
    """Pipeline files that pipelines can name, as they do passes, by the stem of the file's name."""


@hookspec
def qir_ops() -> Iterable[type[Op]] | None:
    """Ops that `.qir` files can use."""


@hookspec
def qir_source_ops() -> Iterable[type[SourceOp]] | None:
    """Translations of ONNX and PyTorch ops. They come before a frontend's own."""


@hookspec
def qir_frontends() -> Iterable[type[Frontend]] | None:
    """Readers of models."""


@hookspec
def qir_backends() -> Iterable[type[Backend]] | None:
    """Executors and exporters."""


@hookspec
def qir_targets() -> Iterable[type[Target]] | None:
    """Devices that `--target` can name."""


@hookspec
def qir_calibrators() -> Iterable[type[Component]] | None:
    """Ways to choose an activation's range, for the `calibrator` option of `quantize`."""


@hookspec
def qir_strategies() -> Iterable[type[Component]] | None:
    """Ways to choose widths, for the `by` option of `mixed`."""


@hookspec
def qir_metrics() -> Iterable[type[Component]] | None:
    """Scores that `--metric` can name, as subclasses of `Metric`."""


@hookspec
def qir_before_pass(action: Pass, graph: Graph, context: Context) -> None:
    """Called before each pass runs, in nested pipelines too. It must not change `graph`."""


@hookspec
def qir_after_pass(action: Pass, graph: Graph, context: Context, seconds: float) -> None:
    """Called with the verified result of each pass. It must not change `graph`."""
