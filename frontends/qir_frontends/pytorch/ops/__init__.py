"""The rule for each PyTorch op. Importing a module enters its rules in the table."""

from qir_frontends.pytorch.ops import arithmetic, indexing, layers, quantized, recurrent, shapes  # noqa: F401
from qir_frontends.pytorch.table import RULES

__all__ = ["RULES"]
