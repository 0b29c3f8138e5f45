"""Seeded integer programs of one transformer op each, with awkward shapes and types."""

import numpy as np

from qir import ops
from qir.ir import I32, DType, Graph, verify


def _input(graph, rng, name, shape, most_bits):
    dtype = DType.integer(int(rng.choice([3, 8, most_bits])), signed=rng.random() < 0.5)
    zero = 0 if dtype.signed else int(rng.integers(dtype.hi))
    return graph.input(name, shape, dtype, zero=zero)


def _shape(rng, rank):
    return tuple(int(n) for n in rng.choice([1, 2, 3, 5], rank))


def norm(graph, rng):
    shape = (*_shape(rng, rng.integers(4)), int(rng.choice([1, 2, 7, 16, 40, 75])))
    x = _input(graph, rng, "x", shape, rng.choice([16, 24]))
    epsilon, floor = (int(rng.choice([least, 9, 10**11])) for least in (0, 1))
    op = ops.IntNormalize(bool(rng.integers(2)), epsilon, floor, int(rng.choice([15, 15, 19])))
    return graph.add(op, x, dtype=I32)


def attention(graph, rng, make=_input):
    groups, heads = _shape(rng, rng.integers(2)), int(rng.integers(1, 4))
    queries, keys = (int(n) for n in rng.choice([1, 4, 9, 37], 2))
    depth, width = (heads * int(n) for n in rng.choice([1, 5, 8, 32], 2))
    operands = [
        make(graph, rng, "x", (*groups, queries, depth), 12),
        make(graph, rng, "k", (*groups, keys, depth), 12),
        make(graph, rng, "v", (*groups, keys, width), 14),
    ]

    def broadcasting():
        shape = [n if rng.random() < 0.6 else 1 for n in (*groups, heads, queries, keys)]
        return tuple(shape[rng.integers(len(shape)) :])

    u1, kind = DType.parse("u1"), rng.integers(3)
    if kind == 1:
        operands.append(graph.input("mask", broadcasting(), u1))
    elif kind == 2:
        operands.append(graph.constant(rng.integers(0, 2, broadcasting()), "mask", u1))
    reach = depth // heads * operands[0].bounds.magnitude * operands[1].bounds.magnitude
    op = ops.IntAttention(
        heads,
        causal=rng.random() < 0.3,
        multiplier=int(rng.integers(2**13, 2**14)) << max(16 - reach.bit_length(), 0),
        shift=max(reach.bit_length() - int(rng.integers(13, 20)), 0),
        bias=rng.integers(0, reach // 4 + 1, broadcasting()) * (rng.random() < 0.4),
    )
    return graph.add(op, *operands, dtype=I32)


def attention_on_words(graph, rng):
    """With the operands that compiling gives it, which the tuned kernels take."""

    def signed(graph, rng, name, shape, bits):
        return graph.input(name, shape, DType.integer(bits + (name == "v"), signed=True))

    return attention(graph, rng, signed)


def matmul(graph, rng):
    *leading, rows, depth, columns = (*_shape(rng, rng.integers(2, 5)), int(rng.choice([1, 37])))
    others = [n if rng.random() < 0.7 else 1 for n in leading][rng.integers(2) :]
    a = _input(graph, rng, "x", (*leading, rows, depth), 16)
    return graph.add_exact(ops.MatMul(), a, _input(graph, rng, "b", (*others, depth, columns), 16))


def embedding(graph, rng):
    dtype = DType.integer(int(rng.choice([3, 4, 8, 16])), signed=True)
    table = graph.constant(rng.integers(dtype.lo, dtype.hi + 1, (6, 11)), "table", dtype)
    indices = _input(graph, rng, "x", _shape(rng, rng.integers(4)), 3)
    return graph.add_exact(ops.Embedding(), indices, table)


def ranking(graph, rng):
    x = _input(graph, rng, "x", _shape(rng, rng.integers(1, 5)), 16)
    axis = int(rng.integers(len(x.shape)))
    op = (ops.TopK, ops.ArgTopK)[rng.integers(2)](axis, int(rng.integers(x.shape[axis])) + 1)
    return graph.add_exact(op, x)


MAKERS = (norm, attention, attention_on_words, matmul, embedding, ranking)


def integer_graph(maker, seed):
    """The op alone or, as layers are, with a rescale per channel after it."""
    graph, rng = Graph(), np.random.default_rng(seed)
    y = maker(graph, rng)
    if seed % 2 or y.bounds.magnitude >= 2**24:  # outputs are float32 in Python
        op = ops.Rescale((rng.integers(50, 200, y.type.channels),), y.bounds.signed_bits)
        y = graph.add(op, y, dtype=DType.parse("u8"), zero=128)
    graph.set_outputs({"y": y})
    verify(graph)
    return graph
