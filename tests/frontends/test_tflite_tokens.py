"""Tokens, masks, norms and rankings in TFLite files, against LiteRT."""

from collections import Counter

import numpy as np
import pytest

import qir
from tests.support.onnx_models import layer_ops
from tests.support.tflite_models import TfliteModel, litert_outputs

TOKENS = np.int32([[7, 300, 2, 1, 0, 0], [5, 0, 9, 499, 3, 3]])
ROW, X, SCORES = (1, 6), (1, 6, 8), (1, 6, 6)


def token_model(dtype="float32"):
    m = TfliteModel(dtype)
    m.graph.inputs.append(m.tensor(ROW, np.int32))
    return m, m.graph.inputs[0]


def plain(m, kind, inputs, shape, dtype, options=None, **fields):
    """An operator whose result has no scale."""
    return m.op(kind, inputs, shape, options, (None, 0), dtype, **fields)


def checked(m, folder, outputs, backend="numpy"):
    m.graph.outputs = outputs
    path = m.save(folder / "m.tflite")
    graph = qir.load(path)
    results = qir.build(graph, backend).run({graph.inputs[0].name: TOKENS})
    for i, sample in enumerate(TOKENS):
        expected = litert_outputs(path, [sample[None]])
        for (name, result), wanted, index in zip(results.items(), expected, outputs, strict=True):
            step, zero = m.grid_of(index)
            np.testing.assert_allclose(result[i], (wanted[0] - float(zero)) * step, 0, 1e-4, name)
    return graph


@pytest.mark.parametrize("masking", ["added", "selected"])
def test_an_encoder_as_keras_spells_it(tmp_path, masking):
    m, tokens = token_model()

    def number(value):
        return m.constant(np.array(value, np.float32))

    x = m.op("GATHER", [m.random((500, 8)), tokens], X, "Gather")
    mean = m.op("MEAN", [x, m.ints([2])], (1, 6, 1), "Reducer", keepDims=True)
    squares = m.op("SQUARED_DIFFERENCE", [x, mean], X)
    variance = m.op("MEAN", [squares, m.ints([2])], (1, 6, 1), "Reducer", keepDims=True)
    inverse = m.op("RSQRT", [m.op("ADD", [variance, number(1e-3)], (1, 6, 1), "Add")], (1, 6, 1))
    gain = m.op("MUL", [inverse, m.random((8,))], X, "Mul")
    shift = m.op("SUB", [m.random((8,)), m.op("MUL", [mean, gain], X, "Mul")], X, "Sub")
    x = m.op("ADD", [m.op("MUL", [x, gain], X, "Mul"), shift], X, "Add")
    scores = m.op("BATCH_MATMUL", [x, x], SCORES, "BatchMatMul", adjY=True)
    seen = plain(m, "NOT_EQUAL", [tokens, m.ints(0)], ROW, bool)
    if masking == "selected":
        scores = m.op("SELECT_V2", [seen, scores, number(-1e9)], SCORES)
    else:
        hidden = m.op("SUB", [number(1), m.op("CAST", [seen], ROW)], ROW, "Sub")
        scores = m.op(
            "ADD", [scores, m.op("MUL", [hidden, number(-1e9)], ROW, "Mul")], SCORES, "Add"
        )
    shares = m.op("SOFTMAX", [scores], SCORES, "Softmax", beta=0.5)
    graph = checked(m, tmp_path, [m.op("BATCH_MATMUL", [shares, x], X, "BatchMatMul")])
    found = Counter(layer_ops(graph))
    assert graph.stage is qir.Stage.FLOAT
    assert [found[op] for op in ("embedding", "normalize", "masked_softmax", "matmul")] == [
        1,
        1,
        1,
        2,
    ]


def test_arithmetic_on_tokens(tmp_path):
    m, tokens = token_model()
    small = plain(m, "LESS", [tokens, m.ints(6)], ROW, bool)
    odd = plain(m, "FLOOR_MOD", [tokens, m.ints(2)], ROW, np.int32)
    either = plain(m, "LOGICAL_OR", [small, plain(m, "CAST", [odd], ROW, bool)], ROW, bool)
    ones = m.constant(np.array(1, np.float32)), m.constant(np.array(-2, np.float32))
    outputs = [
        plain(
            m,
            "SELECT",
            [either, tokens, plain(m, "MUL", [tokens, odd], ROW, np.int32, "Mul")],
            ROW,
            np.int32,
        ),
        plain(m, "CUMSUM", [odd, m.ints(1)], ROW, np.int32, "Cumsum", exclusive=True, reverse=True),
        plain(m, "FLOOR_DIV", [tokens, m.ints(7)], ROW, np.int32),
        plain(m, "CAST", [tokens], ROW, np.uint8),
        plain(m, "REDUCE_ALL", [either, m.ints([1])], (1, 1), bool, "Reducer", keepDims=True),
        plain(m, "ARG_MIN", [tokens, m.ints(1)], (1,), np.int32, "ArgMin", outputType=2),
        m.op("ONE_HOT", [tokens, m.ints(8), *ones], (1, 8, 6), "OneHot", axis=1),
    ]
    checked(m, tmp_path, outputs)


def test_lookups_and_rankings_keep_an_int8_model_in_integers(tmp_path):
    m, tokens = token_model("int8")
    x = m.move("GATHER", [m.random((500, 8)), tokens], X, "Gather")
    best = plain(m, "ARG_MAX", [x, m.ints(2)], ROW, np.int32, "ArgMax", outputType=2)
    values = m.move("TOPK_V2", [x, m.ints(3)], (1, 6, 3))
    m.graph.operators[-1].outputs = [values, places := m.tensor((1, 6, 3), np.int32)]
    assert checked(m, tmp_path, [x, best, values, places], "native").stage is qir.Stage.INTEGER
