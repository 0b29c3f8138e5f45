"""What a source model's values are while it is lowered: constants, and views of nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from qir.errors import ModelError, UnsupportedError
from qir.ir import Array, DType, Node, Shape, collapsed
from qir_frontends.builder.layout import Walk, inverse, permuted

MAX_CONSTANT_ELEMENTS = 2**28
MAX_AXIS_LENGTH = 2**24  # of an axis that is resized, repeated or padded by reflection


class BatchLost(Exception):  # not a QirError: the model is lowered again, as one sample
    """A fixed first axis turned out to be no batch."""


@dataclass(frozen=True, eq=False)
class Const:
    """An array known at import. With a `dtype` it is quantized, and means
    `(stored - zero) * step`."""

    stored: Array
    name: str = ""
    dtype: DType | None = None
    step: ArrayLike = 1.0
    zero: ArrayLike = 0

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def rank(self) -> int:
        return self.stored.ndim

    @cached_property
    def array(self) -> Array:
        """The numbers that it means."""
        if self.dtype is None:
            return self.stored
        values = np.subtract(self.stored, self.zero, dtype=np.float32)
        return np.asarray(values * np.asarray(self.step, np.float32))

    def moved(self, move: Callable[[Array], Array]) -> Const:
        """The constant after `move`, which only picks and rearranges elements."""
        if self.dtype is None:
            return Const(np.asarray(move(self.stored)), self.name)
        step, zero = (
            collapsed(move(np.broadcast_to(a, self.shape))) if np.size(a) > 1 else np.ravel(a)[0]
            for a in (self.step, self.zero)
        )
        return replace(self, stored=np.asarray(move(self.stored)), step=step, zero=zero)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that depends on the inputs. `shape` is the source's own, batch axis included.

    A dynamic batch has length one. A fixed one of `batch` samples leads the first axis, and the
    node holds one sample of it.
    """

    node: Node
    shape: Shape
    walk: Walk
    layout: Shape  # the order of its axes that needs the least moving
    batch: int = 1
    dynamic: bool = False  # whether the first axis is known to be a dynamic batch
    coded: bool = False  # whether the source sees the node's stored integers, not their meaning

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def sample_shape(self) -> Shape:
        return (self.shape[0] // self.batch, *self.shape[1:]) if self.batch > 1 else self.shape

    def holding(self, node: Node) -> Tensor:
        """The result of an elementwise op, whose elements lie as this tensor's do."""
        return replace(self, node=node)

    def laid_out(self, node: Node, layout: Shape) -> Tensor:
        """The tensor, with this one's batch, whose axes `node` has in the order `layout`.

        The node may have more or fewer leading axes of length one.
        """
        stored = ((1,) * len(layout) + node.shape)[len(node.shape) :]
        order = inverse(layout)
        shape = permuted(stored, order)
        if self.batch > 1:
            shape = (shape[0] * self.batch, *shape[1:])
        return replace(self, node=node, shape=shape, walk=Walk.over(stored, order), layout=layout)

    def leave_batch(self, *axes: int) -> None:
        """Make sure that an op which mixes elements along `axes` keeps samples apart."""
        if 0 in axes and self.batch > 1:
            raise BatchLost
        if 0 in axes and self.dynamic:
            raise UnsupportedError("it mixes the samples of a batch; fix the batch size with dims")

    def per_sample(self, array: ArrayLike) -> Array:
        """The part of a broadcast operand that one sample meets, at this tensor's rank."""
        array = collapsed(np.asarray(array))
        if self.batch > 1 and array.ndim >= self.rank:
            raise BatchLost
        return array.reshape((1,) * (self.rank - array.ndim) + array.shape)

    def one_sample(self, operand: Const) -> Const:
        """The part that one sample meets of a constant whose first axis spans the batch."""
        if self.batch == 1 or operand.shape[0] == 1:
            return operand
        samples = operand.array.reshape(self.batch, -1)
        if (samples != samples[0]).any():
            raise BatchLost
        return operand.moved(lambda array: array[: len(array) // self.batch])

    def spread(self, array: ArrayLike) -> Array:
        """An array that broadcasts to this tensor, as one that broadcasts to its node."""
        if np.size(array) == 1:
            return np.asarray(array).reshape(())
        is_per_channel = np.shape(array) == self.shape[-1:] == self.node.shape[-1:]
        if is_per_channel and self.batch == 1 and self.walk.is_straight:
            return collapsed(np.asarray(array))
        whole = np.broadcast_to(self.per_sample(array), self.sample_shape)
        return collapsed(self.walk.stored(whole, self.node.shape))


Value: TypeAlias = Const | Tensor


def const(value: Value | ArrayLike) -> Value:
    """Let plain numbers stand where values do."""
    if isinstance(value, Const | Tensor):
        return value
    return Const(np.asarray(value, np.float32 if isinstance(value, float) else None))


def fixed(value: Value, what: str) -> Const:
    if isinstance(value, Tensor):
        raise UnsupportedError(f"its {what} must be constant")
    return value


def integers(value: Value, what: str) -> Shape:
    return tuple(int(number) for number in fixed(value, what).array.ravel())


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"it has no axis {axis} among {rank}")
    return axis % rank


def axis_indices(length: int) -> Array:
    if not 0 < length <= MAX_AXIS_LENGTH:
        raise ModelError(f"an axis of {length} is outside the limits of 1 to {MAX_AXIS_LENGTH}")
    return np.arange(length)


def checked_size(shape: Sequence[int]) -> Shape:
    """Refuse an absurd constant before anything is allocated for it."""
    if math.prod(map(int, shape)) > MAX_CONSTANT_ELEMENTS or min(shape, default=0) < 0:
        raise ModelError(
            f"a tensor of shape {list(shape)} is past the limit of {MAX_CONSTANT_ELEMENTS} elements"
        )
    return tuple(shape)
