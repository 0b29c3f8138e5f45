"""Tell state from the other stored tensors that a module writes to.

A module may also write a tensor that it never reads again, overwrite one before it reads it, or
clip its weights in place. None of those changes what a later call computes.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from qir.errors import UnsupportedError
from qir.ir import Graph
from qir_frontends.builder import Const, Value

# Lowers the program from these stored tensors, with the named ones as inputs. It gives the graph,
# and what the call leaves in each stored tensor that it writes.
Attempt = Callable[[Mapping[str, Const], Collection[str]], tuple[Graph, dict[str, Value]]]


def with_state(attempt: Attempt, stored: Mapping[str, Const]) -> Graph:
    graph, left = attempt(stored, ())
    changed = [name for name, value in left.items() if not _same(value, stored[name])]
    updates = {name: x for name in changed if isinstance(x := left[name], Const)}
    if updates:
        second, again = attempt({**stored, **updates}, ())
        if _same_graphs(graph, second) and all(_same(again[k], x) for k, x in updates.items()):
            changed = [name for name in changed if name not in updates]
    if changed:
        probe, _ = attempt(stored, changed)
        for name, node in zip(changed, probe.inputs[-len(changed) :], strict=True):
            if probe.readers(node) or probe.is_output(node):
                raise UnsupportedError(f"it keeps state in {stored[name].name!r} between calls")
    return graph


def _same(value: Value, other: Const) -> bool:
    return value is other or (isinstance(value, Const) and np.array_equal(value.array, other.array))


def _same_graphs(first: Graph, second: Graph) -> bool:
    return len(first.nodes) == len(second.nodes) and all(
        (a.op.name, a.type) == (b.op.name, b.type)
        and all(map(np.array_equal, a.op.attributes().values(), b.op.attributes().values()))
        for a, b in zip(first.nodes, second.nodes, strict=True)
    )
