"""The nearest integer weights, where distance is the error in a layer's result (as in GPTQ).

With `H = L L'` the covariance of the layer's inputs, that error is `|L' (q - w) - z|^2`, where
`z` is the part of the incoming error that the inputs predict. `L'` is triangular, so the weights
can be rounded one at a time, each making up for those before it. Every array here has the groups
of a convolution on its first axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qir.ir import Array, Ints
from qir_passes.quantization.grids import rounded

_BLOCK = 64  # elements that are rounded between two matrix products
_POLISHES = 3  # rounds of coordinate descent; later ones move hardly a weight
# The variance, in steps squared, that every input is taken to have: a channel that was never seen
# to change may yet do so. It is an eighth of rounding's 1/12, so that it counts for no other.
_LEAST_VARIANCE = 1 / 100
# Damping adds a share of each input's variance to the diagonal, as ridge regression does. A fit of
# k weights to n rows errs on unseen rows by about 2k/n of its residual more than on its own
# (Mallows's Cp), and that is the share, as far as the inputs are independent.
_LEAST_DAMPING = 0.0005  # it keeps the factor accurate in float32, however many rows there are
_POOLED_VARIANCE = 0.3  # of the mean variance, added for inputs that were quiet by chance; measured
_TURNS = 12  # in which coupled filters are rounded; those of one turn cannot help each other
_COUPLING_DAMPING = 0.3  # what a filter makes up for must not push its weights out of their range
_PROBED = 384  # inputs, of which a matrix inverse still takes only milliseconds


class Problem(NamedTuple):
    order: Ints  # of the filter elements in the other two, least important first
    factor: Array  # L: [groups, elements, elements]
    predictable: Array  # z: [groups, elements, filters]


class Grids(NamedTuple):
    """The steps to try and the ends of the integers' range, each [choices, groups, filters]."""

    steps: Array
    lo: Array
    hi: Array

    def chosen(self, best: Ints) -> Array:
        return np.asarray(np.take_along_axis(self.steps, best[None], 0)[0])


