"""Tell state from the other stored tensors that a module writes to.

A module may also write a tensor that it never reads again, overwrite one before it reads it, or
clip its weights in place. None of those changes what a later call computes.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qir.errors import UnsupportedError
from qir.ir import Array, Graph, Node, ancestry
from qir.state import tie
from qir_frontends.builder import Const, Value

# Lowers the program from these stored tensors, with the named ones as its last inputs and outputs.
# It gives the graph, and what the call leaves in each stored tensor that it writes.
Attempt = Callable[[Mapping[str, Const], Sequence[str]], tuple[Graph, dict[str, Value]]]


def with_state(attempt: Attempt, stored: Mapping[str, Const]) -> Graph:
    """The program's graph, in which each stored tensor that a later call depends on is a state."""
    graph, left = attempt(stored, ())
    changed = [name for name, value in left.items() if not _same(value, stored[name])]
    updates = {name: x for name in changed if isinstance(x := left[name], Const)}
    if updates:
        second, again = attempt({**stored, **updates}, ())
        if _same_graphs(graph, second) and all(_same(again[k], x) for k, x in updates.items()):
            changed = [name for name in changed if name not in updates]
    while changed:
        trial, count = attempt(stored, changed)[0], len(changed)
        pairs = dict(zip(trial.inputs[-count:], list(trial.outputs)[-count:], strict=True))
        live = _read_later(trial, pairs)
        if len(live) == count:
            buffers = zip(pairs, changed, strict=True)
            first = {x.name: _first_value(x, stored[name]) for x, name in buffers}
            return tie(trial, {x.name: output for x, output in pairs.items()}, first)
        changed = [name for x, name in zip(pairs, changed, strict=True) if x in live]
    return graph


def _read_later(graph: Graph, pairs: Mapping[Node, str]) -> set[Node]:
    """The inputs among `pairs` that some call's results depend on, through other states too."""
    results = [y for name, y in graph.outputs.items() if name not in pairs.values()]
    live: set[Node] = set()
    while more := (set(ancestry(results)) & pairs.keys()) - live:
        live |= more
        results = [graph.outputs[pairs[x]] for x in more]
    return live


def _first_value(state: Node, buffer: Const) -> Array:
    samples = buffer.array.reshape(-1, *state.shape)
    if (samples != samples[0]).any():
        raise UnsupportedError(
            f"its buffer {buffer.name!r} differs among the samples of a batch; trace it with one"
        )
    return np.asarray(samples[0])


def _same(value: Value, other: Const) -> bool:
    return value is other or (isinstance(value, Const) and np.array_equal(value.array, other.array))


def _same_graphs(first: Graph, second: Graph) -> bool:
    return len(first.nodes) == len(second.nodes) and all(
        (a.op.name, a.type) == (b.op.name, b.type)
        and all(map(np.array_equal, a.op.attributes().values(), b.op.attributes().values()))
        for a, b in zip(first.nodes, second.nodes, strict=True)
    )
