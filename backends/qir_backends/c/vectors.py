"""Test vectors: a sample of stored inputs, and the outputs that the NumPy reference gives it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qir.ir import BIPOLAR, Array, Evaluator, Graph, Node


class Vector(NamedTuple):
    inputs: dict[str, Array]
    outputs: dict[str, Array]


def random_vector(graph: Graph, seed: int = 0) -> Vector:
    """Inputs that are uniform over all that their types store."""
    random = np.random.default_rng(seed)
    values = {}
    for x in graph.inputs:
        dtype, shape = x.type.dtype, (1, *x.shape)
        stored = random.integers(dtype.lo, dtype.hi, shape, endpoint=True)
        values[x] = (random.choice([-1, 1], shape) if dtype == BIPOLAR else stored) - x.type.zero
    return vector_of(graph, values)


def vector_of(graph: Graph, values: dict[Node, Array]) -> Vector:
    """From each input's values, as a batch of one."""
    results = Evaluator(graph.live_nodes).run(values, graph.outputs.values())
    outputs = zip(graph.outputs.items(), results, strict=True)
    return Vector(
        {x.name: x.type.stored(array) for x, array in values.items()},
        {name: x.type.stored(array) for (name, x), array in outputs},
    )