def pose(x: Array, errors: Array, novelty: float = 1) -> Problem:
    """From rows of integer inputs, and of what the float weights' result lacks. Centres both.

    `novelty` is the share of the rows that do not nearly repeat others.
    """
    _, count, size = x.shape
    x -= x.mean(1, keepdims=True)  # the bias takes care of means
    errors -= errors.mean(1, keepdims=True)
    transposed = x.swapaxes(1, 2)
    gram = transposed @ x
    order = np.argsort(np.einsum("gii->i", gram), kind="stable")
    # Float64, because nearly constant channels make the matrix nearly singular.
    gram = gram.take(order, 1).take(order, 2).astype(np.float64)
    diagonal = np.einsum("gii->gi", gram)
    diagonal += count * _LEAST_VARIANCE
    doubt = _LEAST_DAMPING + 2 * size / (count * novelty) * _independence(gram, count)
    diagonal += doubt * (diagonal + _POOLED_VARIANCE * diagonal.mean(1, keepdims=True))
    factor = np.linalg.cholesky(gram).astype(np.float32)

    # Only as much of the fit is trusted as the two halves of the samples agree on. Each holds half
    # of the signal, so four times their product is its power, and their noise drops out of that.
    halves = [transposed[..., part] @ errors[:, part] for part in np.s_[: count // 2, count // 2 :]]
    first, second = np.split(_solve_lower(factor, np.concatenate(halves, 2).take(order, 1)), 2, 2)
    fit = first + second
    agreed, whole = 4 * (first * second).sum((1, 2)), np.square(fit).sum((1, 2))
    trust = np.clip(agreed / np.maximum(whole, 1e-30), 0, 1) * novelty  # copies agree on anything
    return Problem(order, factor, fit * trust[:, None, None])


def _independence(gram: Array, count: int) -> Array:
    """For each group, the share of an input's variance that the others leave unexplained, judged
    on few enough of them for `count` rows to tell."""
    size = gram.shape[1]
    some = np.linspace(0, size - 1, min(size, count // 3 + 1, _PROBED)).astype(int)
    part = gram[:, some[:, None], some]
    variances = np.einsum("gii->gi", part)
    variances *= 1 + 2 * _LEAST_DAMPING
    left = 1 / np.einsum("gii->gi", np.linalg.inv(part))
    return np.asarray(left.sum(1, keepdims=True) / variances.sum(1, keepdims=True))


def _solve_lower(factor: Array, right: Array) -> Array:
    for start in range(0, factor.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        known = factor[:, block, :start] @ right[:, :start]
        right[:, block] = np.linalg.inv(factor[:, block, block]) @ (right[:, block] - known)
    return right


def nearest_filters(
    problem: Problem,
    weights: Array,
    grids: Grids,
    spend: Callable[[int, Array], None] | None,
    *,
    polishes: bool,
) -> tuple[Array, Ints]:
    """Integers for `weights`, [groups, elements, filters], and which step each filter takes."""
    count, groups, _ = grids.steps.shape
    steps, lo, hi = (
        np.broadcast_to(x, grids.steps.shape).swapaxes(0, 1).reshape(groups, -1) for x in grids
    )
    side_by_side = problem._replace(predictable=np.tile(problem.predictable, count))
    whole, losses = round_with_feedback(
        side_by_side, np.tile(weights, count), steps, (lo, hi), spend
    )
    best = losses.reshape(groups, count, -1).argmin(1)
    whole = whole.reshape(*weights.shape[:2], count, -1)
    whole = np.take_along_axis(whole, best[:, None, None], 2)[:, :, 0]
    if polishes:
        whole = polished(problem, whole, weights, grids.chosen(best), (grids.lo[0], grids.hi[0]))
    return whole, best


def coupled(
    search: Callable[[Problem, Array, Grids], tuple[Array, Ints]],
    problem: Problem,
    weights: Array,
    grids: Grids,
    coupling: Array,
) -> tuple[Array, Ints]:
    """`search`, for one group whose filters' errors `e` cost `e' coupling e`. Filters make up for
    those before them, as the elements of each one do."""
    coupling = coupling.astype(np.float64)
    diagonal = np.einsum("ii->i", coupling)
    diagonal += _COUPLING_DAMPING * (diagonal + _POOLED_VARIANCE * diagonal.mean()) + 1e-30
    order = np.argsort(diagonal * grids.steps[0, 0].astype(float) ** 2, kind="stable")
    factor = np.linalg.cholesky(coupling[np.ix_(order, order)])
    whole, best = np.empty_like(weights), np.empty(grids.steps.shape[1:], np.int64)
    errors = np.zeros_like(weights)  # in the terms of `predictable`, and in `order`
    for turn in reversed(np.array_split(np.arange(len(order)), min(_TURNS, len(order)))):
        own, aim = order[turn], problem.predictable[..., order[turn]]
        feedback = factor[:, turn] @ np.linalg.inv(factor[np.ix_(turn, turn)])
        shifted = problem._replace(predictable=aim - errors @ feedback.astype(np.float32))
        some = Grids(*(x[..., own] for x in grids))
        whole[..., own], best[:, own] = search(shifted, weights[..., own], some)
        moved = whole[..., own] * some.chosen(best[:, own])[:, None] - weights[..., own]
        errors[..., turn] = problem.factor.swapaxes(1, 2) @ moved.take(problem.order, 1) - aim
    return whole, best


def round_with_feedback(
    problem: Problem,
    weights: Array,
    steps: Array,
    ends: tuple[Array, Array],
    spend: Callable[[int, Array], None] | None = None,
) -> tuple[Array, Array]:
    """Integers for `weights`, [groups, elements, filters], and each filter's squared error.

    `steps` and the `ends` of the integers' range are [groups, filters]. `spend` may clamp each
    element's integers further, in place.
    """
    order, factor, predictable = problem
    pivots = np.einsum("gii->gi", factor)
    feedback = (factor / pivots[:, None]).swapaxes(1, 2)
    exact = weights.take(order, 1) / steps[:, None]
    shifted = predictable / (pivots[..., None] * steps[:, None])
    whole, moved = np.empty_like(exact), np.empty_like(exact)
    errors = np.zeros(steps.shape)
    for stop in range(len(order), 0, -_BLOCK):
        here = slice(max(stop - _BLOCK, 0), stop)
        within, cost = np.ascontiguousarray(feedback[:, here, here]), pivots[:, here] ** 2
        # In the block's own terms, the error is that of `within @ whole` against `wanted`.
        wanted = shifted[:, here] + within @ exact[:, here]
        wanted -= feedback[:, here, stop:] @ moved[:, stop:]
        whole[:, here] = _nearest(wanted, within, ends, order[here], spend)
        moved[:, here] = whole[:, here] - exact[:, here]
        errors += (cost[:, None] @ np.square(within @ whole[:, here] - wanted))[:, 0]
    return whole.take(np.argsort(order), 1), errors * steps.astype(float) ** 2


def polished(
    problem: Problem, whole: Array, weights: Array, steps: Array, ends: tuple[Array, Array]
) -> Array:
    """`whole` after coordinate descent: a weight that was rounded early could not know the rest."""
    order, factor, predictable = problem
    gram, whole = factor @ factor.swapaxes(1, 2), whole.take(order, 1)
    aim = (gram @ weights.take(order, 1) + factor @ predictable) / steps[:, None]
    diagonal = np.einsum("gii->gi", gram)[..., None]
    pull, aim = gram / diagonal, aim / diagonal
    for _ in range(_POLISHES):
        for k in range(len(order)):
            best = whole[:, k] + aim[:, k] - (pull[:, k, None] @ whole)[:, 0]
            whole[:, k] = rounded(best, *ends)
    return whole.take(np.argsort(order), 1)


def _nearest(
    wanted: Array,
    feedback: Array,
    ends: tuple[Array, Array],
    elements: Ints,
    spend: Callable[[int, Array], None] | None,
) -> Array:
    """Round from the last element to the first, each to what best makes up for the others."""
    whole = wanted.copy()
    for k in reversed(range(whole.shape[1])):
        column = whole[:, k]
        column -= (feedback[:, k, None, k + 1 :] @ whole[:, k + 1 :])[:, 0]
        rounded(column, *ends)
        if spend:
            spend(elements[k], column)
    return whole
