"""Smooth activations: short tables of 16-bit values, which cost no accuracy."""

from collections import Counter

import numpy as np
import onnx
import pytest

import qir
from qir import ops
from qir.ir import Graph, constant_values

FUNCTIONS = [
    ops.Silu(),
    ops.Gelu(),
    ops.Gelu(True),
    ops.Sigmoid(),
    ops.Tanh(),
    ops.Softplus(),
    ops.Elu(),
]


def network(op, gain):
    rng, graph = np.random.default_rng(0), Graph()
    x = graph.input("x", (16,))
    weights = rng.normal(size=(32, 16)) * gain / 4 * rng.uniform(0.5, 1, (32, 1))
    y = graph.add(op, graph.add(ops.Dense(), x, graph.constant(weights)), name="f")
    graph.set_outputs({"y": graph.add(ops.Dense(), y, graph.constant(rng.normal(size=(4, 32))))})
    return graph, np.float32(rng.normal(size=(200, 16)))


@pytest.mark.parametrize("gain", [0.05, 1, 20])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_the_table_is_short_and_adds_little_to_the_rounding(op, gain):
    graph, x = network(op, gain)
    quantized = qir.compile(graph, "calibrate", calib=x)
    program = qir.compile(quantized, "lower")
    (table,) = (node for node in program.nodes if isinstance(node.op, ops.Table))
    stored = program.outputs["y"]
    while not isinstance(stored.op, ops.Dense):
        stored = stored.inputs[0]
    stored = stored.inputs[0]
    exact, rounded = (qir.build(quantized.cut([name]))(x) for name in ("f", stored.name))
    got = qir.build(program.cut([stored.name]))(x)
    assert np.mean((got - exact) ** 2) < 1.25 * np.mean((rounded - exact) ** 2)
    if gain <= 1:
        assert len(table.op.entries) <= 65
        assert table.op.source.name == op.name


@pytest.mark.parametrize("gain", [1, 20])
@pytest.mark.parametrize("op", [ops.Silu(), ops.Gelu(), ops.Softplus()])
def test_a_result_of_16_bits_is_as_accurate_as_its_operand(op, gain):
    graph, x = network(op, gain)
    quantized = qir.compile(graph, "calibrate(activations=16)", calib=x, goal=0)
    program = qir.compile(quantized, "lower")
    (table,) = (node for node in program.nodes if isinstance(node.op, ops.Table))
    operand, stored = quantized["f"].inputs[0], quantized.sole_reader(quantized["f"])
    exact = op.function(qir.build(quantized.cut([operand.inputs[0].name]))(x))
    rounded, got = (qir.build(g.cut([stored.name]))(x) for g in (quantized, program))
    assert np.std(got - exact) < np.hypot(np.std(rounded - exact), operand.type.step / 2)
    assert len(table.op.entries) <= 129


@pytest.mark.parametrize("op", FUNCTIONS)
def test_no_gain_or_width_overflows_the_table_or_its_sum(op):
    rng = np.random.default_rng(0)
    for gain, bits in zip(10 ** rng.uniform(-1.5, 2, 12), [4, 8, 10, 12, 14, 16] * 2, strict=True):
        graph, x = network(op, gain)
        quantized = qir.compile(graph, f"calibrate(activations={bits})", calib=x, goal=0)
        simulated, got = (qir.build(g)(x) for g in (quantized, qir.compile(quantized, "lower")))
        exact = qir.build(graph)(x)
        assert np.std(got - exact) < 1.5 * np.std(simulated - exact)


@pytest.mark.parametrize(("target", "is_bowed"), [("host", True), ("cortex-m4", False)])
def test_parabolas_shorten_a_table_for_targets_that_shuffle(target, is_bowed):
    graph, x = network(ops.Silu(), 1)
    program = qir.compile(graph, "calibrate(activations=12),lower", calib=x, target=target)
    (table,) = (node.op for node in program.nodes if isinstance(node.op, ops.Table))
    assert table.is_bowed == is_bowed == (len(table.entries) <= 33)


def test_silu_is_an_even_table_plus_relu_in_16_bits():
    graph, x = network(ops.Silu(), 1)
    program = qir.compile(graph, "int8", calib=x)
    (add,) = (node for node in program.nodes if isinstance(node.op, ops.Add))
    table, positive = add.inputs
    assert table.op.mirrored
    assert constant_values(positive.inputs[1]) == 0
    assert {str(node.type.dtype) for node in (add, table, positive, *table.inputs)} == {"i16"}
    assert program.sole_reader(add).op.shift.max() <= 15


def test_the_qdq_export_names_the_function(tmp_path):
    graph, x = network(ops.Silu(), 1)
    program = qir.compile(graph, "int8", calib=x)
    qir.save(program, tmp_path / "m.onnx", format="onnx(form=qdq)")
    written = Counter(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node)
    assert (written["Sigmoid"], written["Gather"]) == (1, 0)
