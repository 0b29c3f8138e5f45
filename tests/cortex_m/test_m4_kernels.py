"""The Cortex-M4 kernels equal the NumPy backend, and keep their instruction counts."""

import numpy as np
import pytest

from qir import ops
from qir.ir import DType
from qir_backends.c.cortex_m.target import CortexM0, CortexM4
from qir_backends.c.program import Program, operations
from tests.cortex_m.networks import (
    Network,
    byte_network,
    few_bit_network,
    mobile_network,
    wide_network,
)
from tests.support.random_graphs import random_integer_graph

FAVORS = ("size", "balance", "speed")
QUICK = ("-O1",)
SAME = {"pads": (1, 1, 1, 1)}


def kernel_names(program):
    return [type(kernel).__name__ for kernel in program.plan.kernels]


@pytest.mark.parametrize("seed", range(15))
def test_byte_networks(emulate, seed):
    emulate(byte_network(seed), CortexM4(favor=FAVORS[seed % 3]), QUICK)


@pytest.mark.parametrize("seed", range(6))
def test_few_bit_networks(emulate, seed):
    emulate(few_bit_network(seed), CortexM4(), QUICK)


@pytest.mark.parametrize("seed", range(6))
def test_grouped_convolutions_hard_swish_and_tables(emulate, seed):
    program, _ = emulate(mobile_network(seed), CortexM4(favor=FAVORS[seed % 3]), QUICK, True)
    assert {"Dot", "Chain"} <= set(kernel_names(program))
    assert "Filters" not in kernel_names(program)


def test_those_networks_reach_every_kernel_and_weight_format():
    graphs = [*map(byte_network, range(15)), *map(few_bit_network, range(6))]
    kernels = [k for graph in graphs for k in Program.of(graph, CortexM4()).plan.kernels]
    names = {type(x).__name__ for k in kernels for x in (k, getattr(k, "format", None))}
    assert names >= {"Dot", "Lookup", "SlidingDepthwise", "TapsDepthwise"}
    assert names >= {"Format", "Bytes", "Stacked", "Fields"}


@pytest.mark.parametrize("seed", range(5))
def test_winograd(emulate, seed):
    program, _ = emulate(wide_network(seed), CortexM4(favor="speed"), QUICK, extremes=True)
    assert kernel_names(program) == ["Winograd", "Winograd"]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_of_every_op(emulate, seed):
    emulate(random_integer_graph(seed), (CortexM4(), CortexM0())[seed % 4 == 3], QUICK)


def test_every_random_graph_gets_kernels():
    for seed in range(150):
        assert Program.of(random_integer_graph(seed), CortexM4(favor=FAVORS[seed % 3])).bodies


@pytest.mark.parametrize(
    ("weights", "inputs", "depth", "inner"),
    [
        ("i8", "u8", 256, "Stacked"),  # the deepest whose sums still fit 24 bits
        ("i8", "u8", 264, "Bytes"),
        ("i8", "u16", 250, "Bytes"),
        ("i8", "i16", 1001, "Bytes"),  # these sums need 64 bits
        ("i16", "u16", 37, "Format"),
        ("i8", "i16", 500, "LongStacked"),  # of one pixel
        ("i4", "u8", 288, "Fields"),
        ("i4", "u8", 2048, "Fields"),
        ("bipolar", "u8", 520, "Fields"),
        ("bipolar", "u4", 4368, "Lookup"),  # the deepest whose sums still fit 16 bits
        ("bipolar", "u4", 4376, "Fields"),
        ("i2", "u2", 64, "Lookup"),
    ],
)
def test_the_largest_sums_do_not_overflow(emulate, weights, inputs, depth, inner):
    pixels = 1 if inner == "LongStacked" else 4
    net, dtype = Network(0, (1, pixels, depth), inputs), DType.parse(weights)
    values = np.repeat([dtype.hi, -dtype.hi, -dtype.hi, dtype.hi] * 4, depth).reshape(16, 1, 1, -1)
    sums = net.graph.add_exact(ops.Conv(), net.x, net.graph.constant(values, "w", dtype))
    program, _ = emulate(net.finish(sums), CortexM4(), QUICK, extremes=True)
    (kernel,) = program.plan.kernels
    assert type(getattr(kernel, "format", kernel)).__name__ == inner


