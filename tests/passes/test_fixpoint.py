import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import DType, Graph
from qir.ir.evaluate import constant_values
from qir.ir.rounding import round_real
from qir.patterns import letters
from tests.support.random_graphs import random_float_graph, random_inputs


def sqnr(expected, got):
    noise = np.sum((np.float64(got) - expected) ** 2)
    return 10 * np.log10((np.sum(np.float64(expected) ** 2) + 1e-20) / (noise + 1e-30))


def run(graph, inputs):
    return qir.build(graph, backend="numpy").run(inputs)


def single(op, shape=(64,), range=None, **declared):
    graph = Graph()
    graph.set_outputs({"y": graph.add(op, graph.input("x", shape, range=range), **declared)})
    return graph


def dense(weights, bias, range=None):
    graph = Graph()
    x = graph.input("x", np.shape(weights)[1:], range=range)
    y = graph.add(ops.Dense(), x, graph.constant(weights, "w"), graph.constant(bias), name="fc")
    graph.set_outputs({"y": y})
    return graph


@pytest.mark.parametrize("seed", range(60))
def test_float_graphs_keep_their_results_with_calibration(seed):
    graph = random_float_graph(seed)
    inputs = random_inputs(graph, 8, seed)
    program = qir.compile(graph, "fixpoint", calib=inputs)
    assert program.stage == "integer"
    assert not set(letters(program)) & set("B")
    for expected, got in zip(
        run(graph, inputs).values(), run(program, inputs).values(), strict=True
    ):
        assert sqnr(expected, got) > 45


@pytest.mark.parametrize("seed", range(60))
def test_without_ranges_the_result_is_right_or_refused(seed):
    graph = random_float_graph(seed)
    inputs = random_inputs(graph, 8, seed)
    try:
        program = qir.compile(graph, "fixpoint")
    except qir.QirError as error:
        assert "calib=" in str(error)
        return
    for expected, got in zip(
        run(graph, inputs).values(), run(program, inputs).values(), strict=True
    ):
        assert sqnr(expected, got) > 45


def test_one_q_for_the_model():
    weights = np.random.default_rng(0).normal(size=(4, 9)).astype(np.float32)
    program = qir.compile(dense(weights, np.zeros(4), range=(-2, 2)), "fixpoint(q=9)")
    np.testing.assert_array_equal(constant_values(program["fc"].inputs[1]), np.rint(weights * 512))
    assert program.inputs[0].type.step == 2**-9


def test_a_q_that_overflows_a_weight_names_the_layer():
    with pytest.raises(qir.QirError, match=r"'fc'.*q=14"):
        qir.compile(dense([[1e5]], [0]), "fixpoint(q=20)")


def test_tiny_weights_do_not_clip_the_bias():
    program = qir.compile(dense([[1e-7, 1e-7], [0, 0]], [5, -3], range=(-1, 1)), "fixpoint")
    np.testing.assert_allclose(qir.build(program)(np.ones((1, 2))), [[5, -3]], atol=1e-5)


def test_an_output_finer_than_its_accumulator_is_a_saturating_left_shift():
    graph = Graph()
    x = graph.input("x", (3,), DType.parse("i8"))
    graph.set_outputs({"y": graph.add(ops.Quantize(), x, dtype=DType.parse("i8"), step=0.25)})
    program = qir.compile(graph, "fixpoint")
    assert qir.build(program)(np.array([[3, 100, -100]])).tolist() == [[3, 31.75, -32]]


def test_the_range_of_a_byte_gives_a_byte_input():
    program = qir.compile(dense([[0.5]], [0], range=(0, 255)), "fixpoint")
    assert str(program.inputs[0].type.dtype) == "u8"


@pytest.mark.parametrize("op", [ops.Sigmoid(), ops.Silu(), ops.Gelu(), ops.Softplus(), ops.Abs()])
def test_functions_hold_near_zero_and_far_from_it(op):
    graph = single(op)
    x = np.float32([np.linspace(-6, 6, 64), np.linspace(-3e4, 3e4, 64)])
    got = qir.build(qir.compile(graph, "fixpoint"))(x)
    np.testing.assert_allclose(got, qir.build(graph)(x), atol=3e-4, rtol=1e-6)


@pytest.mark.parametrize("rounding", ["ceil", "zero", "away", "half_zero", "half_away", "floor"])
@pytest.mark.parametrize("bits", [4, 12])
def test_every_rounding_rule_survives(rounding, bits):
    graph, dtype = Graph(), DType.integer(bits, signed=True)
    x = graph.input("x", (256,), DType.parse("i8"), step=0.25)
    graph.set_outputs({"y": graph.add(ops.Quantize(rounding), x, dtype=dtype)})
    values = np.arange(-128, 128)[None] / 4
    expected = np.clip(round_real(values, rounding), dtype.lo, dtype.hi)
    np.testing.assert_array_equal(qir.build(qir.compile(graph, "fixpoint"))(values), expected)


