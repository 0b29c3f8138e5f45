"""A small keyword transformer on the Cortex-M4."""

import qir
from qir_backends.c.cortex_m.target import CortexM4
from tests.support.random_graphs import random_inputs
from tests.transformers.networks import keyword_transformer


def test_it_is_exact_in_an_arena_of_four_activations(emulate):
    graph = keyword_transformer()
    compiled = qir.compile(graph, calib=random_inputs(graph, 15), target="cortex-m4")
    program, _ = emulate(compiled, CortexM4(), extremes=True)
    stored = (layer.result.type for layer in program.schedule.layers)
    assert program.cost().arena_bytes <= 4 * max(x.size * x.dtype.storage.itemsize for x in stored)
