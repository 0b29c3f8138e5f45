"""The rule for each ONNX op. Importing a module enters its rules in the table."""

from qir_frontends.onnx.ops import (  # noqa: F401
    arithmetic,
    attention,
    indexing,
    layers,
    qonnx,
    quantized,
    recurrent,
    resize,
    shapes,
    spectra,
)
from qir_frontends.onnx.table import RULES

__all__ = ["RULES"]
