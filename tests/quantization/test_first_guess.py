"""Networks that are no image classifiers get the precision they need, before any repair."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.quantization import is_placed, original
from tests.quantization.networks import Net, layers, overriding

SCALES = np.array([1e4, 20, 0.5, 1e-3])


def worst_column(graph, x, pipeline="int8", **settings):
    """Decibels about the mean, on the second half of the samples."""
    x = {node.name: np.float32(a) for node, a in zip(graph.inputs, x, strict=True)}
    calib, test = ({k: a[part] for k, a in x.items()} for part in np.s_[:150, 150:])
    program = qir.compile(graph, pipeline, calib=calib, goal=0, **settings)
    (y,), (z,) = (qir.build(g).run(test).values() for g in (graph, program))
    y, z = (np.float64(a).reshape(-1, a.shape[-1]) for a in (y, z))
    return np.min(10 * np.log10(y.var(0) / np.square(z - y).mean(0))), program


def mlp(net, x, outputs=3):
    return net.dense(net.relu(net.dense(x, 24)), outputs)


def normal(net, *shape):
    return net.random.standard_normal((300, *(shape or net.x.shape)))


def widths(graph, x, pipeline="calibrate"):
    staged = qir.compile(graph, pipeline, calib=np.float32(x))
    placed = (node for node in staged.nodes if is_placed(node) and not node.is_constant)
    return {original(node).name: node.type for node in reversed(list(placed))}


@pytest.mark.parametrize("offset", [0, 150, 2e4])
def test_features_of_unlike_scale_and_offset(offset):
    net = Net(4)
    x = net.op(ops.Div(), net.op(ops.Sub(), net.x, offset * SCALES), SCALES)
    assert worst_column(net.done(mlp(net, x)), [(normal(net) + offset) * SCALES])[0] > 28


@pytest.mark.parametrize("offset", [0, 1000])
def test_columns_of_unlike_scale_and_offset(offset):
    net = Net(6)
    y = net.op(ops.Add(), net.op(ops.Mul(), mlp(net, net.x, 4), SCALES), offset * SCALES)
    assert worst_column(net.done(y), [normal(net)])[0] > 28


def test_like_columns_share_a_step():
    net = Net(6)
    _, program = worst_column(net.done(mlp(net, net.x)), [normal(net)])
    assert program["y0"].type.step.size == program.inputs[0].type.step.size == 1


def test_the_difference_of_near_inputs():
    net = Net(6)
    difference = net.op(ops.Sub(), net.x, net.graph.input("reference", (6,)))
    x = normal(net)
    assert worst_column(net.done(mlp(net, difference)), [x, x + normal(net) / 100])[0] > 28


def test_squares_are_summed_before_they_are_rounded():
    net = Net(8)
    x = net.dense(net.x, 16)
    length = net.op(ops.Power(0.5), net.op(ops.Sum((0,)), net.op(ops.Mul(), x, x, name="square")))
    graph = net.done(mlp(net, length))
    assert "square" not in widths(graph, normal(net))
    assert worst_column(graph, [normal(net)])[0] > 28


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_mask_does_not_set_the_step_of_logits(constant, fill):
    net = Net(6)
    hidden = np.arange(5) == 4
    mask = hidden * fill if constant else net.op(ops.Mul(), net.graph.input("mask", (5,)), fill)
    y = net.op(ops.Softmax(0), net.op(ops.Add(), mlp(net, net.x, 5), mask))
    x = [normal(net), *[net.random.random((300, 5)) < 0.1] * (not constant)]
    assert worst_column(net.done(net.op(ops.Slice((0,), (4,), (1,)), y)), x)[0] > 28


def test_a_score_has_room_for_anomalies():
    net = Net(8)
    error = net.op(ops.Sub(), net.op(ops.Dense(), net.x, np.eye(8) / 2), net.x)
    graph = net.done(net.op(ops.Mean((0,)), net.op(ops.Power(2), error)))
    run = qir.build(qir.compile(graph, "int8", calib=np.float32(normal(net))))
    strong = np.float32(normal(net) * 20)
    np.testing.assert_allclose(run(strong), qir.build(graph)(strong), rtol=0.05)


def test_a_score_that_never_rose_in_calibration_still_can():
    net = Net(4)
    logits = net.op(ops.Dense(), net.x, np.eye(4) * [1, 1, 1, 3], [0, 0, 0, -20])
    graph = net.done(net.op(ops.Sigmoid(), logits))
    x = np.float32(normal(net))
    run = qir.build(qir.compile(graph, "int8", calib=x * [1, 1, 4, 1], goal=0))
    assert run(np.float32([0, 0, 0, 7]))[3] == pytest.approx(0.73, abs=0.05)


def test_places_get_no_steps_of_their_own():
    net = Net(4, 4, 3)
    cells = net.op(ops.Transpose((1, 0)), net.op(ops.Reshape((16, 6)), net.conv(net.x, 6)))
    gated = net.op(ops.Mul(), cells, net.op(ops.Tanh(), cells, name="gate"), name="gated")
    found = widths(net.done(net.dense(gated, 2)), normal(net))
    assert found["gate"].step.size == found["gated"].step.size == 1


def test_the_tail_that_decodes_is_wide_but_one_that_averages_is_not():
    net = Net(4, 4, 3)
    head = net.relu(net.conv(net.x, 4))
    product = net.op(ops.Mul(), net.conv(net.x, 4, "a"), net.conv(net.x, 4, "b"))
    found = widths(net.done(product, net.op(ops.Mean((0, 1)), head)), normal(net))
    assert (found["a"].dtype.bits, found[head.name].dtype.bits) == (16, 8)


def test_a_transform_before_a_logarithm_is_wide():
    net = Net(16)
    power = net.op(ops.Power(2), net.dense(net.x, 8, "transform"), name="power")
    bands = net.op(ops.Dense(), power, np.abs(net.weights(4, 8)), name="bands")
    graph = net.done(mlp(net, net.op(ops.Log(), bands)))
    assert not widths(graph, normal(net)).keys() & {"transform", "power", "bands"}
    decibels, program = worst_column(
        graph, [normal(net) * 10 ** net.random.uniform(-1, 0, (300, 1))]
    )
    assert layers(program)["transform"].inputs[1].type.dtype.bits >= 15 and decibels > 28


def test_a_spectrum_keeps_its_quiet_bands_for_a_logarithm():
    net = Net(6)
    x = np.exp(2.5 * normal(net)) * np.geomspace(1, 1e-6, 6)
    assert worst_column(net.done(net.op(ops.Log(), net.x)), [x])[0] > 28


def test_instants_of_a_padded_signal_share_a_step():
    net = Net(1, 20)
    series = net.op(ops.Reshape((1, 24, 1)), net.op(ops.Pad((0, 2), (0, 2)), net.x))
    found = widths(net.done(net.conv(series, 2)), normal(net) * np.geomspace(1, 1e-3, 20))
    assert [kind.step.size for kind in found.values()] == [1, 1]


def test_the_parts_of_a_concatenation_widen_together():
    net = Net(3)
    joined = net.op(ops.Concat(0), net.x, net.graph.input("offset", (3,)))
    graph = net.done(net.op(ops.Dense(), joined, net.weights(2, 6)))
    assert worst_column(graph, [normal(net), normal(net) + 100])[0] > 28


def test_widest_caps_every_width():
    net = Net(4)
    graph = net.done(mlp(net, net.op(ops.Log(), net.op(ops.Mul(), net.x, SCALES))))
    found = widths(graph, np.exp(normal(net)), "calibrate(widest=8, activation_steps=tensor)")
    assert {(kind.dtype.bits, kind.step.size) for kind in found.values()} == {(8, 1)}


def test_an_input_that_is_also_an_output_has_one_type():
    net = Net(3, 4)
    moved = net.op(ops.Transpose((1, 0)), net.x)
    graph = net.done(moved, net.dense(moved, 2), net.op(ops.Sum((1,)), moved))
    program = qir.compile(graph, "int8(widest=8)", calib=np.float32(normal(net)), goal=0)
    assert program.inputs[0].type.dtype.bits == 8


def test_shares_of_an_energy_keep_quiet_samples():
    net = Net(5)
    power = net.op(ops.Power(2), net.dense(net.x, 6))
    graph = net.done(net.op(ops.Div(), power, net.op(ops.Sum((0,)), power)))
    x = normal(net) * 10 ** net.random.uniform(-1, 1, (300, 1))
    assert worst_column(graph, [x], "int8(activations=16)")[0] > 28


@pytest.mark.parametrize("name", ["x", "inner", "normalized", "y"])
def test_overrides_hold_on_any_tensor(tmp_path, name):
    net = Net(4)
    inner = net.op(ops.Normalize((0,)), net.dense(net.x, 8, "inner"), name="normalized")
    graph = net.done(net.dense(inner, 3, "y"))
    x = np.float32(normal(net))

    def kind(**options):
        return widths(graph, x, overriding(tmp_path, "calibrate", {"name": name, **options}))[name]

    assert kind(activations=24).dtype.bits == 24
    np.testing.assert_allclose(kind(headroom=2).step, 2 * kind().step, 1e-6)
    if name != "inner":  # a norm adds its operand's channels
        assert kind(activation_steps="channel").step.size > 1


def test_a_part_of_a_concatenation_keeps_its_range_however_loud_its_other_readers():
    net = Net(3)
    a, b = (net.op(ops.Relu(), net.op(ops.Dense(), net.x, net.weights(4, 3))) for _ in "ab")
    joined = net.op(ops.Dense(), net.op(ops.Concat(0), a, b), net.weights(2, 8))
    loud = net.op(ops.Dense(), a, net.graph.constant(np.full((2, 4), 1e5)))
    other = net.op(ops.Dense(), net.op(ops.Tanh(), loud), net.weights(2, 2))
    net.graph.set_outputs({"y": joined, "other": other})
    x = normal(net)
    program = qir.compile(net.graph, "int8(activations=16)", x, goal=0)
    wanted, got = (qir.build(graph)(x)[0] for graph in (net.graph, program))
    assert np.square(got - wanted).mean() < 1e-3 * wanted.var()
