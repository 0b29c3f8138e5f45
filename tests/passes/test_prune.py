import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import I32, DType, Graph
from qir.patterns import letters
from tests.support.random_graphs import random_inputs, random_integer_graph

U8, I8 = DType.parse("u8"), DType.parse("i8")


def assert_same_results(graph, pruned):
    inputs = random_inputs(graph, 4)
    expected, got = (qir.build(g, backend="numpy").run(inputs) for g in (graph, pruned))
    for name in expected:
        np.testing.assert_array_equal(got[name], expected[name])


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_keep_their_integers(seed):
    graph = random_integer_graph(seed)
    assert_same_results(graph, qir.compile(graph, "compact,prune"))


def test_neutral_and_dead_layers_go():
    graph = Graph()
    y = x = graph.input("x", (2, 3, 4))
    graph.add(ops.Tanh(), x)
    for op, *constants in [(ops.Mul(), 1), (ops.Add(), [0] * 4), (ops.Relu(),), (ops.Relu(),)]:
        y = graph.add(op, y, *map(graph.constant, constants))
    y = graph.add(ops.Transpose((2, 0, 1)), graph.add(ops.Transpose((1, 2, 0)), y))
    graph.set_outputs({"y": y})
    pruned = qir.compile(graph, "prune")
    assert [node.op.name for node in pruned.nodes] == ["input", "relu"]
    assert_same_results(graph, pruned)


def test_zero_minus_x_is_not_neutral():
    graph = Graph()
    graph.set_outputs({"y": graph.add(ops.Sub(), graph.constant(0), graph.input("x", (3,)))})
    assert letters(qir.compile(graph, "prune")) == "S"


def separable_block(pads):
    """1x1, depthwise, 3x3. Channel 0 is always 0, channel 1 always 9, and nothing weighs 2."""
    graph, rng = Graph(), np.random.default_rng(0)

    def layer(x, op, weights, bias, name):
        operands = graph.constant(weights, dtype=I8), graph.constant(bias, dtype=I32)
        sums = graph.add_exact(op, x, *operands, name=name)
        return graph.add(ops.Rescale((np.arange(len(weights)) + 1,), 8), sums, dtype=U8)

    first, last = rng.integers(-9, 9, (5, 1, 1, 3)), rng.integers(-9, 9, (4, 3, 3, 5))
    first[:2], last[..., 2] = 0, 0
    x = layer(graph.input("x", (6, 5, 3), U8), ops.Conv(), first, [-5, 1152, 0, 0, 7], "first")
    x = layer(x, ops.Conv(groups=5), np.full((5, 1, 1, 1), 127), [0] * 5, "depthwise")
    graph.set_outputs({"y": layer(x, ops.Conv(pads=pads), last, [1, 2, 3, 4], "last")})
    return graph


@pytest.mark.parametrize("pads, channels", [((0, 0, 0, 0), 2), ((1, 1, 1, 1), 3)])
def test_idle_channels_go_unless_padding_shows_them(pads, channels):
    graph = separable_block(pads)
    pruned = qir.compile(graph, "prune")
    assert pruned["first"].shape[-1] == pruned["depthwise"].shape[-1] == channels
    assert_same_results(graph, pruned)


def test_the_channels_of_an_output_stay():
    graph = separable_block((0, 0, 0, 0))
    graph.set_outputs({**graph.outputs, "inner": graph["depthwise"]})
    assert qir.compile(graph, "prune")["first"].shape[-1] == 5
