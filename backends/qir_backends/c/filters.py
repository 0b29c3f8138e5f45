"""A convolution or a dense layer as tuned kernels see it."""

from __future__ import annotations

import numpy as np

from qir import ops
from qir.ir import Array, Node
from qir_backends.c.portable.linear import filters_of, is_depthwise

FEW_CHANNELS = 8  # below this, a pixel fills too little of a register to be read on its own
FEW_PIXELS = 16  # up to here, loading weights takes longer than multiplying with them


def reads_rows(op: ops.Conv, channels: int) -> bool:
    """Whether the taps of a row are read as one run, which wastes least on few channels."""
    return op.dilations[1] == op.groups == 1 and channels < FEW_CHANNELS


class Filters:
    """A convolution of stored integers: the input's zero points are folded into the bias."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, ops.Linear)
        self.node, self.source = node, node.inputs[0]
        self.op = node.op if isinstance(node.op, ops.Conv) else ops.Conv()
        self.weights = filters_of(node)
        self.own_bias = node.op.bias(node)
        self.is_depthwise = is_depthwise(node)

    @property
    def bias(self) -> Array:
        zero, groups = self.source.type.zero, self.op.groups
        if not zero.any():
            return self.own_bias
        sums = self.weights.sum((1, 2), dtype=np.int64).reshape(groups, -1, self.weights.shape[3])
        zeros = np.broadcast_to(zero, self.source.type.channels).reshape(groups, 1, -1)
        return np.asarray(self.own_bias - (sums * zeros).sum(2).ravel())

    @property
    def reads_rows(self) -> bool:
        return reads_rows(self.op, self.weights.shape[3])

    @property
    def segments(self) -> Array:
        """The weights as [outputs, rows, runs of inputs that are neighbours in memory, length]."""
        outputs, height, width, _ = self.weights.shape
        return self.weights.reshape(outputs, height, 1 if self.reads_rows else width, -1)

    def padding(self, axis: int) -> Array:
        """For each result along `axis` and each tap, whether the tap lies in the padding."""
        op, size = self.op, self.weights.shape[1 + axis]
        if not any(op.pads):
            return np.zeros((1, size), bool)
        starts = np.arange(self.node.shape[axis]) * op.strides[axis] - op.pads[axis]
        places = np.add.outer(starts, np.arange(size) * op.dilations[axis])
        return np.asarray((places < 0) | (places >= self.source.shape[axis]))
