"""The hooks. Each returns classes, and every plugin's answer counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from qir.ir import Op
    from qir.plugins.components import Backend, Component, Frontend, Pass, SourceOp, Target

hookspec = pluggy.HookspecMarker("qir")
hookimpl = pluggy.HookimplMarker("qir")


@hookspec
def qir_passes() -> Iterable[type[Pass]] | None:
    """Passes that pipelines can name."""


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
