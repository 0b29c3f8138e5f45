"""Kernels in plain C99. They compute any layer, so they also serve where a target declines.

Each is registered as what its ops mean to the consumer "c", in the way that a plugin's are.
"""

from typing import cast

from qir_backends.c.kernel import Kernel, first_fit
from qir_backends.c.portable import (  # noqa: F401
    attention,
    linear,
    norms,
    octaves,
    pooling,
    spectra,
    transformers,
)
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.portable.movement import RowCopy
from qir_backends.c.portable.statements import Statements
from qir_backends.c.schedule import Layer


def portable_kernel(layer: Layer) -> Kernel:
    if layer.head is None:
        return first_fit(layer, RowCopy) or ScalarKernel(layer)
    lowering = layer.head.op.lowering("c")
    return cast(type[Kernel], lowering if isinstance(lowering, type) else Statements).of(layer)
