"""Ops that take indices or give them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from qir.errors import UnsupportedError
from qir_frontends.builder import Builder, Const, Value, indexing, logic, movement, reductions
from qir_frontends.builder.values import axis_indices, checked_size, fixed
from qir_frontends.pytorch.table import rule

rule("embedding")(lambda b, table, indices, *training: indexing.gather(b, table, 0, indices))
rule("cumsum")(lambda b, x, dim, dtype=None: reductions.cumulative_sum(b, x, dim))
rule("tril")(lambda b, x, diagonal=0: logic.triangle(b, x, diagonal, upper=False))
rule("triu")(lambda b, x, diagonal=0: logic.triangle(b, x, diagonal, upper=True))


@rule("index_select")
def _index_select(b: Builder, x: Value, dim: int, index: Value) -> Value:
    return indexing.gather(b, x, dim, movement.reshape(index, [-1]))


@rule("gather")
def _gather(b: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return indexing.along_axis(b, x, dim, index)


@rule("index")
def _index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    (axis, first), *others = ((axis, index) for axis, index in enumerate(indices) if index)
    if not others and not logic.is_truth(first):
        return indexing.gather(b, x, axis, first)
    arrays = [fixed(index, "index").array if index else None for index in indices]
    numbers = [a for a in arrays if a is not None and a.dtype != bool]
    rest = [n for axis, n in enumerate(x.shape) if axis >= len(indices) or not indices[axis]]
    checked_size([*np.broadcast_shapes(*(a.shape for a in numbers)), *rest])
    key = tuple(slice(None) if a is None else a for a in arrays)
    return indexing.picked(b, x, lambda array: array[key])


@rule("one_hot")
def _one_hot(b: Builder, x: Value, num_classes: int = -1) -> Value:
    if num_classes < 1:
        raise UnsupportedError("it needs num_classes")
    return logic.equal(b, movement.unsqueeze(x, [-1]), Const(axis_indices(num_classes)))


def _arg_extreme(
    largest: bool, b: Builder, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    if dim is not None:
        return indexing.arg_extreme(b, x, dim, largest=largest, keep=keepdim)
    place = indexing.arg_extreme(b, movement.reshape(x, [-1]), 0, largest=largest, keep=False)
    return movement.with_rank(place, x.rank * keepdim)


rule("argmax")(partial(_arg_extreme, True))
rule("argmin")(partial(_arg_extreme, False))


@rule("topk")
def _top_k(b: Builder, x: Value, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    return indexing.top_k(b, x, dim, k, largest=largest)


@rule("sort")
def _sort(
    b: Builder, x: Value, dim: int = -1, descending: bool = False, stable: bool = True
) -> list[Value]:
    return indexing.top_k(b, x, dim, x.shape[dim], largest=descending)
