"""The planner saves memory, and the programs that it arranges still equal the NumPy backend."""

import numpy as np
import pytest

from qir import ops
from qir_backends.c.program import Program
from qir_backends.c.target import Portable
from tests.c.harness import check_files
from tests.cortex_m.networks import Network

SAME = {"pads": (1, 1, 1, 1)}
IMAGE = (40, 6, 8)
IMAGE_BYTES = 40 * 6 * 8


def chain(dtype="u8"):
    net = Network(0, IMAGE, dtype)
    x = net.x
    for _ in range(6):
        x = net.rescale(net.linear(x, 8, (3, 3), **SAME), dtype=dtype)
    return net.finish(x)


def residual():
    net = Network(1, IMAGE)
    inner = net.rescale(net.linear(net.x, 32, (3, 3), **SAME))
    return net.finish(net.rescale(net.linear(inner, 8, (3, 3), **SAME), net.x))


def elementwise():
    net = Network(2, (IMAGE_BYTES,))
    return net.finish(net.rescale(net.x))


def few_bit():
    """Pooling over all rows needs the whole of a wide 2-bit tensor."""
    net = Network(3, (40, 6, 1))
    levels = net.threshold(net.linear(net.x, 64, (3, 3), **SAME), "u2")
    return net.finish(net.graph.add(ops.Max((0, 1)), levels))


def tall_network(seed):
    """Branches, strides, pools and slices over enough rows to stream, with a second output."""
    net = Network(seed, (np.random.default_rng(seed).integers(12, 40), 4, 3))
    made = [net.x]
    for _ in range(7):
        x = net.pick(*made[-2:])
        size, dtype = net.pick((1, 1), (3, 3), (4, 1)), net.pick("u8", "u8", "u4", "i12")
        y = net.linear(x, net.pick(3, 3, 17), size, **net.window(x, size))
        made.append(net.rescale(y, *[z for z in made if z.shape == y.shape][-1:], dtype=dtype))
        if y.shape[0] > 6:
            pool = ops.MaxPool((net.pick(2, 3), 1), strides=(2, 1))
            rows = ops.Slice((1, 0, 0), y.shape, (net.pick(1, 3), 1, 1))
            if op := net.pick(None, None, pool, rows):
                made[-1] = net.graph.add(op, made[-1])
    return net.finish(*{made[-1]: None, net.pick(*made[1:]): None})


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (chain, 1.2 * IMAGE_BYTES),
        (residual, 1.8 * IMAGE_BYTES),
        (elementwise, IMAGE_BYTES),
        (few_bit, 40 * 6 * 64 / 4 + 300),
    ],
)
def test_the_arena_is_small(make, most):
    assert Program.of(make(), Portable()).plan.arena_bytes <= most


def test_whole_layers_are_neither_packed_nor_streamed():
    for graph in (residual(), few_bit(), chain()):
        program = Program.of(graph, Portable(), whole_layers=True)
        for kernel in program.plan.kernels:
            result = kernel.layer.output
            assert not result.ring and not result.packed
            for x in kernel.layer.inputs:
                assert (
                    x.offset + x.bytes <= result.offset or result.offset + result.bytes <= x.offset
                )


def test_planned_programs_are_exact_in_an_arena_of_the_stated_size(tmp_path):
    graphs = {make.__name__: make() for make in (chain, residual, elementwise, few_bit)}
    graphs |= {f"tall{seed}": tall_network(seed) for seed in range(12)}
    groups = [x for graph in graphs.values() for x in Program.of(graph, Portable()).plan.groups]
    streamed = {placed.sweep.upwards for placed in groups if placed.group.rings}
    assert streamed == {False, True}
    check_files(graphs, tmp_path, flags=("-O0", "-fsanitize=address"))
