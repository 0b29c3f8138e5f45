"""Default programs keep to the limits that make AVX2 and NEON faster, where that is cheap."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import qir
from qir import ops
from qir.ir import Graph, constant_values
from qir_backends.c.neon.target import Neon
from qir_backends.c.vector.arithmetic import choose_products
from qir_backends.c.x86.target import Avx2


def network(dead=()):
    """Dense layers over rows, with weights that have long tails, as trained ones do."""
    rng, graph = np.random.default_rng(0), Graph()
    x = graph.input("x", (20, 64))
    for i in range(4):
        weights = rng.standard_t(3, (64, 64)) / 10
        weights[list(dead)] = 0
        x = graph.add(ops.Dense(), x, graph.constant(weights), name=f"dense{i}")
        x = graph.add(ops.Relu(), x) if i < 3 else x
    graph.set_outputs({"y": x})
    return graph, np.float32(rng.normal(size=(60, 20, 64)))


def inner_products(program, target):
    return list(choose_products(program, target.isa).values())[1:]


@pytest.mark.parametrize("dead", [(), (1, 6, 31)], ids=["whole", "pruned"])
def test_a_default_program_sums_in_16_bits(dead):
    graph, x = network(dead)
    program = qir.compile(graph, calib=x[:15])
    # A later layer's result is noisier already, so it can afford a tighter limit.
    *_, third, last = inner_products(program, Avx2)
    assert third.depth >= 4 and last.depth >= 8
    assert inner_products(program, Neon)[-1].together >= 2
    assert program["dense2"].inputs[0].type.channels == 64 - len(dead)


def test_the_limits_cost_little_and_depend_on_no_machine():
    graph, x = network()
    default, portable, free = (
        qir.compile(graph, calib=x[:15], target=target) for target in (None, "portable", "avx512")
    )
    assert qir.to_text(default) == qir.to_text(portable) != qir.to_text(free)
    limited, unlimited = (qir.evaluate(each, x[15:], graph).sqnr for each in (default, free))
    assert limited > unlimited - 0.5


def test_a_costly_wish_is_refused():
    @dataclass(frozen=True)
    class Greedy(qir.Target):
        name = "greedy"

        def weight_wishes(self, layer):
            return {qir.WeightLimit(2, 128): 0.2, qir.WeightLimit(64, 128): 0.5}

    plugin = SimpleNamespace(__name__="greedy", qir_targets=qir.hookimpl(lambda: [Greedy]))
    graph, x = network()
    program = qir.compile(graph, calib=x[:15], target="greedy", plugins=[plugin])
    weights = constant_values(program["dense2"].inputs[1]).astype(int)
    assert abs(weights.reshape(64, -1, 2).sum(2)).max() <= 128 < weights.clip(0).sum(1).min()
