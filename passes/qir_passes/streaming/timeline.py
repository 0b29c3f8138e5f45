"""Where a tensor of the windowed program lies in time, and how layers move it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from qir import Graph, Node, Trait, ops
from qir.errors import UnsupportedError


@dataclass(frozen=True)
class Timeline:
    """Position `i` along `axis` holds what `frame` was `delay(i)` calls ago.

    That is so only for the positions in `exact`. The others depend on the padding at the window's
    ends, where a stream has real frames.
    """

    frame: Node  # of the streaming program: as the tensor, with a length of one along `axis`
    axis: int
    first_delay: int
    spacing: int  # calls between neighbouring positions: the product of the strides so far
    exact: range

    def delay(self, position: int) -> int:
        return self.first_delay - position * self.spacing

    def picked(self, start: int, stride: int, span: int = 1) -> Timeline:
        """The timeline of a result whose position `j` reads `span` positions from
        `start + j * stride` on, and so belongs to the moment of the last of them."""
        first = -((start - self.exact.start) // stride)
        stop = (self.exact.stop - span - start) // stride + 1
        return replace(
            self,
            first_delay=self.delay(start + span - 1),
            spacing=self.spacing * stride,
            exact=range(max(first, 0), stop),
        )


def moved_axis(node: Node, axis: int) -> int | None:
    """Where an `axis` of the operand of a change of layout ends up, if it stays whole."""
    if isinstance(node.op, ops.Transpose):
        return node.op.order.index(axis)
    before = node.inputs[0].shape
    for i, length in enumerate(node.shape):
        if (math.prod(node.shape[:i]), length) == (math.prod(before[:axis]), before[axis]):
            return i
    return None


def time_axis_of(graph: Graph) -> int:
    """The axis of the input that is the height of its first convolution, or else the width."""
    (window,) = graph.inputs
    # For each tensor up to that layer: which of its axes are which axes of the input.
    axes = {window: {axis: axis for axis, length in enumerate(window.shape) if length > 1}}
    for node in graph.live_nodes:
        known = next((axes[x] for x in node.inputs if x in axes), None)
        if known is None:
            continue
        if isinstance(node.op, ops.Conv) and (spatial := known.keys() & {0, 1}):
            return known[min(spatial)]
        if node.has(Trait.LAYOUT):
            moved = ((moved_axis(node, own), axis) for own, axis in known.items())
            axes[node] = {own: axis for own, axis in moved if own is not None}
        elif len(node.shape) == len(node.variables[0].shape):
            axes[node] = known
    raise UnsupportedError("stream found no convolution over an axis of the input")
