"""Products of matrices: `matmul`, `gemm`, `einsum` and attention."""

import math
import re
from collections.abc import Sequence
from string import ascii_letters

import numpy as np

from qir import ops
from qir.errors import ModelError, UnsupportedError
from qir_frontends.builder import logic, movement
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import add, mul, scaled
from qir_frontends.builder.layers import dense
from qir_frontends.builder.reductions import reduce, softmax
from qir_frontends.builder.values import Const, Tensor, Value, checked_size


def matmul(b: Builder, x: Value, y: Value) -> Value:
    """As `numpy.matmul`. It is a dense layer if one side is a constant matrix or vector."""
    if y.rank == 1:
        return movement.squeeze(matmul(b, x, movement.unsqueeze(y, [1])), [-1])
    if isinstance(y, Const) and math.prod(y.shape[:-2]) == 1:
        weights = y.moved(lambda w: w.reshape(w.shape[-2:]).T)
        return movement.with_rank(dense(b, x, weights), y.rank - (x.rank == 1))
    if x.rank == 1:
        return movement.squeeze(matmul(b, movement.unsqueeze(x, [0]), y), [-2])
    if isinstance(x, Const) and math.prod(x.shape[:-2]) == 1:
        weights = x.moved(lambda w: w.reshape(w.shape[-2:]))
        turned = dense(b, movement.move_axis(b, y, -2, -1), weights)
        return movement.with_rank(movement.move_axis(b, turned, -1, -2), x.rank)
    rank = max(x.rank, y.rank)
    operands = [movement.with_rank(v, rank) for v in (x, y)]
    tensors = [v for v in operands if isinstance(v, Tensor)]
    first, axes = movement.leader(tensors or [b.tensor(x)]), tuple(range(rank))
    for v in tensors:
        v.leave_batch(rank - 2)
    samples = [v if isinstance(v, Tensor) else first.one_sample(v) for v in operands]
    nodes = [b.arranged(b.tensor(v), axes, 2) for v in samples]
    return first.laid_out(b.emit(ops.MatMul(), *nodes), axes)


def gemm(b: Builder, x: Value, y: Value, c: Value | None, alpha: float, beta: float) -> Value:
    """`alpha * x @ y + beta * c`."""
    c = scaled(b, c, beta) if c and beta else None
    if isinstance(y, Const) and y.dtype is None:
        y, alpha = scaled(b, y, alpha), 1.0
    is_bias = isinstance(c, Const) and math.prod(c.shape[:-1]) == 1
    if isinstance(y, Const) and y.rank == 2 and is_bias and alpha == 1:
        return dense(b, x, y.moved(np.transpose), c)
    product = scaled(b, matmul(b, x, y), alpha)
    return add(b, product, c) if c else product


def einsum(b: Builder, equation: str, operands: Sequence[Value]) -> Value:
    """As `numpy.einsum`, two operands at a time, from the left."""
    terms, result = _subscripts(equation, [x.rank for x in operands])
    x, held = operands[0], terms[0]
    for i, (y, term) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        x, held = _contract(b, (x, held), (y, term), "".join([result, *terms[i:]]))
    x, held = _summed(b, x, held, result)
    return movement.transpose(b, x, [held.index(letter) for letter in result])


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for every axis of each operand, and those of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not re.fullmatch(r"([a-zA-Z,]|\.\.\.)*", left + result):
        raise ModelError(f"its equation {equation!r} does not fit {len(ranks)} operands")
    if not arrow:
        result = "..." + "".join(sorted(c for c in ascii_letters if left.count(c) == 1))
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(c for c in ascii_letters if c not in equation)[: max(hidden)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    if list(map(len, terms)) != list(ranks):
        raise ModelError(f"its equation {equation!r} does not fit ranks {list(ranks)}")
    if any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedError("a diagonal is covered for constants only")
    return terms, result.replace("...", spare)


_Term = tuple[Value, str]  # a value, and a letter for each of its axes


def _summed(b: Builder, x: Value, letters: str, wanted: str) -> _Term:
    gone = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    x = reduce(b, "sum", x, gone, keep=False) if gone else x
    return x, "".join(letter for letter in letters if letter in wanted)


def _contract(b: Builder, left: _Term, right: _Term, wanted: str) -> _Term:
    if isinstance(left[0], Const):  # weights go on the right
        left, right = right, left
    # An axis that is summed over leaves at once, unless both operands have it at one length.
    pairs = [set(zip(letters, v.shape, strict=True)) for v, letters in (left, right)]
    kept = wanted + "".join(letter for letter, _ in pairs[0] & pairs[1])
    (x, p), (y, q) = _summed(b, *left, kept), _summed(b, *right, kept)
    inner = [c for c in p if c in q and c not in wanted]
    # The result's first axis may be the batch, so it stays an axis of its own.
    leads = wanted[:1] if isinstance(x, Tensor) and wanted[:1] in (p[:1], q[:1]) else ""
    leads = "" if isinstance(y, Const) and leads not in p else leads
    shared = [*leads, *(c for c in p if c in q and c not in inner and c != leads)]
    rows, columns = ([c for c in term if c not in (*shared, *inner)] for term in (p, q))

    def grouped(v: Value, letters: str, *groups: list[str]) -> Value:
        order = [letters.index(c) for group in groups for c in group if c in letters]
        lengths = dict(zip(letters, v.shape, strict=True))
        shape = [math.prod(lengths.get(c, 1) for c in group) for group in groups]
        return movement.reshape(movement.transpose(b, v, order), shape)

    each = [[c] for c in shared]
    a, c = grouped(x, p, *each, rows, inner), grouped(y, q, *each, inner, columns)
    product = matmul(b, a, c) if inner else mul(b, a, c)
    free = [*(x.shape[p.index(c)] for c in rows), *(y.shape[q.index(c)] for c in columns)]
    return movement.reshape(product, [*product.shape[:-2], *free]), "".join(shared + rows + columns)


def attention_scores(b: Builder, queries: Value, keys: Value, scale: float | None) -> Value:
    """Both are [..., heads, tokens, channels]. `scale` defaults to 1 over the channels' root."""
    turned = movement.move_axis(b, _for_each_head(b, keys, queries), -1, -2)
    factor = queries.shape[-1] ** -0.5 if scale is None else scale
    return scaled(b, matmul(b, queries, turned), factor)


def masked(b: Builder, scores: Value, mask: Value | None, *, causal: bool = False) -> Value:
    """A truth value in `mask` says whether a key is seen, and any other number is added."""
    if causal:
        scores = masked(b, scores, Const(np.tril(np.ones(checked_size(scores.shape[-2:]), bool))))
    if mask is None:
        return scores
    return add(b, scores, logic.where(b, mask, 0.0, -np.inf) if logic.is_truth(mask) else mask)


def attend(b: Builder, scores: Value, values: Value) -> Value:
    return matmul(b, softmax(b, scores, -1), _for_each_head(b, values, scores))


def _for_each_head(b: Builder, x: Value, like: Value) -> Value:
    """In grouped-query attention, neighbouring heads share their keys and values."""
    if min(x.rank, like.rank) < 3 or x.shape[-3] == 1 or x.shape[-3] >= like.shape[-3]:
        return x
    heads = like.shape[-3]
    return movement.take(b, x, -3, np.arange(heads) * x.shape[-3] // heads)
