"""The rule for each PyTorch op. Importing a module enters its rules in the table."""

from qir_frontends.pytorch.ops import (  # noqa: F401
    arithmetic,
    indexing,
    layers,
    quantized,
    recurrent,
    shapes,
    spectra,
)
from qir_frontends.pytorch.table import RULES

__all__ = ["RULES"]
