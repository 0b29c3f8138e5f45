"""Kernels in plain C99. They compute any layer, so they also serve where a target declines."""

from qir import ops
from qir_backends.c.kernel import Kernel
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.portable.linear import Depthwise, Filters, is_depthwise
from qir_backends.c.portable.movement import Gather, Plugin, RowCopy
from qir_backends.c.portable.pooling import Pooling, Reduction
from qir_backends.c.schedule import Layer


def portable_kernel(layer: Layer) -> Kernel:
    if layer.head is None:
        return RowCopy(layer) if RowCopy.suits(layer) else ScalarKernel(layer)
    match layer.head.op:
        case ops.Linear():
            return Depthwise(layer) if is_depthwise(layer.head) else Filters(layer)
        case ops.Pool():
            return Pooling(layer)
        case ops.Reduce():
            return Reduction(layer)
        case ops.Move() | ops.Concat():
            return Gather(layer)
    return Plugin(layer)
