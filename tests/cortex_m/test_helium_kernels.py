"""The Cortex-M55 kernels equal the NumPy backend under GCC and Clang, and keep their counts."""

import numpy as np
import pytest

from qir import ops
from qir.ir import I32, DType
from qir_backends.c.cortex_m.emulator import GCC
from qir_backends.c.cortex_m.target import CortexM4, CortexM55
from qir_backends.c.program import Program
from tests.c.networks import random_network
from tests.cortex_m.networks import Network, byte_network, mobile_network
from tests.cortex_m.test_m4_kernels import FAVORS, QUICK, SAME, kernel_names, one_layer
from tests.support.random_graphs import random_integer_graph

NETWORKS = [
    *((byte_network, seed) for seed in range(6)),
    *((mobile_network, seed) for seed in range(3)),
    *((random_network, seed) for seed in range(4)),
    *((random_integer_graph, seed) for seed in range(3)),
]


@pytest.mark.parametrize(("make", "seed"), NETWORKS)
def test_random_networks(emulate, make, seed):
    compiler = "clang" if seed % 3 == 1 else GCC
    emulate(make(seed), CortexM55(favor=FAVORS[seed % 3]), QUICK, seed == 0, compiler)


def test_those_networks_reach_every_kernel():
    names = {
        x for make, seed in NETWORKS for x in kernel_names(Program.of(make(seed), CortexM55()))
    }
    assert names >= {"VectorDot", "VectorDepthwise", "VectorChain", "Dot"}


@pytest.mark.parametrize(
    ("inputs", "weights", "depth"), [("u8", "i8", 4000), ("i8", "i8", 130), ("u16", "i8", 250)]
)
def test_the_largest_sums_do_not_overflow(emulate, inputs, weights, depth):
    net, dtype = Network(0, (1, 3, depth), inputs), DType.parse(weights)
    values = np.repeat([dtype.hi, dtype.lo] * 3, depth).reshape(6, 1, 1, -1)
    sums = net.graph.add_exact(ops.Conv(), net.x, net.graph.constant(values, "w", dtype))
    program, _ = emulate(net.finish(sums), CortexM55(), QUICK, extremes=True)
    assert kernel_names(program) == ["VectorDot"]


def test_a_pool_of_the_sums_is_fused(emulate):
    net = Network(0, (7, 11, 5), zero=9)
    sums = net.linear(net.x, 70, (3, 3), **SAME)
    graph = net.finish(net.rescale(net.graph.add(ops.MaxPool((2, 3), strides=(2, 3)), sums)))
    assert kernel_names(emulate(graph, CortexM55(), QUICK)[0]) == ["VectorDot"]


@pytest.mark.parametrize(
    ("target", "kernel"), [(CortexM55(), "VectorChain"), (CortexM4(), "Chain")]
)
def test_ties_round_away_from_zero(emulate, target, kernel):
    net = Network(0, (4, 16, 5), "i8", zero=3)
    op = ops.Rescale(([1, -3, 1, 0, 1],), [1, 2, 0, 3, 4], [0, 0, 0, -4, 8], rounding="half_away")
    x = net.graph.add(op, net.x, dtype=I32)
    x = net.graph.add(
        ops.Rescale((5,), 1, rounding="half_away"), x, dtype=DType.parse("i8"), zero=-7
    )
    assert kernel_names(emulate(net.finish(x), target, QUICK)[0]) == [kernel]


@pytest.mark.parametrize("flags", ["-O0", "-Os -fno-omit-frame-pointer", "-O3"])
def test_any_flags_give_the_same_integers(emulate, flags):
    net = Network(0, (3, 5, 20))
    x = net.rescale(net.linear(net.x, 20, (3, 3), groups=20, **SAME))
    emulate(net.finish(net.rescale(net.linear(x, 9))), CortexM55(), flags.split())


@pytest.mark.parametrize(
    ("layer", "most"),
    [
        (one_layer((8, 16, 32), 32, (3, 3), **SAME), 0.15),
        (one_layer((8, 18, 32), 32, (3, 3), groups=32, **SAME), 1.5),
        (one_layer((256,), 64, None), 0.19),
    ],
)
def test_instructions_per_multiply_accumulate(emulate, layer, most):
    graph, macs = layer
    assert emulate(graph, CortexM55())[1].instructions <= most * macs
