"""The built-in frontends. Each imports its format's library only when it reads a model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qir import hookimpl

if TYPE_CHECKING:
    from qir import Frontend


@hookimpl
def qir_frontends() -> list[type[Frontend]]:
    from qir_frontends.onnx import OnnxFrontend
    from qir_frontends.pytorch import TorchFrontend
    from qir_frontends.text import TextFrontend
    from qir_frontends.tflite import TfliteFrontend
    from qir_frontends.trained import TrainedFrontend

    return [TextFrontend, OnnxFrontend, TrainedFrontend, TorchFrontend, TfliteFrontend]
