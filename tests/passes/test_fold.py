"""Folding is lossless: the oracle is the unfolded chain, written out in float64 NumPy."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import BIPOLAR, DType, Graph
from qir.patterns import letters

CHANNELS = 6
T = DType.parse


def f32(x):
    return np.float64(np.float32(x))


class Chain:
    """`x` times one weight per channel, then layers, built as a graph and as plain NumPy."""

    def __init__(self, weights, step=1.0, bias=None, width=16, dtype="i4"):
        self.graph = Graph()
        self.node = self.graph.input("x", (1, width, 1), T("i8"), step=0.25)
        weights, step = np.asarray(weights), np.broadcast_to(step, len(weights))
        shaped = weights.reshape(-1, 1, 1, 1), step.reshape(-1, 1, 1, 1)
        operands = [self.graph.constant(shaped[0], "w", T(dtype), shaped[1])]
        if bias is not None:
            operands.append(self.graph.constant(bias))
        self.node = self.graph.add(ops.Conv(), self.node, *operands)
        shift = 0 if bias is None else f32(bias)
        self.steps = [lambda x: (x * weights) * (0.25 * step) + shift]

    def then(self, op, function, *constants, **declared):
        operands = map(self.graph.constant, constants)
        self.node = self.graph.add(op, self.node, *operands, **declared)
        self.steps.append(function)
        return self

    def times(self, c):
        return self.then(ops.Mul(), lambda x: x * f32(c), c)

    def batch_norm(self, gamma, beta, mean, variance):
        def function(x):
            return (x - f32(mean)) / np.sqrt(f32(variance) + 1e-5) * f32(gamma) + f32(beta)

        return self.then(ops.BatchNorm(), function, gamma, beta, mean, variance)

    def pool(self):
        op = ops.MaxPool((1, 2), strides=(1, 2))
        return self.then(op, lambda x: np.maximum(x[:, :, 0::2], x[:, :, 1::2]))

    def quantize(self, dtype, step, rounding="half_even", lo=None):
        rule = {"half_even": np.rint, "floor": np.floor, "half_up": lambda x: np.floor(x + 0.5)}

        def function(x):
            return np.clip(rule[rounding](x / step), dtype.lo if lo is None else lo, dtype.hi)

        return self.then(ops.Quantize(rounding, lo=lo), function, dtype=dtype, step=step)

    def sign(self):
        return self.then(ops.Threshold([0.0]), lambda x: np.where(x >= 0, 1, -1), dtype=BIPOLAR)

    def expected(self, x):
        x = np.float64(x)
        for function in self.steps:
            x = function(x)
        return x

    def folded(self, pipeline="fold"):
        self.graph.set_outputs({"y": self.node})
        return qir.compile(self.graph, pipeline)

    def levels(self, x, pipeline="fold"):
        x = np.reshape(x, (-1, *self.graph.inputs[0].shape))
        program = self.folded(pipeline)
        assert program.stage == "integer"
        return qir.build(program, backend="numpy").trace({"x": np.float32(x * 0.25)})[
            program.outputs["y"].name
        ]


def random_chain(seed):
    rng = np.random.default_rng(seed)
    dyadic = seed % 2  # every number a small multiple of a power of two, so that ties abound

    def numbers(zeros=False):
        x = rng.integers(-8, 9, CHANNELS) / 4 if dyadic else rng.normal(size=CHANNELS)
        return x * (rng.random(CHANNELS) > 0.15) if zeros else x

    step = 2.0 ** rng.integers(-4, 0, CHANNELS) if dyadic else rng.uniform(0.01, 0.2, CHANNELS)
    chain = Chain(rng.integers(-8, 8, CHANNELS), step, numbers())
    for kind in rng.integers(0, 8, rng.integers(1, 5)):
        if kind < 2:
            chain.pool()
        elif kind < 4:
            chain.times(numbers(zeros=True))
        elif kind < 6:
            chain.batch_norm(numbers(zeros=True), numbers(), numbers(), numbers() ** 2 + 0.1)
        elif kind == 6:
            chain.then(ops.Relu(), lambda x: np.maximum(x, 0))
        else:
            chain.then(ops.Tanh(), np.tanh)
    bits = seed // 2 % 8 + 1
    if bits == 1:
        return chain.sign()
    dtype = DType.integer(bits, signed=bool(rng.integers(2)))
    step = 2.0 ** (3 - bits) * (1 if dyadic else rng.uniform(0.5, 2))
    return chain.quantize(dtype, step, str(rng.choice(["half_even", "half_up", "floor"])))


@pytest.mark.parametrize("seed", range(96))
def test_every_reachable_accumulator_keeps_its_level(seed):
    chain = random_chain(seed)
    every = np.arange(-128, 128)
    # Each value alone in its pooling windows, and then among others.
    x = np.concatenate([every.repeat(16), np.random.default_rng(seed).choice(every, 4096)])
    expected = chain.expected(x.reshape(-1, 1, 16, 1))
    for pipeline in ("fold", "fold,compact", "fold,fixpoint"):
        np.testing.assert_array_equal(chain.levels(x, pipeline), expected, err_msg=pipeline)
    assert not set(letters(chain.folded())) & set("BSA")


def test_folding_again_changes_nothing(tmp_path):
    for seed in range(8):
        qir.save(random_chain(seed).folded("fold"), tmp_path / "model.qir")
        once = [path.read_bytes() for path in sorted(tmp_path.iterdir())]
        qir.save(random_chain(seed).folded("fold,fold"), tmp_path / "model.qir")
        assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == once


def test_a_negative_scale_goes_before_the_pool():
    chain = Chain([1], step=4.0, width=2).times([-1]).pool().quantize(T("i4"), 1.0)
    assert chain.levels([1, 3]).item() == -1


def test_a_falling_step_after_a_pool_gives_the_low_level():
    chain = Chain([1], step=4.0, width=2).pool().times([-1]).then(ops.Add(), None, [2]).sign()
    assert chain.levels([0, 5]).item() == -1


def test_the_sign_of_positive_negative_and_zero_scales():
    chain = Chain([1, 1, 1], step=4.0, width=1).times([1, -1, 0]).then(ops.Add(), None, 1).sign()
    assert chain.levels([3]).ravel().tolist() == [1, -1, 1]


@pytest.mark.parametrize("pipeline", ["fold", "fixpoint", "fold,fixpoint"])
def test_ties_go_to_even(pipeline):
    chain = Chain([1], step=2.0, width=4).quantize(T("i8"), 1.0)
    assert chain.levels([1, 3, 5, -1], pipeline).ravel().tolist() == [0, 2, 2, 0]


def test_a_threshold_past_the_range_never_fires():
    chain = Chain([1], step=4.0, width=1).then(ops.Threshold([300.0]), None, dtype=T("u1"))
    assert chain.levels([127]).item() == 0


@pytest.mark.parametrize("lo, level", [(None, -8), (-7, -7)])
def test_the_lowest_level_of_a_signed_quantizer(lo, level):
    assert (
        Chain([1], step=4.0, width=1).quantize(T("i4"), 1.0, lo=lo).levels([-100]).item() == level
    )


def test_a_value_with_a_second_reader_survives():
    chain = Chain([2, -3], bias=[0.5, 1.0]).times([2, 2])
    inner = chain.node
    chain.quantize(T("i4"), 1.0).graph.set_outputs({"y": chain.node, "inner": inner})
    x = np.float32(np.arange(-8, 8).reshape(1, 1, 16, 1) * 0.25)
    for pipeline in ("fold", "fold,fixpoint"):
        y, kept = qir.build(qir.compile(chain.graph, pipeline), backend="numpy")(x)
        np.testing.assert_array_equal(y, chain.expected(x * 4))
        np.testing.assert_allclose(kept, (x * [2, -3] + [0.5, 1.0]) * 2, atol=1e-6)


def test_a_float_layer_gets_real_thresholds():
    graph, rng = Graph(), np.random.default_rng(0)
    x = graph.input("x", (5,))
    y = graph.add(ops.Dense(), x, *map(graph.constant, (rng.normal(size=(3, 5)), [1, 2, -1])))
    y = graph.add(ops.Mul(), y, graph.constant([2, -1, 0]))
    graph.set_outputs({"y": graph.add(ops.Quantize(), y, dtype=T("i3"), step=0.5)})
    folded, samples = qir.compile(graph, "fold"), rng.normal(size=(200, 5))
    assert letters(folded) == "FQ"
    assert isinstance(folded.outputs["y"].op, ops.Threshold)
    np.testing.assert_array_equal(qir.build(folded)(samples), qir.build(graph)(samples))


def test_the_pattern_chooses_what_folds():
    chain = Chain([1, 2]).pool().times([1, -1]).sign()
    assert letters(chain.folded("fold(pattern='CSQ')")) == "CPSQ"
    assert letters(chain.folded("fold(pattern='CP?SQ')")) == "CPQ"


def test_compact_stores_uneven_ratios_once():
    rng = np.random.default_rng(1)
    chain = Chain(rng.choice([-7, 7], 64), rng.uniform(0.005, 0.02, 64), rng.normal(size=64))
    at = np.array([0, 0.807, 1.345])
    chain.then(ops.Threshold(at, True), lambda x: (x[..., None] > at).sum(-1), dtype=T("u2"))
    op = chain.folded("fold,compact").outputs["y"].op
    assert op.ratios.tolist() == [0, 3, 5]
    x = np.arange(-128, 128).reshape(-1, 1, 16, 1)
    np.testing.assert_array_equal(chain.levels(x, "fold,compact"), chain.expected(x))


@pytest.mark.parametrize("step", [0.125, 0.1])
def test_an_eight_bit_quantizer_becomes_a_multiplication(step):
    chain = Chain([7, -5], step=[2.0**-4, 2.0**-3]).quantize(T("i8"), step)
    assert isinstance(chain.folded("fold,fixpoint").outputs["y"].op, ops.Rescale)


def test_compact_leaves_irregular_thresholds():
    graph, rng = Graph(), np.random.default_rng(2)
    at = np.sort(rng.integers(-30000, 30000, (16, 7)))
    y = graph.add(ops.IntThreshold(at), graph.input("x", (16,), T("i16")), dtype=T("u3"))
    graph.set_outputs({"y": y})
    np.testing.assert_array_equal(qir.compile(graph, "compact").outputs["y"].op.at, at)
