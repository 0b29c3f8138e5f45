"""What each built-in op means in ONNX, registered as a plugin's op is. Take `Writer` from here,
so that they all are."""

from qir_backends.onnx.rules import loops, octaves, quantizers, real, transformers  # noqa: F401
from qir_backends.onnx.writer import Writer

__all__ = ["Writer"]
