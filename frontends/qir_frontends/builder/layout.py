"""Strided views, as in NumPy: a source's reshapes and transposes change only the strides."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from qir.ir import Array, Shape

Run = tuple[int, int]  # a length, and a stride in the node's elements


@dataclass(frozen=True)
class Walk:
    """Nested loops, outermost first, that visit a node's elements in the source's order."""

    runs: tuple[Run, ...]

    @staticmethod
    def of(runs: Iterable[Run]) -> Walk:
        """The walk with the fewest loops, so that equal walks compare equal."""
        merged: list[Run] = []
        for length, stride in runs:
            if merged and merged[-1][1] == length * stride:
                merged[-1] = (merged[-1][0] * length, stride)
            elif length > 1:
                merged.append((length, stride))
        return Walk(tuple(merged))

    @staticmethod
    def over(shape: Shape, order: Iterable[int]) -> Walk:
        """The walk of a node of `shape` with its axes taken in `order`."""
        return Walk.of((shape[axis], math.prod(shape[axis + 1 :])) for axis in order)

    @property
    def is_straight(self) -> bool:
        return len(self.runs) <= 1

    def by_axis(self, shape: Shape) -> list[list[Run]] | None:
        """The loops of each axis of `shape`, or None if its axes cut across them."""
        pending, groups = list(reversed(self.runs)), []
        for left in shape:
            group: list[Run] = []
            while left > 1:
                length, stride = pending.pop()
                if length > left and length % left == 0:
                    pending.append((length // left, stride))
                    length, stride = left, stride * (length // left)
                if left % length:
                    return None
                group.append((length, stride))
                left //= length
            groups.append(group)
        return groups

    def transposed(self, shape: Shape, order: Sequence[int]) -> Walk | None:
        if list(order) == sorted(order):
            return self
        groups = self.by_axis(shape)
        return None if groups is None else Walk.of(run for axis in order for run in groups[axis])

    def cheapest_layout(self, shape: Shape) -> Shape:
        """The axes of `shape`, from the one that is outermost in memory."""
        groups = self.by_axis(shape)
        if self.is_straight or groups is None:
            return tuple(range(len(shape)))
        strides, stride = [], 0.0
        for group in reversed(groups):  # an axis of length one stays before the next axis
            stride = max((run[1] for run in group), default=stride)
            strides.append(stride)
        strides.reverse()
        if shape[0] == 1:
            strides[0] = math.inf
        return tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))

    def as_transpose(self, stored: Shape, wanted: Shape) -> tuple[Shape, Shape]:
        """A shape for the node, `stored` if that will do, and the order of axes that walks it."""
        strides = {axis: math.prod(stored[axis + 1 :]) for axis, n in enumerate(stored) if n > 1}

        def place(axis: int) -> int:
            return next(i for i, (n, s) in enumerate(self.runs) if s <= strides[axis] < s * n)

        order = sorted(strides, key=place)
        if Walk.over(stored, order) != self:
            runs = sorted(self.runs, key=lambda run: -run[1])
            return tuple(length for length, _ in runs), tuple(map(runs.index, self.runs))
        ones = [axis for axis in range(len(stored)) if axis not in strides]
        for position, length in enumerate(wanted):
            if length == 1 and ones:
                order.insert(position, ones.pop(0))
        return stored, (*ones, *order)

    def stored(self, array: Array, shape: Shape) -> Array:
        """Rearrange an array in the source's order as a node of `shape` holds it."""
        order = np.argsort([-stride for _, stride in self.runs])
        return array.reshape([length for length, _ in self.runs]).transpose(order).reshape(shape)


def channels_last(rank: int, axis: int = 1) -> Shape:
    """The order of axes that moves `axis` to the end."""
    return (*(i for i in range(rank) if i != axis % rank), axis % rank)


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(items: Sequence[int], order: Iterable[int]) -> Shape:
    return tuple(items[axis] for axis in order)
