"""Test vectors: a sample of stored inputs, and the outputs that the NumPy reference gives it."""

from __future__ import annotations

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
    """Inputs that are uniform over all that their types store."""
    random = np.random.default_rng(seed)
    values = {}
    for x in graph.data_inputs:
        dtype, shape = x.type.dtype, (steps if graph.state else 1, *x.shape)
        stored = random.integers(dtype.lo, dtype.hi, shape, endpoint=True)
        values[x] = (random.choice([-1, 1], shape) if dtype == BIPOLAR else stored) - x.type.zero
    return vector_of(graph, values)


def vector_of(graph: Graph, values: dict[Node, Array]) -> Vector:
    """From each input's values at each step after a reset."""
    evaluator, outputs, tied = Evaluator(graph.live_nodes), graph.data_outputs, graph.state
    state, steps = {x: first_values(x) for x in tied}, []
    for step in range(len(next(iter(values.values())))):
        given = {x: array[step : step + 1] for x, array in values.items()}
        results = evaluator.run(given | state, [*outputs.values(), *tied.values()])
        state = dict(zip(tied, results[len(outputs) :], strict=True))
        steps.append(results)
    columns = zip(outputs.items(), zip(*steps, strict=True), strict=False)
    return Vector(
        {x.name: x.type.stored(array) for x, array in values.items()},
        {name: x.type.stored(np.concatenate(parts)) for (name, x), parts in columns},
    )