@pytest.mark.parametrize("classes", [3, 1000])
def test_softmax(classes):
    graph = single(ops.Softmax(0), (classes,), range=(-30, 30))
    x = np.float32(np.random.default_rng(0).normal(size=(20, classes)) * 4)
    got = qir.build(qir.compile(graph, "fixpoint"))(x)
    np.testing.assert_allclose(got, qir.build(graph)(x), atol=1e-3)


def test_channels_far_apart_get_wide_values():
    graph = Graph()
    x = graph.input("x", (2,))
    hidden = graph.add(ops.Dense(), x, graph.constant([[1000, 0], [0, 0.5]]))
    y = graph.add(ops.Dense(), graph.add(ops.Relu(), hidden), graph.constant([[0, 2]]))
    graph.set_outputs({"y": y})
    samples = np.float32(np.random.default_rng(0).normal(size=(32, 2)))
    program = qir.compile(graph, "fixpoint", calib=samples)
    np.testing.assert_allclose(qir.build(program)(samples), samples[:, 1:].clip(0), atol=1e-3)


def test_values_past_16_whole_bits_do_not_saturate():
    graph = qir.parse(
        "qir 1\ngraph m\n x = input(range=[0,255]) : f32[4]\n"
        " a = dense(x, [[100.3,200.1,300.7,-50],[1,2,3,4]])\n b = relu(a)\n"
        " y = dense(b, [[0.001,0.5]])\n output y\n"
    )
    program = qir.build(qir.compile(graph, "fold,fixpoint"))
    np.testing.assert_allclose(program(np.float32([[200, 200, 200, 10]])), [[739.72]], rtol=1e-4)


def scaled_network(rng, input_range):
    """An MLP of any depth whose layers each scale their values by up to a thousand, either way."""
    graph = Graph()
    x = graph.input("x", (6,), range=input_range)
    for _ in range(rng.integers(1, 12)):
        weights = rng.normal(size=(rng.integers(6, 24), x.shape[0])) * 10 ** rng.uniform(-3, 3)
        x = graph.add(ops.Dense(), x, graph.constant(weights / 3))
        x = graph.add(
            rng.choice([ops.Relu(), ops.LeakyRelu(), ops.Abs(), ops.Clip(-1e30, 1e30)]), x
        )
    graph.set_outputs({"y": x})
    return graph


@pytest.mark.parametrize("seed", range(40))
def test_no_input_within_the_stated_range_saturates_a_value(seed):
    rng = np.random.default_rng(seed)
    reach = 10 ** rng.uniform(-3, 6) if seed % 2 else None
    graph = scaled_network(rng, reach and (-reach, reach))
    program = qir.compile(graph, "fold,fixpoint")
    corners = np.float32([[(i >> bit & 1) * 2 - 1 for bit in range(6)] for i in range(64)])
    for x in (corners, np.float32(rng.uniform(-1, 1, (64, 6)))):
        for size in (reach,) if reach else (1, 32767):
            assert sqnr(qir.build(graph)(x * size), qir.build(program)(x * size)) > 45


def test_a_range_that_no_format_spans_asks_for_samples():
    graph = Graph()
    x = graph.input("x", (4,))
    for _ in range(3):
        x = graph.add(ops.Power(2), x)
    graph.set_outputs({"y": x})
    with pytest.raises(qir.QirError, match="calib="):
        qir.compile(graph, "fixpoint")


@pytest.mark.parametrize("pipeline", ["fixpoint", "fixpoint(q=12)"])
def test_large_values_survive_a_chosen_q_and_padding(pipeline):
    graph = dense([[3e4, 1.5]], [0], range=(-1000, 1000))
    graph.set_outputs({"y": graph.add(ops.Pad((1,), (0,), (0,), 1e9 + 64), graph["fc"])})
    got = qir.build(qir.compile(graph, pipeline))(np.float32([[1000, 2]]))
    np.testing.assert_allclose(got, [[1e9, 3e7]], rtol=1e-4)


def test_an_input_reaches_as_far_as_the_quantizer_behind_it():
    graph = Graph()
    x = graph.add(ops.Mul(), graph.input("x", (1,), range=(0, 2e6)), graph.constant(1e-4))
    graph.set_outputs({"y": graph.add(ops.Quantize(), x, dtype=DType.parse("u8"))})
    assert qir.build(qir.compile(graph, "fold,fixpoint"))(np.float32([[1.5e6]])).item() == 150


def test_ranges_that_are_not_proven_are_reported(caplog):
    graph = scaled_network(np.random.default_rng(0), (-1, 1))
    with caplog.at_level("INFO"):
        qir.compile(graph, "fixpoint")
    assert "not proven" in caplog.text