@pytest.mark.parametrize(
    ("inputs", "zero"), [("i16", -5), ("u16", range(30000, 30005)), ("u15", 9)]
)
def test_depthwise_layers_of_halfwords(emulate, inputs, zero):
    net = Network(0, (6, 3, 5), inputs, zero)
    narrow = net.linear(net.x, 5, (3, 3), groups=5, **SAME)
    wide = net.linear(net.x, 5, (6, 3), "i16", groups=5)
    graph = net.finish(net.rescale(narrow), net.rescale(wide, shift=40))
    program, _ = emulate(graph, CortexM4(), QUICK, extremes=True)
    assert kernel_names(program).count("TapsDepthwise") == 2


@pytest.mark.parametrize(("dtype", "zero"), [("u8", range(8)), ("i8", -5)])
def test_pools(emulate, dtype, zero):
    net = Network(0, (16, 16, 8), dtype, zero)
    padded = net.graph.add(ops.MaxPool((3, 2), strides=(2, 1), pads=(1, 0, 1, 1)), net.x)
    columns = net.rescale(net.graph.add(ops.Max((1,)), net.x))
    total = net.graph.add_exact(ops.Sum((0, 1)), net.x)
    program, _ = emulate(net.finish(padded, columns, total), CortexM4(), QUICK, extremes=True)
    assert sorted(kernel_names(program)) == ["WordMaxPool", "WordReduction", "WordReduction"]


def test_ties_round_as_the_rule_says(emulate):
    net = Network(0, (4, 8, 4), "i8")
    weights = net.graph.constant(33 * np.eye(4).reshape(4, 1, 1, 4), "w", DType.parse("i8"))
    sums = net.graph.add_exact(ops.Conv(), net.x, weights)
    halved = net.graph.add(ops.Rescale((1,), [1, 2, 0, 40]), sums, dtype=DType.parse("i16"))
    emulate(net.finish(halved), CortexM4(), QUICK)


def one_layer(shape, filters, window, inputs="u8", weights="i8", **attributes):
    net = Network(0, shape, inputs)
    sums = net.linear(net.x, filters, window, weights, **attributes)
    result = net.rescale(sums) if inputs in ("u8", "u16") else net.threshold(sums, inputs)
    return net.finish(result), operations(sums)


@pytest.mark.parametrize(
    ("layer", "target", "most"),
    [
        (one_layer((8, 16, 32), 32, (3, 3), **SAME), CortexM4(), 0.9),
        (one_layer((8, 16, 32), 32, (3, 3), **SAME), CortexM4(favor="speed"), 0.5),
        (one_layer((8, 16, 32), 32, (3, 3), groups=32, **SAME), CortexM4(), 2.0),
        (one_layer((8, 16, 32), 32, (3, 3), groups=4, **SAME), CortexM4(), 1.1),
        (one_layer((256,), 64, None), CortexM4(), 1.1),
        (one_layer((512,), 64, None, "u16", "i16"), CortexM4(), 1.1),
        (one_layer((4, 8, 64), 64, (3, 3), "u2", "bipolar", **SAME), CortexM4(), 0.35),
        (one_layer((128,), 128, None), CortexM0(), 5.0),
    ],
)
def test_instructions_per_multiply_accumulate(emulate, layer, target, most):
    graph, macs = layer
    assert emulate(graph, target)[1].instructions <= most * macs


@pytest.mark.parametrize(
    "flags",
    [
        "-O0",
        "-Os -fno-omit-frame-pointer",
        "-O3 -mfloat-abi=hard -mfpu=fpv4-sp-d16",
        "-O2 -mcpu=cortex-m7",
        "-O2 -mcpu=cortex-m33",
    ],
)
def test_any_flags_keep_the_count(emulate, flags):
    graph, macs = one_layer((8, 15, 32), 32, (3, 3), **SAME)
    assert emulate(graph, CortexM4(), flags.split())[1].instructions <= 0.9 * macs
