"""Test vectors: a sample of stored inputs, and the outputs that the NumPy reference gives it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qir.ir import BIPOLAR, Array, Evaluator, Graph, Node
from qir_backends.c.state import first_values

_STEPS = 3  # for a program with state, so that its outputs depend on what it has kept


class Vector(NamedTuple):
    """The first axis of each array is time, with one step unless the program has state."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]

    @property
    def steps(self) -> int:
        return len(next(iter(self.inputs.values())))


def random_vector(graph: Graph, seed: int = 0, steps: int = _STEPS) -> Vector:
    return vector_of(graph, random_values(graph, steps if graph.state else 1, seed))


def random_values(graph: Graph, count: int, seed: int = 0) -> dict[Node, Array]:
    """For each input, values that are uniform over all that its type stores."""
    random = np.random.default_rng(seed)
    values = {}
    for x in graph.data_inputs:
        dtype, shape = x.type.dtype, (count, *x.shape)
        stored = random.integers(dtype.lo, dtype.hi, shape, endpoint=True)
        values[x] = (random.choice([-1, 1], shape) if dtype == BIPOLAR else stored) - x.type.zero
    return values


def vector_of(graph: Graph, values: dict[Node, Array]) -> Vector:
    """From each input's values at each step after a reset."""
    outputs = graph.data_outputs
    steps = list(stored_steps(graph, values, outputs.values()))
    return Vector(
        {x.name: x.type.stored(array) for x, array in values.items()},
        {name: np.concatenate([step[x] for step in steps]) for name, x in outputs.items()},
    )


def stored_steps(
    graph: Graph, values: dict[Node, Array], wanted: Iterable[Node]
) -> Iterator[dict[Node, Array]]:
    """What `wanted` store at each step after a reset, as batches of one."""
    evaluator, tied, nodes = Evaluator(graph.live_nodes), graph.state, list(wanted)
    state = {x: first_values(x) for x in tied}
    for step in range(len(next(iter(values.values())))):
        given = {x: array[step : step + 1] for x, array in values.items()}
        results = evaluator.run(given | state, [*nodes, *tied.values()])
        state = dict(zip(tied, results[len(nodes) :], strict=True))
        yield {x: x.type.stored(array) for x, array in zip(nodes, results, strict=False)}
