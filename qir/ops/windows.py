"""The sliding window that convolution and pooling share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qir.ir import Array, Op, Shape, TensorType
from qir.ir.node import require


@dataclass(frozen=True, eq=False, kw_only=True)
class Windowed(Op):
    """An op over windows of a [height, width, channels] tensor. 1-D data has a height of one.

    `pads` are top, left, bottom, right.
    """

    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    dilations: tuple[int, ...] = (1, 1)

    def positions(self, shape: Shape, window: Shape) -> Shape:
        """How many windows fit down and across an image whose shape starts with `shape`."""
        return tuple(
            (shape[i] + self.pads[i] + self.pads[i + 2] - (window[i] - 1) * self.dilations[i] - 1)
            // self.strides[i]
            + 1
            for i in (0, 1)
        )

    def checked_positions(self, x: TensorType, window: Shape) -> Shape:
        require(len(x.shape) == 3, f"its input must be [height, width, channels], not {x}")
        for name, pair in (
            ("window", window),
            ("strides", self.strides),
            ("dilations", self.dilations),
        ):
            require(len(pair) == 2 and min(pair) > 0, f"{name} must be two positive numbers")
        require(len(self.pads) == 4 and min(self.pads) >= 0, "pads must be four numbers from 0 up")
        positions = self.positions(x.shape, window)
        require(min(positions) > 0, f"its window {list(window)} is larger than its input {x}")
        return positions

    def padded(self, x: Array, fill: float = 0) -> Array:
        if not any(self.pads):
            return x
        top, left, bottom, right = self.pads
        batch, height, width, channels = x.shape
        out = np.full((batch, top + height + bottom, left + width + right, channels), fill, x.dtype)
        out[:, top : top + height, left : left + width] = x
        return out

    def patches(self, x: Array, window: Shape, fill: float = 0) -> Array:
        """A view of every window: [batch, row, column, window row, window column, channel]."""
        positions = self.positions(x.shape[1:], window)
        x = self.padded(x, fill)
        batch, row, column, channel = x.strides
        (sy, sx), (dy, dx) = self.strides, self.dilations
        return np.lib.stride_tricks.as_strided(
            x,
            (len(x), *positions, *window, x.shape[3]),
            (batch, row * sy, column * sx, row * dy, column * dx, channel),
            writeable=False,
        )

    def taps(self, x: Array, window: Shape, fill: float = 0) -> Iterator[Array]:
        """For each place in the window, row by row, the element there of every window."""
        patches = self.patches(x, window, fill)
        return (patches[:, :, :, i, j] for i, j in np.ndindex(*window))
