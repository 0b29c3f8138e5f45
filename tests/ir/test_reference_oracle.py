"""The NumPy reference and the range analysis, against loops over Python's own integers."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from qir import ops
from qir.ir import BIPOLAR, Form
from qir_backends.reference import NumpyRunner
from tests.support.random_graphs import random_inputs, random_integer_graph, worst_case_inputs


def at(array, index):
    """The element of `array` that broadcasts to `index`."""
    index = index[len(index) - array.ndim :]
    return int(array[tuple(i if n > 1 else 0 for i, n in zip(index, array.shape, strict=True))])


def rounded(number, shift, rounding="half_up"):
    exact, half = Fraction(number, 2**shift), Fraction(1, 2)
    return {
        "floor": math.floor(exact),
        "half_up": math.floor(exact + half),
        "half_even": round(exact),
        "half_away": math.floor(abs(exact) + half) * (1 if exact > 0 else -1),
    }[rounding]


def taps(op, window, x, row, column):
    """Each place in a window that lies within the image, with the pixel there."""
    for i, j in product(*map(range, window)):
        y = row * op.strides[0] - op.pads[0] + i * op.dilations[0]
        z = column * op.strides[1] - op.pads[1] + j * op.dilations[1]
        if 0 <= y < x.shape[0] and 0 <= z < x.shape[1]:
            yield (i, j), x[y, z]


def linear(node, index, x, weights, *bias):
    op, f = node.op, index[-1]
    if isinstance(op, ops.Dense):
        pairs = list(zip(x[index[:-1]], weights[f], strict=True))
    else:
        first = f // (len(weights) // op.groups) * weights.shape[3]
        pairs = [
            (pixel[first + c], w)
            for place, pixel in taps(op, weights.shape[1:3], x, *index[:2])
            for c, w in enumerate(weights[f][place])
        ]
    terms = [rounded(a * b, op.product_shift) if op.product_shift else a * b for a, b in pairs]
    terms += [b[f] for b in bias]
    # The worst orders add all the terms of one sign first.
    proven = node.op.working_bounds(node) if not any(index[:-1]) else None
    if proven:
        assert at(proven.lo, (f,)) <= sum(t for t in terms if t < 0)
        assert at(proven.hi, (f,)) >= sum(t for t in terms if t > 0)
    return sum(terms)


def rescale(node, index, *operands):
    op, dtype, zero = node.op, node.type.dtype, at(node.type.zero, index)
    total = sum(at(x, index) * at(m, index) for x, m in zip(operands, op.multipliers, strict=True))
    stored = rounded(total + at(op.bias, index), at(op.shift, index), op.rounding) + zero
    lo, hi = dtype.lo if op.lo is None else op.lo, dtype.hi if op.hi is None else op.hi
    return min(max(stored, lo), hi) - zero


def staircase(node, index, x):
    op, channel = node.op, index[-1:]
    if isinstance(op, ops.IntThreshold):
        thresholds = [at(column, channel) for column in op.at.T]
    else:
        gamma, delta = at(op.gamma, channel), at(op.delta, channel)
        thresholds = [(int(ratio) * gamma + delta) // 2**op.shift for ratio in op.ratios]
    reached = sum(at(op.sign, channel) * x[index] >= t for t in thresholds)
    return (-1, 1)[reached] if node.type.dtype == BIPOLAR else op.base + reached


def table(node, index, x):
    op = node.op
    cell, fraction = divmod(max((abs if op.mirrored else int)(x[index]) - op.start, 0), 2**op.shift)
    last = op.entries.shape[-1] - 1
    a, b = (at(op.entries[..., min(i, last)], index[-1:]) for i in (cell, cell + 1))
    bow = int(op.bows[cell]) if op.bows.ndim and cell < last else 0
    rise = b - a + rounded(bow * (2**op.shift - fraction), op.shift)
    return a + rounded(rise * fraction, op.shift)


def binary(node, index, a, b):
    a, b = at(a, index), at(b, index)
    quotient = math.trunc(Fraction(a, b)) if b else 0
    results = {"add": a + b, "sub": a - b, "mul": a * b, "div": quotient}
    return (results | {"maximum": max(a, b), "minimum": min(a, b)})[node.op.name]


def pool(node, index, x):
    seen = [pixel[index[2]] for _, pixel in taps(node.op, node.op.window, x, *index[:2])]
    return max(seen) if isinstance(node.op, ops.MaxPool) else sum(seen)


def reduce(node, index, x):
    spans = [range(n) if axis in node.op.axes else [index[axis]] for axis, n in enumerate(x.shape)]
    return (max if isinstance(node.op, ops.Max) else sum)(x[i] for i in product(*spans))


def pad(node, index, x):
    op = node.op
    gaps = op.interior or [0] * x.ndim
    places = [divmod(i - b, gap + 1) for i, b, gap in zip(index, op.before, gaps, strict=True)]
    if all(0 <= i < n and not between for (i, between), n in zip(places, x.shape, strict=True)):
        return x[tuple(i for i, _ in places)]
    return round(op.value / np.broadcast_to(node.type.step, node.shape)[index])


def move(node, index, *operands):
    op, x, index = node.op, operands[0], list(index)
    if isinstance(op, ops.Reshape):
        return x.flat[np.ravel_multi_index(index, node.shape)]
    if isinstance(op, ops.Transpose):
        index = [index[op.order.index(axis)] for axis in range(x.ndim)]
    elif isinstance(op, ops.Slice):
        index = [a + i * s for a, i, s in zip(op.starts, index, op.strides, strict=True)]
    elif isinstance(op, ops.Take):
        index[op.axis] = op.indices[index[op.axis]]
    else:
        for x in operands:
            if index[op.axis] < x.shape[op.axis]:
                break
            index[op.axis] -= x.shape[op.axis]
    return x[tuple(index)]


RULES = {
    ops.Linear: linear,
    ops.Rescale: rescale,
    ops.Staircase: staircase,
    ops.Table: table,
    ops.Binary: binary,
    ops.Pool: pool,
    ops.Reduce: reduce,
    ops.Pad: pad,
    (ops.Move, ops.Concat): move,
}


def check_sample(graph, stored, rng):
    """Check some elements of each layer, from the reference's values of its operands."""
    values = {}
    for node in graph.live_nodes:
        memory = node.op.stored if isinstance(node.op, ops.Constant) else stored[node.name]
        values[node] = np.asarray(memory.astype(object) - node.type.zero.astype(object), object)
        assert node.type.dtype.holds(memory.min(), memory.max()), node
        assert np.all((node.bounds.lo <= values[node]) & (values[node] <= node.bounds.hi)), node
        if node.op.form is Form.SOURCE:
            continue
        rule = next(rule for kind, rule in RULES.items() if isinstance(node.op, kind))
        for flat in {0, node.type.size - 1, *rng.integers(node.type.size, size=8)}:
            index = np.unravel_index(flat, node.shape)
            expected = rule(node, index, *(values[x] for x in node.inputs))
            assert values[node][index] == expected, (node, index)


@pytest.mark.parametrize("seed", range(120))
def test_reference_equals_python_integers_and_keeps_within_bounds(seed):
    graph, rng = random_integer_graph(seed), np.random.default_rng(seed)
    for inputs in (random_inputs(graph, 2, seed), worst_case_inputs(graph, seed)):
        trace = NumpyRunner(graph).trace(inputs)
        for sample in range(min(len(inputs["x"]), 5)):
            check_sample(graph, {name: batch[sample] for name, batch in trace.items()}, rng)


def test_random_graphs_use_every_integer_op():
    used = {type(node.op) for seed in range(120) for node in random_integer_graph(seed).nodes}
    used |= {ops.MatMul, ops.IntNormalize, ops.IntAttention}  # these are in tests/transformers
    used |= {ops.Embedding, ops.TopK, ops.ArgTopK}
    used |= {ops.State, ops.IntScan}  # in tests/streaming
    used |= {ops.NewtonSoftmax}  # against TFLite-Micro, in tests/frontends
    used |= {ops.BitLength, ops.Shift, ops.IntStft}  # in tests/passes
    assert used == {op for op in ops.BUILT_IN if op.form not in (Form.REAL, Form.QUANTIZER)}
