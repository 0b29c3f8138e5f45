"""Every x86 kernel against the NumPy backend, on random and on worst-case inputs."""

import numpy as np
import pytest

from qir import ops
from qir.ir import BIPOLAR, I32, DType
from qir_backends.c.program import Program
from qir_backends.c.x86.target import Avx2
from tests.c.harness import check_native
from tests.c.networks import I8, I16, U2, U8, Network, random_network
from tests.support.random_graphs import random_integer_graph


def kinds(program):
    """The name of each kernel, and of its product and that one's bases."""
    parts = (x for k in program.plan.kernels for x in (k, getattr(k, "product", None)))
    return {kind.__name__ for part in parts for kind in type(part).__mro__}


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(x86, seed):
    check_native(random_network(seed + x86.isa.bytes), x86, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(x86, seed):
    check_native(random_integer_graph(100 + seed, 12), x86)


@pytest.mark.parametrize(
    ("shape", "filters", "kind", "size"),
    [((16, 13, 64), 40, "i8", 4), ((16, 16, 250), 128, "i4", 4), ((18, 16, 640), 16, "i8", 2)],
)
def test_winograd_on_the_largest_sums(x86, shape, filters, kind, size):
    net = Network(0)
    graph = net.finish(net.conv(net.input(shape, zero=3), filters, kind=kind))
    kernel = check_native(graph, x86, threads=2).program.plan.kernels[-1]
    if size == 4 or x86.name == "avx2":  # there the smaller transform gains nothing
        assert kernel.size == size


@pytest.mark.parametrize(
    ("inputs", "weights"), [(U2, "bipolar"), (BIPOLAR, "bipolar"), (DType.parse("i2"), "i2")]
)
def test_lookups_on_the_largest_sums(x86, inputs, weights):
    net = Network(0)
    sums = net.conv(net.input((6, 9, 77), inputs), 70, kind=weights)
    assert "Lookups" in kinds(check_native(net.finish(sums), x86).program)


def test_a_few_bit_network(x86):
    net = Network(0)
    x = net.thresholds(net.conv(net.input((8, 10, 3), I32), 40, kind="i16"), U2)
    for filters in (64, 130):
        x = net.graph.add(ops.MaxPool((2, 2), strides=(2, 2)), net.conv(x, filters, kind="bipolar"))
        x = net.thresholds(x, U2)
    assert {"Longs", "Lookups"} <= kinds(check_native(net.finish(x), x86, threads=2).program)


@pytest.mark.parametrize("dtype", [U8, I8, I16])
def test_depthwise_on_the_largest_sums(x86, dtype):
    net = Network(0)
    x = net.input((7, 11, 20), dtype, zero=5)
    layers = (net.conv(x, 20, (k, k), groups=20, strides=(s, s)) for k, s in ((3, 1), (5, 2)))
    assert "Depthwise" in kinds(check_native(net.finish(*layers), x86).program)


def test_pairs_of_products_do_not_saturate(x86):
    net = Network(0)
    x, weights = net.input((2,)), net.graph.constant([[127, 127]], dtype=I8)
    library = check_native(net.finish(net.graph.add_exact(ops.Dense(), x, weights)), x86)
    result = np.zeros((1, 1), np.int32)
    assert library.fill(np.full((1, 2), 255, np.float32), result)
    assert result.item() == 64770


@pytest.mark.parametrize(
    ("kind", "product"), [("i8", "Words"), ("halves", "Bytes"), ("i4", "ByteRuns")]
)
def test_avx2_uses_the_narrowest_sums_that_the_weights_allow(kind, product):
    net = Network(0)
    graph = net.finish(net.conv(net.input((5, 7, 200)), 24, (1, 1), kind))
    assert product in kinds(Program.of(graph, Avx2()))
    if Avx2().runs_here:
        check_native(graph, Avx2())
